"""Load a checkpoint as a model that is ready for graph capture."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from repvit_deploy.core.class_list import ClassList
from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.core.spec import Axis, ChannelOrder, ModelSpec, Size, check_shape
from repvit_deploy.frontend.checkpoint import spec_inference, yolo
from repvit_deploy.frontend.checkpoint.adapter import Adapter
from repvit_deploy.frontend.checkpoint.channels import get_first_conv_channel_count, list_candidate_channel_counts
from repvit_deploy.frontend.checkpoint.class_selector import ClassSelector, select_classes
from repvit_deploy.frontend.checkpoint.detector import (
    TopKTracker,
    cache_static_grid,
    get_head_layer,
    set_grid_recomputation,
)
from repvit_deploy.frontend.checkpoint.repvit import is_rebuilt_repvit
from repvit_deploy.frontend.checkpoint.stored_transforms import (
    StoredTransforms,
    UnsupportedTransformError,
    parse_stored_transforms,
)
from repvit_deploy.frontend.checkpoint.timm_config import find_timm_config
from repvit_deploy.frontend.checkpoint.training_size import find_training_size
from repvit_deploy.frontend.checkpoint.transform_steps import detach_transform_modules, find_transform_steps
from repvit_deploy.frontend.checkpoint.unpickle import read_checkpoint
from repvit_deploy.frontend.checkpoint.untrained import build_model_from_config
from repvit_deploy.frontend.checkpoint.unwrap import unwrap_model
from repvit_deploy.frontend.checkpoint.user_code import USER_MODULE_PREFIX, UserCode
from repvit_deploy.frontend.checkpoint.weights import TOP_LEVEL_SOURCE, build_model_from_state_dict, select_weights
from repvit_deploy.frontend.graph.capture import capture_graph, format_user_error
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.graph.selection_pushdown import push_selection_into_layers
from repvit_deploy.storage.checkpoint_file import is_model_config
from repvit_deploy.storage.manifest import GraphCounts

PROBE_BATCH_SIZE = 2  # the smallest batch size that can reveal a dependency between images
_MAX_FP16 = 65504
_MAX_IMAGE_CHANNEL_COUNT = 4

# --normalize; stored transforms; the model's library; a guess that the BN statistics confirm; an unconfirmed guess
type NormalizationSource = Literal["option", "checkpoint", "library", "statistics", "guessed"]


@dataclass(frozen=True)
class LoadedModel:
    original_module: nn.Module
    spec: ModelSpec
    weights_source: str = TOP_LEVEL_SOURCE  # the location of the weights in the checkpoint
    packages: tuple[str, ...] = ()  # the packages and files that define the model's classes
    normalization_source: NormalizationSource = "guessed"
    assumptions: dict[str, str] = field(default_factory=dict)
    training_size: Size | None = None  # None if the checkpoint does not record it
    stored_transforms: StoredTransforms | None = None  # set if they define the resize of `spec`
    timm_config: Mapping[str, Any] = field(default_factory=dict)  # empty unless the model is timm's
    class_selector: ClassSelector | None = None  # set with --classes; `original_module` always has all classes

    @property
    def module(self) -> Adapter:
        """The original module, with the input and the outputs that `spec` describes."""
        return Adapter(self.original_module, self.spec, self.class_selector).eval()

    def with_uint8_input(self, channel_order: ChannelOrder | None) -> Self:
        """Return a copy that takes NHWC uint8 images in `channel_order`, or NCHW float images if it is None."""
        return replace(self, spec=replace(self.spec, channel_order=channel_order))

    def with_image_size(self, size: Size) -> Self:
        return replace(self, spec=replace(self.spec, imgsz=size, min_size=min(self.spec.min_size, *size)))

    def with_batch_size(self, batch_size: int) -> Self:
        return replace(self, spec=replace(self.spec, batch=batch_size))

    def with_classes(self, class_list: ClassList) -> Self:
        """Return a copy that has only the classes of `class_list`. This model must have all of its classes."""
        spec, selector = select_classes(self.spec, class_list, list(_run_probe(self).values()))
        assumptions = dict(self.assumptions)
        if selector.normalization:
            assumptions["softmax"] = "over the classes of --classes only, so their probabilities sum to 1"
        if spec.is_yolo:
            spec = yolo.update_class_metadata(spec)
        return replace(self, spec=spec, class_selector=selector, assumptions=assumptions)

    def capture_graph(self, dynamic_axes: tuple[Axis, ...] = ()) -> tuple[Graph, GraphCounts]:
        """Return the graph of `module`, and its counts before unused layers and classes are removed."""
        graph, counts = self._capture_module(dynamic_axes)
        if selector := self.class_selector:
            push_selection_into_layers(graph, selector.columns, has_softmax=selector.normalization is not None)
        return graph, counts

    def _capture_module(self, dynamic_axes: tuple[Axis, ...]) -> tuple[Graph, GraphCounts]:
        if not self.spec.is_yolo:
            return capture_graph(self.module, self.spec, dynamic_axes)
        head_layer = get_head_layer(self.original_module)
        if not dynamic_axes:
            cache_static_grid(head_layer, self.spec, lambda: _run_probe(self.with_uint8_input(None)))
        with set_grid_recomputation(head_layer, is_enabled=bool(dynamic_axes)):
            return capture_graph(self.module, self.spec, dynamic_axes)


def load_model(path: Path, options: LoadOptions, expected_sha256: str | None = None) -> LoadedModel:
    """Load the checkpoint or the model YAML at `path`, and infer its spec.

    With `expected_sha256`, raise `UserError` unless the bytes that are deserialized have that hash. It is ignored for a
    model YAML, which has no weights and may be a stock name that is not a file.
    """
    user_code = UserCode(options.code or [])
    with user_code.activate_imports():
        if is_model_config(path):
            saved_object = build_model_from_config(path, options.trust)
        else:
            saved_object = read_checkpoint(path, user_code, options.trust, expected_sha256)
        checkpoint = saved_object if isinstance(saved_object, Mapping) else {}
        module, weights_source = _extract_module(saved_object, options, user_code)
        _require_finite_weights(module)
        spec, spec_assumptions, transforms = _infer_spec_with_transforms(module, checkpoint, options)
        assumptions = {
            "code": _describe_user_code(user_code),
            **spec_assumptions,
            "warning": _describe_overflowed_variances(module),
        }
        packages = _list_source_packages(module, checkpoint.get("version"))

    normalization_source: NormalizationSource = "guessed"
    if options.normalize:
        spec = replace(spec, preprocessing=spec.preprocessing.replace_normalization(options.normalize, spec.channels))
        normalization_source = "option"
    elif transforms:
        normalization_source = "checkpoint"
    elif spec.is_yolo or spec_inference.is_hub_model(options):
        normalization_source = "library"
    assumptions = {name: text for name, text in assumptions.items() if text}
    model = LoadedModel(
        original_module=module,
        spec=spec,
        weights_source=weights_source,
        packages=packages,
        normalization_source=normalization_source,
        assumptions=assumptions,
        training_size=(transforms and transforms.size) or find_training_size(module, checkpoint, options),
        stored_transforms=transforms if transforms and _has_stored_resize(module, transforms, spec.imgsz) else None,
        timm_config=find_timm_config(module, checkpoint, spec.channels),
    )
    return model.with_classes(options.classes) if options.classes else model


def _extract_module(saved_object: Any, options: LoadOptions, user_code: UserCode) -> tuple[nn.Module, str]:
    """Return the FP32 inference module in `saved_object`, and a description of its location."""
    weights, weights_source = select_weights(saved_object, options.weights)
    if isinstance(weights, nn.Module):
        module = weights
    else:
        module = build_model_from_state_dict(weights, options.arch, options.activation, user_code)
    detach_transform_modules(module)
    module, is_student = unwrap_model(module.float())
    module.eval().requires_grad_(False)
    if is_student:
        weights_source = f"the student in {weights_source}"
    return module, weights_source


def _infer_spec_with_transforms(
    module: nn.Module, checkpoint: Mapping[str, Any], options: LoadOptions
) -> tuple[ModelSpec, dict[str, str], StoredTransforms | None]:
    """Like `_infer_spec`, with the size and the preprocessing of any transforms that the checkpoint stores."""
    steps = find_transform_steps(module, checkpoint)
    if not steps or (yolo.is_yolo_model(module) and not yolo.is_yolo_classifier(module)):
        return *_infer_spec(module, checkpoint, options), None
    try:
        transforms = parse_stored_transforms(steps)
        sized_options = options.model_copy(update={"imgsz": options.imgsz or transforms.size})
        spec, assumptions = _infer_spec(module, checkpoint, sized_options)
        if not _has_stored_resize(module, transforms, spec.imgsz):
            return transforms.apply_to_spec(spec, spec.preprocessing), assumptions, transforms
        assumptions.pop("model", None)  # describes the default resize
        return transforms.apply_to_spec(spec), assumptions, transforms
    except UnsupportedTransformError as error:
        if not options.normalize:
            raise
        spec, assumptions = _infer_spec(module, checkpoint, options)
        assumptions["preprocessing"] = f"the default, because the stored transforms cannot be reproduced: {error.cause}"
        return spec, assumptions, None


def _has_stored_resize(module: nn.Module, transforms: StoredTransforms, size: Size) -> bool:
    """Return True if `transforms` define the resize to `size`. Ultralytics stretches to any other non-square size."""
    if yolo.is_ultralytics_model(module) and size[0] != size[1]:
        return size == transforms.size
    return transforms.size is not None


def _infer_spec(
    module: nn.Module, checkpoint: Mapping[str, Any], options: LoadOptions
) -> tuple[ModelSpec, dict[str, str]]:
    """Return the spec that matches what `module` accepts and returns, and the assumptions that it required."""
    candidates = _list_input_specs(module, checkpoint, options)
    check_shape(candidates[0].batch, candidates[0].imgsz, candidates[0].stride)
    with TopKTracker() as tracker:
        spec, named_outputs = _find_accepted_spec(module, candidates)
    outputs = list(named_outputs.values())
    if spec.is_yolo:
        spec, assumptions = yolo.complete_spec(module, spec, outputs, tracker.has_top_k, options.head)
    else:
        spec, assumptions = spec_inference.complete_spec(module, checkpoint, spec, outputs, tracker.has_top_k, options)
    output_names = tuple(named_outputs)
    if spec.retained_output_indices:
        output_names = tuple(f"output{index}" for index in range(len(spec.retained_output_indices)))
    return replace(spec, output_names=output_names), assumptions


def _list_input_specs(module: nn.Module, checkpoint: Mapping[str, Any], options: LoadOptions) -> list[ModelSpec]:
    """Return one provisional spec for each candidate channel count."""
    if options.activation and not is_rebuilt_repvit(module):
        raise UserError("--activation applies only to a RepViT that is rebuilt from a state dict, without --arch.")
    channel_counts = list_candidate_channel_counts(module)
    if yolo.is_yolo_model(module):
        spec = yolo.prepare_for_export(module, checkpoint, options)
        return [replace(spec, channels=count) for count in channel_counts]
    if yolo.is_top_k_head(options.head):
        raise UserError(f"--head {options.head} applies only to Ultralytics models that have such a head.")
    return [spec_inference.infer_input_spec(module, checkpoint, options, count) for count in channel_counts]


def _find_accepted_spec(module: nn.Module, candidates: list[ModelSpec]) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Return the first of `candidates` whose input `module` accepts, and the outputs for that input."""
    errors_by_channel_count = {}
    for spec in candidates:
        try:
            return spec, _run_probe(LoadedModel(module, spec))
        except UserError as error:
            if error.__cause__ is None:  # The forward pass succeeded, and its result is invalid.
                raise
            errors_by_channel_count[spec.channels] = error
    # Report the failure for the most probable channel count.
    channel_count = get_first_conv_channel_count(module)
    if channel_count > _MAX_IMAGE_CHANNEL_COUNT:
        channel_count = candidates[0].channels
    raise errors_by_channel_count[channel_count]


