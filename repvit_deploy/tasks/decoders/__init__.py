"""Output decoders: one module for each tensor layout.

Every `OutputDecoder` subclass in this package that sets `name` is registered, so a new layout needs only a new module.
"""

import importlib
import math
import pkgutil
from abc import ABCMeta
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.decoders.base import OutputDecoder, OutputSample


@cache
def discover_decoders() -> dict[str, type[OutputDecoder]]:
    """Return the decoder classes by name, in the order in which they are matched against a model's outputs."""
    decoder_classes: dict[str, type[OutputDecoder]] = {}
    for module_info in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{module_info.name}")
        for member in vars(module).values():
            if not (isinstance(member, ABCMeta) and issubclass(member, OutputDecoder) and "name" in vars(member)):
                continue
            registered_class = decoder_classes.setdefault(member.name, member)
            if registered_class is not member:
                raise TypeError(f"{registered_class.__name__} and {member.__name__} both have name '{member.name}'.")
    return dict(sorted(decoder_classes.items(), key=lambda item: item[1].match_order))


def get_decoder_class(name: str) -> type[OutputDecoder]:
    decoder_classes = discover_decoders()
    if name not in decoder_classes:  # the metadata of a file can name any head
        known_names = ", ".join(sorted(decoder_classes))
        raise UserError(f"This version of repvit-deploy has no head '{escape_newlines(name)}', only {known_names}.")
    return decoder_classes[name]


def create_decoder(spec: ModelSpec) -> OutputDecoder:
    return get_decoder_class(spec.head)(spec)


def infer_output_spec(
    spec: ModelSpec,
    outputs: Outputs,
    has_top_k: bool,
    keypoint_shape: tuple[int, int] | None = None,
    angle_count: int = 0,
) -> ModelSpec | None:
    """Return `spec` with the task and head of the first decoder that matches `outputs`, or None if none does.

    `has_top_k` is True if the forward pass ran a top-k or a sort. `keypoint_shape` and `angle_count` are attributes of
    the model's head layer, if it has them. `spec.class_count` is 0 if it is unknown.
    """
    for task, extra_count in _iterate_possible_tasks(spec, outputs, keypoint_shape, angle_count):
        task_spec = replace(spec, task=task, keypoint_shape=keypoint_shape if task == "pose" else None)
        sample = OutputSample(outputs, has_top_k, extra_count)
        for decoder_class in discover_decoders().values():
            matched_spec = decoder_class.match_outputs(task_spec, sample)
            if matched_spec is not None:
                return replace(matched_spec, head=decoder_class.name)
    return None


def _iterate_possible_tasks(
    spec: ModelSpec, outputs: Outputs, keypoint_shape: tuple[int, int] | None, angle_count: int
) -> Iterator[tuple[str, int]]:
    """Yield each task with its count of extra values. Extra values of unknown meaning come last."""
    if len(outputs) > 1 and outputs[1].ndim == 4:
        yield "segment", outputs[1].shape[1]
    if keypoint_shape:
        yield "pose", math.prod(keypoint_shape)
    if angle_count:
        yield "obb", angle_count
    yield "detect", 0
    if outputs[0].ndim != 3:
        return
    _, middle_dimension, last_dimension = outputs[0].shape
    if spec.class_count and 4 + spec.class_count < middle_dimension < last_dimension:
        yield "detect", middle_dimension - 4 - spec.class_count
    if 6 < last_dimension < middle_dimension:
        yield "detect", last_dimension - 6
