"""Select the model or state dict in a checkpoint, and build the architecture for a state dict."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from repvit_deploy.core.errors import UserError, create_missing_extra_error, escape_newlines
from repvit_deploy.core.spec import ActivationName
from repvit_deploy.frontend.checkpoint.reparameterization import reparameterize_architecture, require_restored_tensors
from repvit_deploy.frontend.checkpoint.repvit import build_repvit, is_repvit_state_dict
from repvit_deploy.frontend.checkpoint.user_code import UserCode
from repvit_deploy.frontend.graph.capture import format_user_error
from repvit_deploy.storage.checkpoint_source import HUB_PREFIX

type StateDict = Mapping[str, Tensor]

TOP_LEVEL_SOURCE = "the whole file"
_PREFERRED_KEYS = ("ema", "model_ema", "state_dict_ema", "model", "state_dict", "model_state_dict", "net")


def select_weights(checkpoint: Any, key: str | None) -> tuple[nn.Module | StateDict, str]:
    """Return the module or state dict under `key`, and a description of its location. The default prefers EMA."""
    if key is None and _is_module_or_state_dict(checkpoint):
        return checkpoint, TOP_LEVEL_SOURCE
    available_keys = []
    if isinstance(checkpoint, Mapping):
        available_keys = [name for name, value in checkpoint.items() if _is_module_or_state_dict(value)]
    if key:
        candidate_keys = [key]
    elif len(available_keys) == 1:
        candidate_keys = available_keys
    else:
        candidate_keys = list(_PREFERRED_KEYS)
    for candidate_key in candidate_keys:
        if candidate_key in available_keys:
            return checkpoint[candidate_key], f"'{escape_newlines(candidate_key)}'"
    if available_keys:
        raise UserError(f"Select the weights with --weights: {', '.join(map(escape_newlines, available_keys))}.")
    if key:
        raise UserError(f"--weights: the checkpoint has no weights under the key '{escape_newlines(key)}'.")
    raise UserError(f"The checkpoint contains neither a model nor a state dict, only a {type(checkpoint).__name__}.")


def build_model_from_state_dict(
    state_dict: StateDict, arch: str | None, activation: ActivationName | None, user_code: UserCode
) -> nn.Module:
    """Build the architecture `arch`, or a RepViT if it is None, and load `state_dict` into it strictly."""
    variants = list(_generate_unprefixed_variants(state_dict))
    if arch:
        return _load_named_architecture(arch, user_code, variants)
    model = _build_inferred_repvit(variants, activation or "gelu")
    _load_state_dict_strictly(model, variants, "RepViT")
    return model


def _is_module_or_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return isinstance(value, nn.Module)
    return len(value) > 0 and all(isinstance(key, str) and isinstance(item, Tensor) for key, item in value.items())


def _generate_unprefixed_variants(state_dict: StateDict) -> Iterator[StateDict]:
    """Yield `state_dict`, then again after removing each common key prefix (`module.`, Lightning's `model.`)."""
    variant = {key.replace("_orig_mod.", ""): value for key, value in state_dict.items() if key != "n_averaged"}
    yield variant
    while len({key.partition(".")[0] for key in variant}) == 1 and all("." in key for key in variant):
        variant = {key.partition(".")[2]: value for key, value in variant.items()}
        yield variant


def _build_inferred_repvit(variants: list[StateDict], activation: ActivationName) -> nn.Module:
    state_dict = next(filter(is_repvit_state_dict, variants), None)
    if state_dict is None:
        raise UserError(
            "The checkpoint contains a state dict but no architecture, and its keys are not RepViT's.\n"
            "Name a timm model with --arch NAME, or your own with --code model.py --arch ClassOrFactory."
        )
    try:
        return build_repvit(state_dict, activation)
    except (KeyError, ValueError) as error:
        raise UserError(
            f"The state dict has RepViT's layout, but a tensor is missing or has the wrong shape: {error}\n"
            "For a custom variant, add --code model.py --arch ClassOrFactory."
        ) from error


def _load_named_architecture(arch: str, user_code: UserCode, variants: list[StateDict]) -> nn.Module:
    """Load `arch` in its training form or reparameterized, whichever has fewer mismatches with the saved weights."""
    model = _build_named_architecture(arch, user_code, variants, is_reparameterized=False)
    mismatch_count = _count_mismatched_keys(model, variants)
    reparameterized_model = None
    if mismatch_count > 0:
        with suppress(UserError):  # If reparameterization fails, the mismatches of the training form are reported.
            reparameterized_model = _build_named_architecture(arch, user_code, variants, is_reparameterized=True)
    if reparameterized_model is None or _count_mismatched_keys(reparameterized_model, variants) >= mismatch_count:
        _load_state_dict_strictly(model, variants, arch)
        return model
    _load_state_dict_strictly(reparameterized_model, variants, f"{arch}, reparameterized")
    require_restored_tensors(reparameterized_model)
    return reparameterized_model


def _build_named_architecture(
    arch: str, user_code: UserCode, variants: list[StateDict], is_reparameterized: bool
) -> nn.Module:
    factory = None if arch.startswith(HUB_PREFIX) else user_code.find_model_factory(arch)
    if factory is None and importlib.util.find_spec("timm") is None:
        raise create_missing_extra_error(f"--arch {arch} is not defined in any --code file, and timm", "timm")

    def create_model(**overrides: int) -> Any:
        if factory:
            model = factory()
        else:
            import timm

            model = timm.create_model(arch, **overrides)  # type: ignore[arg-type]
        return reparameterize_architecture(model) if is_reparameterized else model

    try:
        model = create_model()
        if factory is None and (overrides := _find_timm_overrides(model, variants)):
            model = create_model(**overrides)
    except Exception as error:
        hint = "--arch must name a timm model, or a callable in --code that builds the model with no arguments."
        raise UserError(f"--arch {arch} could not be built.\n{format_user_error(error)}\n{hint}") from error
    if not isinstance(model, nn.Module):
        raise UserError(f"--arch {arch} returned a {type(model).__name__}, not a torch module.")
    return model


def _find_timm_overrides(model: Any, variants: list[StateDict]) -> dict[str, int]:
    """Return the class count and input channel count of the saved weights, where they differ from `model`'s."""
    default_state_dict = model.state_dict()
    overrides = {}
    for option, layer_role, axis in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        layer_names = model.pretrained_cfg.get(layer_role) or ""
        key = _find_weight_key(default_state_dict, layer_names if isinstance(layer_names, str) else layer_names[0])
        if key is None:
            continue
        saved_weight = next((variant[key] for variant in variants if key in variant), None)
        if saved_weight is None and option == "num_classes":
            overrides[option] = 0  # a backbone without a classifier
        elif saved_weight is not None and saved_weight.shape != default_state_dict[key].shape:
            overrides[option] = saved_weight.shape[axis]
    return overrides


def _find_weight_key(state_dict: StateDict, layer_name: str) -> str | None:
    """Return the key of the weight of `layer_name`, or of the layer that replaced it in reparameterization."""
    weight_keys = [key for key, tensor in state_dict.items() if key.endswith(".weight") and tensor.ndim > 1]
    while layer_name:
        for key in weight_keys:
            if key.startswith(f"{layer_name}."):
                return key
        layer_name = layer_name.rpartition(".")[0]
    return None


def _select_variant(model: nn.Module, variants: list[StateDict]) -> StateDict:
    expected_keys = model.state_dict().keys()
    return max(variants, key=lambda variant: len(variant.keys() & expected_keys))


def _count_mismatched_keys(model: nn.Module, variants: list[StateDict]) -> int:
    return sum(map(len, _find_mismatched_keys(model, _select_variant(model, variants)).values()))


def _find_mismatched_keys(model: nn.Module, state_dict: StateDict) -> dict[str, list[str]]:
    """Return the keys of each kind of mismatch. Only `num_batches_tracked` may be missing."""
    expected = model.state_dict()
    return {
        "missing": [key for key in expected if key not in state_dict and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state_dict if key not in expected],
        "with a different shape": [
            key for key in state_dict if key in expected and state_dict[key].shape != expected[key].shape
        ],
    }


def _load_state_dict_strictly(model: nn.Module, variants: list[StateDict], arch: str) -> None:
    state_dict = _select_variant(model, variants)
    lines = []
    for problem, keys in _find_mismatched_keys(model, state_dict).items():
        if keys:
            lines.append(f"  {len(keys)} {problem}, such as {', '.join(map(escape_newlines, keys[:3]))}")
    if lines:
        raise UserError("\n".join([f"The keys of the state dict do not match the architecture {arch}:", *lines]))
    model.load_state_dict({**model.state_dict(), **state_dict})
