"""Instance segmentation. The extra values are coefficients of the mask prototypes in the second output."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import Letterbox
from repvit_deploy.data.annotations import Label, Region
from repvit_deploy.tasks.boxes import estimate_map_loss
from repvit_deploy.tasks.columns import CORNER_COLUMNS, Column, create_region_transform
from repvit_deploy.tasks.detect import DetectTask
from repvit_deploy.tasks.detections import Detections
from repvit_deploy.tasks.instance_masks import InstanceMasks
from repvit_deploy.tasks.masks import compute_mask_iou, compute_masks, render_label_masks, resample_prototypes
from repvit_deploy.tasks.prediction import Prediction

if TYPE_CHECKING:  # predicting does not import the dataset readers
    from repvit_deploy.data.dataset import Dataset

_PROTOTYPES_INDEX = 1
_MAX_PROTOTYPE_DIMENSION = 80  # of the prototypes that are stored for agreement
_TYPICAL_MASK_ERROR = 0.2  # 1 - IoU between a good mask and its label


class SegmentTask(DetectTask):
    has_masks = True
    extras_name = "mask coefficients"
    extras_kind = "mask"

    def get_extra_columns(self, column_count: int) -> list[Column]:
        return [Column(f"mask coefficient {index}") for index in range(column_count)]

    def get_part_name(self, output_index: int) -> str:
        return "mask prototypes" if output_index == _PROTOTYPES_INDEX else super().get_part_name(output_index)

    def describe_extra_outputs(self) -> dict[int, dict[str, Any]]:
        meaning = "mask prototypes: a mask is where their sum, weighted by its coefficients, is over 0 in its box"
        return {_PROTOTYPES_INDEX: {"meaning": meaning, "scores": "logits", "covers": self.spec.canvas_box}}

    def add_extras(self, prediction: Prediction, extras: np.ndarray, outputs: Outputs, letterbox: Letterbox) -> None:
        canvas_box = replace(self.spec, imgsz=letterbox.canvas_size).canvas_box
        # The copy outlives the runner's buffer. Without detections, no prototype is needed.
        prototypes = outputs[_PROTOTYPES_INDEX][: None if len(extras) else 0].astype(np.float32)
        prediction.instance_masks = InstanceMasks(
            extras, prototypes, letterbox.map_box_to_image(canvas_box), prediction.boxes.copy(), letterbox.image_size
        )

    def extract_prototypes(self, outputs: Outputs) -> np.ndarray | None:
        return outputs[_PROTOTYPES_INDEX].astype(np.float32)

    def compact_prediction(self, prediction: Detections, retain_details: bool) -> Detections:
        prediction = super().compact_prediction(prediction, retain_details)
        if prediction.prototypes is None:
            return prediction
        _, height, width = prediction.prototypes.shape
        step = math.ceil(max(height, width) / _MAX_PROTOTYPE_DIMENSION)
        box, size = prediction.prototype_box, (math.ceil(height / step), math.ceil(width / step))
        prototypes = resample_prototypes(prediction.prototypes, box, box, size)
        return replace(prediction, prototypes=prototypes.astype(np.float16))

    def align_predictions(
        self, reference: Detections, candidate: Detections, reference_region: Region, candidate_region: Region
    ) -> tuple[Detections, Detections]:
        reference, candidate = super().align_predictions(reference, candidate, reference_region, candidate_region)
        transform = create_region_transform(CORNER_COLUMNS, candidate_region, reference_region, clip_points=False)
        x1, y1, x2, y2 = transform(np.array(candidate.prototype_box, np.float64)).tolist()
        return reference, replace(candidate, prototype_box=(x1, y1, x2, y2))

    def has_labeled_extras(self, label: Label) -> bool:
        return label.has_mask

    def compute_extra_overlaps(
        self, prediction: Detections, rows: np.ndarray, labels: list[Label], dataset: "Dataset"
    ) -> np.ndarray:
        prototypes = prediction.prototypes
        assert prototypes is not None
        canvas_size = self.spec.imgsz
        if letterbox := self.spec.letterbox:  # the labels are in the pixels of the frame
            canvas_size = letterbox.canvas_size
            labels = [_map_label_to_canvas(label, letterbox) for label in labels]
        label_masks = render_label_masks(labels, canvas_size, (prototypes.shape[1], prototypes.shape[2]))
        has_labeled_class = np.isin(rows[:, 5], [label.class_id for label in labels])
        masks = compute_masks(
            rows[has_labeled_class, 6:], rows[has_labeled_class, :4], prototypes, prediction.prototype_box
        )
        overlaps = np.zeros((len(rows), len(labels)))
        overlaps[has_labeled_class] = compute_mask_iou(masks, label_masks)
        return overlaps

    def compute_extra_losses(
        self, reference: Detections, candidate: Detections, reference_rows: np.ndarray, candidate_rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Crop the masks of both models to the reference boxes, since box errors are counted separately."""
        if reference.prototypes is None or candidate.prototypes is None:
            return {}
        boxes, prototype_box = reference_rows[:, :4], reference.prototype_box
        _, height, width = reference.prototypes.shape
        prototypes = resample_prototypes(candidate.prototypes, candidate.prototype_box, prototype_box, (height, width))
        reference_masks = compute_masks(reference_rows[:, 6:], boxes, reference.prototypes, prototype_box)
        candidate_masks = compute_masks(candidate_rows[:, 6:], boxes, prototypes, prototype_box)
        union_areas = (reference_masks | candidate_masks).sum(axis=(1, 2))
        iou_errors = (reference_masks ^ candidate_masks).sum(axis=(1, 2)) / union_areas.clip(min=1)
        return {"masks": 100 * estimate_map_loss(iou_errors, _TYPICAL_MASK_ERROR)}


def _map_label_to_canvas(label: Label, letterbox: Letterbox) -> Label:
    """Convert `label` from the pixels of the frame to those of the canvas of `letterbox`."""
    x_scale, y_scale = letterbox.scales
    left, top, width, height = label.image_region
    region = letterbox.left + left / x_scale, letterbox.top + top / y_scale, width / x_scale, height / y_scale
    return replace(label.map_to_pixels((letterbox.left, letterbox.top, 1 / x_scale, 1 / y_scale)), image_region=region)
