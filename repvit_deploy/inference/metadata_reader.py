"""Read a model file's `ModelSpec` from this package's metadata, or else from Ultralytics' metadata."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import compute_file_sha256
from repvit_deploy.core.metadata import METADATA_KEY, ModelMetadata, get_sidecar_path
from repvit_deploy.core.spec import DETECTION_TASKS, ModelSpec, Nms, Preprocessing, parse_size

_REQUIRED_ULTRALYTICS_KEYS = {"task", "names", "imgsz"}


def parse_embedded_metadata(metadata: Mapping[str, str], origin: str) -> ModelMetadata | None:
    """Parse this package's entry in the ONNX `metadata`. `origin` names the file in an error."""
    if METADATA_KEY not in metadata:
        return None
    return ModelMetadata.parse(metadata[METADATA_KEY], f"The description in {origin}")


def read_sidecar_metadata(compiled_path: Path) -> ModelMetadata | None:
    """Read the JSON file next to `compiled_path`, if there is one, and check that it belongs to that file."""
    sidecar_path = get_sidecar_path(compiled_path)
    if not sidecar_path.is_file():
        return None
    metadata = ModelMetadata.read(sidecar_path)
    if metadata.engine_sha256 != compute_file_sha256(compiled_path):
        raise UserError(f"{sidecar_path} describes another engine than {compiled_path.name}. Copy the two together.")
    return metadata


def parse_model_spec(metadata: Mapping[str, str], input_shape: Sequence[int], origin: str) -> ModelSpec | None:
    """Return the spec in the ONNX `metadata`, or None if it describes no supported task."""
    if embedded_metadata := parse_embedded_metadata(metadata, origin):
        spec = embedded_metadata.convert_to_spec()
        # Files of release 0.2.0 have no `image_loader`. Only those of YOLO models have `names`.
        return replace(spec, image_loader="opencv") if "names" in metadata else spec
    if not metadata.keys() >= _REQUIRED_ULTRALYTICS_KEYS or len(input_shape) != 4:
        return None
    if metadata["task"] not in (*DETECTION_TASKS, "classify"):
        return None
    return _parse_ultralytics_spec(metadata, input_shape)


def _parse_ultralytics_spec(metadata: Mapping[str, str], input_shape: Sequence[int]) -> ModelSpec:
    task = metadata["task"]
    class_names = _parse_literal(metadata, "names")
    export_arguments = _parse_literal(metadata, "args", {})
    is_detr = metadata.get("head") == "RTDETRDecoder"
    size = parse_size(_parse_literal(metadata, "imgsz"))
    head = "raw"
    preprocessing = Preprocessing("stretch" if is_detr else "letterbox")
    if task not in DETECTION_TASKS:
        head = "classifier"
        preprocessing = Preprocessing.create_ultralytics_classifier_default(size)
    elif is_detr or _parse_literal(metadata, "end2end"):
        head = "end-to-end"
    elif export_arguments.get("nms"):
        head = "nms"
    input_layout = metadata.get("input", "")
    channel_order: Any = input_layout.split()[-1].lower() if input_layout.startswith("uint8") else None
    return ModelSpec(
        task=task,
        imgsz=size,
        channels=input_shape[3 if channel_order else 1] or 3,
        stride=_parse_literal(metadata, "stride", 32),
        head=head,
        class_count=len(class_names),
        class_names=tuple(str(class_names[index]) for index in sorted(class_names, key=int)),
        keypoint_shape=tuple(_parse_literal(metadata, "kpt_shape")) if task == "pose" else None,
        has_centered_boxes=is_detr,
        has_normalized_boxes=is_detr,
        preprocessing=preprocessing,
        image_loader="opencv",
        channel_order=channel_order,
        nms=Nms(conf=export_arguments.get("conf") or Nms.conf),
    )


def _parse_literal(metadata: Mapping[str, str], key: str, default: Any = None) -> Any:
    return ast.literal_eval(metadata[key]) if key in metadata else default
