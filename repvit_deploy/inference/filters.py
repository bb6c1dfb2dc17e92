"""Resolve the keywords of `Predictor` that select detections, against what a model can report."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral

from repvit_deploy.core.errors import UserError, escape_newlines
from repvit_deploy.core.options.predictor import PredictorOptions
from repvit_deploy.core.spec import ModelSpec, Nms
from repvit_deploy.tasks.decoders.base import OutputDecoder

ClassSelection = str | int | Iterable[str | int]
_MAX_LISTED_CLASSES = 20


def resolve_nms(decoder: OutputDecoder, options: PredictorOptions) -> tuple[Nms, list[str]]:
    """Return the settings in effect, and a note for each option that the file's in-graph NMS overrides."""
    file_nms = decoder.spec.nms
    nms = replace(file_nms, **options.model_dump(include={"conf", "iou", "max_det"}, exclude_none=True))
    if decoder.has_top_k and options.max_det is None:  # the model limits its own rows
        nms = replace(nms, max_det=sys.maxsize)
    notes = []
    if nms.conf < decoder.min_conf:
        notes.append(
            f"The file's in-graph NMS drops scores below {decoder.min_conf:g}. Export it with --conf {nms.conf:g}."
        )
        nms = replace(nms, conf=decoder.min_conf)
    if decoder.has_nms and nms.iou != file_nms.iou:
        notes.append(
            f"The file's in-graph NMS has an IoU threshold of {file_nms.iou:g}. Export it with --iou {nms.iou:g}."
        )
        nms = replace(nms, iou=file_nms.iou)
    if decoder.has_nms and nms.max_det > file_nms.max_det:
        notes.append(
            f"The file's in-graph NMS returns {file_nms.max_det} rows. Export it with --max-det {nms.max_det}."
        )
        nms = replace(nms, max_det=file_nms.max_det)
    return nms, notes


def resolve_class_ids(spec: ModelSpec, classes: ClassSelection | None) -> list[int] | None:
    """Convert `classes`, which are names or indices, to indices. None selects all classes."""
    if classes is None:
        return None
    if not spec.is_detector:
        raise UserError(f"classes requires a detector, and the model's task is '{spec.task}'.")
    class_ids = []
    for item in classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]:
        if item in spec.class_names:
            class_ids += [class_id for class_id, name in enumerate(spec.class_names) if name == item]
        elif isinstance(item, Integral) and 0 <= int(item) < spec.class_count:
            class_ids.append(int(item))
        else:
            names = escape_newlines(", ".join(spec.class_names[:_MAX_LISTED_CLASSES]))
            raise UserError(
                f"The model has no class {item!r}. Expected an index from 0 to {spec.class_count - 1}"
                + (f", or a name such as: {names}." if names else ".")
            )
    if not class_ids:
        raise UserError("classes is empty. Expected at least one name or index, or None for all classes.")
    return class_ids
