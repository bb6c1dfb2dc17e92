"""Object detection, and the base of every task that predicts boxes.

Three array formats recur:

- A dense output has a column for each anchor: center, size, a score for each class, and the task's extra values.
- Rows are what an end-to-end file returns: a box, a score, a class, and the task's extra values.
- Detections are rows whose box is always an axis-aligned x1, y1, x2, y2.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import Letterbox, ModelSpec
from repvit_deploy.data.annotations import Label, Region
from repvit_deploy.data.frames import Frame
from repvit_deploy.tasks.base import Agreement, Predictions, SampleLosses, Task
from repvit_deploy.tasks.boxes import MIN_SCORE, compute_iou
from repvit_deploy.tasks.columns import (
    CENTERED_COLUMNS,
    CORNER_COLUMNS,
    Column,
    ColumnTransform,
    create_column_transform,
    create_region_transform,
)
from repvit_deploy.tasks.detection_agreement import (
    MISSING_BOXES_LOSS,
    collect_sorted_scores,
    compute_detection_agreement,
)
from repvit_deploy.tasks.detections import Detections, compute_score_cutoff
from repvit_deploy.tasks.label_matching import (
    BOX_MATCHES,
    RESULT_MATCHES,
    LabelMatches,
    convert_labels_to_rows,
    match_by_overlap,
)
from repvit_deploy.tasks.matching import CONFIDENT_SCORE, compute_tie_break_cost, has_area
from repvit_deploy.tasks.nms import apply_greedy_nms, rank_confident_anchors
from repvit_deploy.tasks.prediction import Prediction

if TYPE_CHECKING:  # predicting does not import the dataset readers
    from repvit_deploy.data.dataset import Dataset

_MAX_COMPACT_CANDIDATES = 1000
_THRESHOLD_MARGIN = 0.1  # a result that scores this close to the threshold can cross it by noise
_MIN_RESULT_IOU = 0.5


class DetectTask(Task):
    agreement_metric = "agreement with FP32's detections"
    overlap_metric: ClassVar[Literal["IoU", "ProbIoU"]] = "IoU"  # what the NMS threshold refers to
    nms_algorithm: ClassVar[Literal["greedy", "fast"]] = "greedy"
    min_map_score: ClassVar[float] = MIN_SCORE  # the default `conf` of Ultralytics' `val`
    extras_name: ClassVar[str] = "extras"  # the part name of the extra values in equivalence checks
    extra_units: ClassVar[str] = ""  # appended to the units of the box in the file's metadata

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self._row_transforms: dict[tuple[int, Letterbox], ColumnTransform] = {}

    # Columns

    def get_box_columns(self, is_centered: bool) -> Sequence[Column]:
        """Return the box columns of rows."""
        return CENTERED_COLUMNS if is_centered else CORNER_COLUMNS

    def get_score_columns(self) -> list[Column]:
        return [Column(f"score of {name}") for name in self.spec.class_names or range(self.spec.class_count)]

    def get_extra_columns(self, column_count: int) -> list[Column]:
        return [Column(f"extra {index}") for index in range(column_count)]

    def get_dense_columns(self, column_count: int) -> list[Column]:
        columns = [*CENTERED_COLUMNS, *self.get_score_columns()]
        return columns + self.get_extra_columns(column_count - len(columns))

    def get_row_columns(self, column_count: int, is_centered: bool = False) -> list[Column]:
        columns = [*self.get_box_columns(is_centered), Column("score"), Column("class")]
        return columns + self.get_extra_columns(column_count - len(columns))

    def get_detection_columns(self, column_count: int) -> list[Column]:
        return self.get_row_columns(column_count)

    def create_row_transform(self, column_count: int, letterbox: Letterbox) -> ColumnTransform:
        """Create the transform of final rows to the image. It clips corners and keypoints to the image."""
        return create_column_transform(self.get_row_columns(column_count), letterbox, clip_points=True)

    def create_dense_transform(self, column_count: int, letterbox: Letterbox) -> ColumnTransform:
        """Create the transform of a dense output to the image. It does not clip, since that changes what NMS keeps."""
        transform = create_column_transform(self.get_dense_columns(column_count), letterbox, clip_points=False)
        return ColumnTransform(*(parameter[:, None] for parameter in transform))

    def split_extras(self, extras: np.ndarray) -> dict[str, np.ndarray]:
        """Split batch x extra values x anchors into parts that each have their own scale, by part name."""
        return {self.extras_name: extras} if extras.size else {}

    def get_part_name(self, output_index: int) -> str:
        """Return the part name, in equivalence checks, of an output after the first."""
        return self.get_output_name(output_index)

    def describe_extra_outputs(self) -> dict[int, dict[str, Any]]:
        """Return the `OutputMetadata` fields of the outputs after the first that this task uses, by output index."""
        return {}

    # Rows and NMS

    def convert_dense_boxes(self, centered_boxes: np.ndarray) -> np.ndarray:
        """Convert the 4 x anchors boxes of a dense output to the box format of rows."""
        centers, half_sizes = centered_boxes[:2], centered_boxes[2:] / 2
        return np.concatenate([centers - half_sizes, centers + half_sizes])

    def convert_to_detections(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def gather_rows(self, dense: np.ndarray, class_ids: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """Return a row for each pair of `class_ids` and `anchors` in the dense output of one image."""
        rows = np.empty((len(dense) - self.spec.class_count + 2, len(anchors)), dense.dtype)
        rows[:4] = self.convert_dense_boxes(dense[:4].take(anchors, axis=1))
        rows[4] = dense[4 + class_ids, anchors]
        rows[5] = class_ids
        if len(rows) > 6:
            rows[6:] = dense[4 + self.spec.class_count :, anchors]
        return rows.T

    def select_confident_rows(self, dense: np.ndarray, conf: float) -> np.ndarray:
        """Return a row for each anchor whose best class scores above `conf`, by descending score."""
        scores = dense[4 : 4 + self.spec.class_count]
        anchors = rank_confident_anchors(scores, conf)
        return self.gather_rows(dense, scores[:, anchors].argmax(axis=0), anchors)

    def apply_nms(self, detections: np.ndarray) -> np.ndarray:
        """Run `nms_algorithm` on `detections`, which are sorted by descending score. Return the retained indices."""
        return apply_greedy_nms(detections[:, :6], self.spec.nms)

    # Predictions

    def create_prediction(self, frame: Frame, rows: np.ndarray, outputs: Outputs, letterbox: Letterbox) -> Prediction:
        """Convert final `rows` on the canvas of `letterbox` to a prediction in the pixels of `frame`."""
        key = rows.shape[1], letterbox
        if key not in self._row_transforms:  # the frames of a video all have the same transform
            self._row_transforms = {key: self.create_row_transform(*key)}
        detections = self.convert_to_detections(self._row_transforms[key](rows.astype(np.float32, copy=False)))
        prediction = Prediction(
            frame,
            self.spec.class_names,
            is_detection=True,
            boxes=detections[:, :4].astype(np.float32, order="C"),
            scores=detections[:, 4].astype(np.float32),
            class_ids=detections[:, 5].astype(np.int64),
        )
        self.add_extras(prediction, detections[:, 6:].astype(np.float32, order="C"), outputs, letterbox)
        return prediction

    def add_extras(self, prediction: Prediction, extras: np.ndarray, outputs: Outputs, letterbox: Letterbox) -> None:
        """Set the fields of `prediction` that the extra values of its detections define."""

    def extract_prototypes(self, outputs: Outputs) -> np.ndarray | None:
        """Return the mask prototypes of one image in the form that `Detections` stores."""
        return None

    def reorder_classes(self, prediction: Detections, class_ids: np.ndarray) -> Detections:
        def reorder_rows(rows: np.ndarray) -> np.ndarray:
            rows = rows.copy()
            rows[:, 5] = class_ids.take(np.nan_to_num(rows[:, 5]).astype(int), mode="clip")
            return rows

        return prediction.map_rows(reorder_rows)

    def compact_prediction(self, prediction: Detections, retain_details: bool) -> Detections:
        """Without `retain_details`, drop the masks, the keypoints and the candidates with the lowest scores."""
        if retain_details:
            return prediction
        if len(prediction.candidates) > _MAX_COMPACT_CANDIDATES:
            candidates = prediction.candidates[:_MAX_COMPACT_CANDIDATES]
            score_cutoff = max(prediction.score_cutoff, compute_score_cutoff(candidates))
            prediction = replace(prediction, candidates=candidates, score_cutoff=score_cutoff)
        column_count = None if self.has_rotated_boxes else 6
        return replace(prediction, prototypes=None).map_rows(lambda rows: rows[:, :column_count].copy())

    def align_predictions(
        self, reference: Detections, candidate: Detections, reference_region: Region, candidate_region: Region
    ) -> tuple[Detections, Detections]:
        """Also clip the keypoints of both to the image, since a file with --frame may have clipped its own."""

        def map_prediction(prediction: Detections, region: Region) -> Detections:
            column_count = prediction.candidates.shape[1]
            columns = self.get_detection_columns(column_count)[:column_count]
            transform = create_region_transform(columns, region, reference_region)
            return prediction.map_rows(lambda rows: transform(rows))

        return map_prediction(reference, reference_region), map_prediction(candidate, candidate_region)

    # Scoring against labels

    def load_labels(self, image_paths: Sequence[Path], dataset: "Dataset") -> list[list[Label] | None] | None:
        from repvit_deploy.data.labels import load_labels

        labels = load_labels(image_paths, self.spec, dataset)
        return labels if any(labels) else None

    def match_labels(
        self, prediction: Detections, labels: list[Label], region: Region, dataset: "Dataset"
    ) -> dict[str, LabelMatches]:
        crowds = [label.map_to_pixels(region) for label in labels if label.is_crowd]
        objects = [label.map_to_pixels(region) for label in labels if not label.is_crowd]
        label_rows = convert_labels_to_rows(objects)
        rows, results = prediction.detections[prediction.detections[:, 4] > self.min_map_score], prediction.results
        matches = {
            BOX_MATCHES: match_by_overlap(rows, objects, compute_iou(rows, label_rows), crowds),
            RESULT_MATCHES: match_by_overlap(results, objects, self.compute_result_overlaps(results, objects), crowds),
        }
        if self.extras_kind and all(map(self.has_labeled_extras, objects)):
            overlaps = np.zeros((len(rows), len(objects)))
            if overlaps.size:
                overlaps = self.compute_extra_overlaps(prediction, rows, objects, dataset)
            matches[self.extras_kind] = match_by_overlap(rows, objects, overlaps, crowds)
        return matches

    def compute_result_overlaps(self, rows: np.ndarray, labels: list[Label]) -> np.ndarray:
        """Return the overlaps of `rows` x `labels` that precision and recall use."""
        return compute_iou(rows, convert_labels_to_rows(labels))

    def has_labeled_extras(self, label: Label) -> bool:
        """Return True if `label` has the mask, the keypoints or the angle that `extras_kind` requires."""
        return False

    def compute_extra_overlaps(
        self, prediction: Detections, rows: np.ndarray, labels: list[Label], dataset: "Dataset"
    ) -> np.ndarray:
        """Return the overlaps of `rows` x `labels` for `extras_kind`. Neither is empty."""
        raise NotImplementedError(f"{type(self).__name__} has no extra values to score.")

    # Scoring against a reference model

    def find_missing_results(self, source: Predictions, target: Predictions, conf: float) -> SampleLosses:
        image_indices, class_ids, is_missing = [], [], []
        min_score = min(conf + _THRESHOLD_MARGIN, conf + (1 - conf) / 4)
        for image_index, (source_prediction, target_prediction) in enumerate(zip(source, target, strict=True)):
            rows = source_prediction.results
            rows = rows[(rows[:, 4] >= min_score) & has_area(rows)]
            iou = np.nan_to_num(compute_iou(rows, target_prediction.results))
            image_indices.append(np.full(len(rows), image_index))
            class_ids.append(rows[:, 5])
            is_missing.append(iou.max(axis=1, initial=0) < _MIN_RESULT_IOU)
        return SampleLosses(np.concatenate(image_indices), np.concatenate(class_ids), np.concatenate(is_missing))

    def get_class_ids(self, prediction: Detections) -> set[int]:
        rows = prediction.detections
        return set(rows[rows[:, 4] >= CONFIDENT_SCORE, 5].astype(int).tolist())

    def count_samples(self, reference: Predictions) -> tuple[int, str] | None:
        scores = collect_sorted_scores(reference)
        min_score = max(min(CONFIDENT_SCORE, scores[0] / 2), MIN_SCORE)
        return int(np.count_nonzero(scores >= min_score)), "objects that FP32 detects"

    def align_thresholds(self, reference: Predictions, candidate: Predictions) -> tuple[Predictions, Predictions]:
        aligned_reference, aligned_candidate = [], []
        for reference_prediction, candidate_prediction in zip(reference, candidate, strict=True):
            score_cutoff = max(reference_prediction.score_cutoff, candidate_prediction.score_cutoff)
            aligned_reference.append(replace(reference_prediction, score_cutoff=score_cutoff))
            aligned_candidate.append(replace(candidate_prediction, score_cutoff=score_cutoff))
        return aligned_reference, aligned_candidate

    def compute_distortion(self, reference: Predictions, candidate: Predictions) -> float:
        agreement = self.compute_agreement(reference, candidate)
        extra_losses = [loss for name, loss in agreement.losses.items() if not name.startswith(MISSING_BOXES_LOSS)]
        return 100 - agreement.value + abs(agreement.score_drift) / 20 + max(extra_losses, default=0)

    def compute_agreement(self, reference: Predictions, candidate: Predictions) -> Agreement:
        return compute_detection_agreement(self, reference, candidate)

    def compute_extra_match_cost(self, source_rows: np.ndarray, target_rows: np.ndarray) -> np.ndarray | float:
        """Return the matching cost that the extra values add for each pair of detections."""
        return compute_tie_break_cost(source_rows[:, 6:], target_rows[:, 6:])

    def compute_extra_losses(
        self, reference: Detections, candidate: Detections, reference_rows: np.ndarray, candidate_rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the losses in points that the extra values cause, for each pair of matched rows of one image."""
        return {}
