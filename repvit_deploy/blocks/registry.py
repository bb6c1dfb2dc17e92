"""Register this package's blocks with an unmodified Ultralytics installation.

Its parser scales only the classes that it knows. So each row that names one of these blocks is parsed as a stock stage,
the placeholder, and the block is then built with the placeholder's channel counts and repeat count.
"""

import copy
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from repvit_deploy.blocks import csp, parts, repvit
from repvit_deploy.blocks.configs import Config, load_packaged_config
from repvit_deploy.core.errors import create_missing_extra_error

_NAME_PREFIX = "repvit_deploy."
_BLOCK_CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(repvit.RepViTBlock, repvit.PaperRepViTBlock, csp.Bottleneck, csp.C3, csp.C2f, csp.C3k2),
        *(csp.C3k2RepViT, csp.C3k2RepViTParallel, csp.RepViTC3k2),
    )
}


def register() -> None:
    """Make the blocks usable in model YAMLs, and enable the packaged configs such as `YOLO("yolo26n-repvit-a.yaml")`.

    A name that Ultralytics or a fork already defines keeps its meaning. Prefix it to get this package's block:
    `repvit_deploy.C3k2`.
    """
    try:
        from ultralytics.nn import tasks
    except ImportError as error:
        raise create_missing_extra_error("Ultralytics", "yolo") from error
    parse_stock_model = tasks.parse_model
    load_stock_config = tasks.yaml_model_load
    if parse_stock_model.__code__.co_filename == __file__:  # already registered
        return

    @wraps(parse_stock_model)
    def parse_model(d: Config, ch: int, verbose: bool = True) -> Any:  # Ultralytics' signature
        return _parse_model_with_blocks(tasks, parse_stock_model, d, ch, verbose)

    @wraps(load_stock_config)
    def load_config(path: Any) -> Config:
        return load_packaged_config(str(path), load_stock_config) or load_stock_config(path)

    tasks.parse_model = parse_model
    for name, module in list(sys.modules.items()):
        if name.startswith("ultralytics.") and vars(module).get("yaml_model_load") is load_stock_config:
            vars(module)["yaml_model_load"] = load_config


def _register_if_ultralytics_is_imported() -> None:
    """Ultralytics rebuilds a loaded model from its YAML to train it, even in processes that never called `register`."""
    if "ultralytics.nn.tasks" in sys.modules:
        register()


parts.UNPICKLE_HOOKS.append(_register_if_ultralytics_is_imported)


def _parse_model_with_blocks(
    tasks: Any, parse_stock_model: Callable[..., Any], config: Config, channel_count: int, verbose: bool
) -> Any:
    rows = config["backbone"] + config["head"]
    block_classes = {}  # by layer index
    for index, (_, _, name, _) in enumerate(rows):
        block_class = _BLOCK_CLASSES.get(name.removeprefix(_NAME_PREFIX))
        if block_class and not hasattr(tasks, name):
            block_classes[index] = block_class
    if not block_classes:
        return parse_stock_model(config, channel_count, verbose)

    placeholder_config = config | {"backbone": _create_placeholder_rows(config, block_classes), "head": []}
    layers, saved_layer_indices = parse_stock_model(placeholder_config, channel_count, False)
    for index, block_class in block_classes.items():
        placeholder = layers[index]
        try:
            block = _build_block(block_class, placeholder, *_split_arguments(rows[index][3]))
        except (TypeError, ValueError) as error:
            raise ValueError(f"Layer {index}: {error}") from error
        qualified_name = f"{block_class.__module__}.{block_class.__name__}"
        parameter_count = sum(parameter.numel() for parameter in block.parameters())
        vars(block).update(i=index, f=placeholder.f, type=qualified_name, np=parameter_count)
        layers[index] = block
    if verbose:
        for layer, (_, _, name, args) in zip(layers, rows, strict=True):
            tasks.LOGGER.info(f"{layer.i:3}  from {layer.f!s:14}{layer.np:10,}  {name} {args}")
    return layers, saved_layer_indices


def _create_placeholder_rows(config: Config, block_classes: dict[int, Any]) -> list[Any]:
    """Return the layer rows of `config`, with a stock stage at each index in `block_classes`."""
    rows = copy.deepcopy(config["backbone"] + config["head"])
    # The parser selects the newer head variant for a model with a C3k2, so a placeholder must not change that choice.
    has_new_head = config.get("end2end") or any(name in ("C3k2", "C2PSA") for _, _, name, _ in rows)
    placeholder_name = "C3k2" if has_new_head else "C2f"
    for index, block_class in block_classes.items():
        args, _ = _split_arguments(rows[index][3])
        if not args or type(args[0]) is not int:
            raise ValueError(f"Layer {index}: {block_class.__name__}'s first argument must be its output channels.")
        rows[index][2:] = ("C3k2", args) if block_class is csp.RepViTC3k2 else (placeholder_name, args[:1])
    return rows


def _split_arguments(args: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Split a row's arguments into positional arguments and an optional trailing map of keyword arguments."""
    if args and isinstance(args[-1], dict):
        return list(args[:-1]), args[-1]
    return list(args), {}


def _build_block(block_class: Any, placeholder: Any, args: list[Any], options: dict[str, Any]) -> nn.Module:
    c_in = placeholder.cv1.conv.in_channels
    c_out = placeholder.cv2.conv.out_channels
    repeat_count = len(placeholder.m)
    if block_class is csp.RepViTC3k2:
        return block_class(c_in, placeholder, **options)
    if issubclass(block_class, csp.CSP):
        return block_class(c_in, c_out, repeat_count, *args[1:], **options)
    blocks = [block_class(c_out if index else c_in, c_out, *args[1:], **options) for index in range(repeat_count)]
    return nn.Sequential(*blocks) if repeat_count > 1 else blocks[0]