def _run_probe(model: LoadedModel) -> dict[str, Tensor]:
    """Return the named outputs for an all-zero input, of at most `PROBE_BATCH_SIZE` images if `model` accepts that."""
    if model.spec.batch > PROBE_BATCH_SIZE:
        with suppress(UserError):
            return _run_probe(model.with_batch_size(PROBE_BATCH_SIZE))
    input_shape = model.spec.get_input_shape(model.spec.batch, model.spec.imgsz)
    try:
        with torch.no_grad():
            outputs = model.module.compute_named_outputs(torch.zeros(input_shape))
    except UserError:
        raise
    except Exception as error:
        hint = "Check --imgsz and --batch, and that --code is the code that the model was trained with."
        raise UserError(
            f"The model fails on an input of shape {list(input_shape)}.\n{format_user_error(error)}\n{hint}"
        ) from error
    if not outputs:
        raise UserError("The model's forward returns no tensor.")
    return outputs


def _require_finite_weights(module: nn.Module) -> None:
    for name, tensor in module.state_dict().items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            continue
        # Other buffers may be infinite: attention masks are, and so are variances that overflowed FP16.
        must_be_finite = name.endswith(("weight", "bias", "running_mean"))
        if tensor.isnan().any() or (must_be_finite and tensor.isinf().any()):
            raise UserError(
                f"{escape_newlines(name)} contains NaN or Inf: training diverged. Use an earlier checkpoint."
            )


def _describe_user_code(user_code: UserCode) -> str:
    """Describe the library classes that `--code` overrides and the `--code` paths that are unused, or return ""."""
    unused_notes = [f"{path.name} is unused" for path in user_code.find_unused_paths()]
    return "; ".join([*user_code.overrides, *unused_notes])


def _describe_overflowed_variances(module: nn.Module) -> str:
    """Return a warning that names each BN whose running variance overflowed, or "" if none did.

    Ultralytics saves in FP16, where a large variance becomes Inf or, in newer releases, the maximum FP16 value.
    """
    layer_names = [
        escape_newlines(name.removesuffix(".running_var"))
        for name, values in module.named_buffers()
        if name.endswith("running_var") and (values.isinf() | (values == _MAX_FP16)).any()
    ]
    if not layer_names:
        return ""
    return (
        f"a variance overflowed FP16 when it was saved, in {', '.join(layer_names)}. "
        "The exported file matches the checkpoint as saved"
    )


def _list_source_packages(module: nn.Module, training_version: object) -> tuple[str, ...]:
    """Describe the packages and files, other than torch, that define the layers of `module`.

    They are always printed, because the checkpoint of a fork that edits a stock class loads with the stock class too.
    """
    descriptions = set()
    for module_name in {type(layer).__module__ for layer in module.modules()}:
        file = getattr(sys.modules.get(module_name), "__file__", None)
        if file and not module_name.startswith("torch."):
            descriptions.add(_describe_source_package(module_name, Path(file), training_version))
    return tuple(sorted(descriptions))


def _describe_source_package(module_name: str, file: Path, training_version: object) -> str:
    package = sys.modules[module_name.partition(".")[0]]
    if USER_MODULE_PREFIX in module_name or not hasattr(package, "__version__"):
        return file.name
    description = f"{package.__name__} {package.__version__}"
    if "site-packages" not in file.parts and package.__name__ != "repvit_deploy":
        description += f" from the directory {Path(str(package.__file__)).parents[1].name}"
    if package.__name__ == "ultralytics" and isinstance(training_version, str):
        description += f" (trained with {escape_newlines(training_version)})"
    return description
