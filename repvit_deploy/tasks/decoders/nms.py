"""The output of `--nms`: the rows that NMS retained, by descending score, padded with rows of zeros."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.decoders.raw import RawDecoder
from repvit_deploy.tasks.decoders.rows import RowDecoder, compute_row_errors, match_anchors
from repvit_deploy.tasks.nms import apply_greedy_nms, compute_rotated_overlaps, rank_confident_anchors
from repvit_deploy.tasks.nms_verification import NmsVerifier

_SCORE_MARGIN = 0.1  # rounding does not move a score this far across the threshold
# Matching costs of an anchor that the numpy NMS omits: one only breaks exact ties, and one exceeds any rounding error.
_OMITTED_ANCHOR_PENALTIES = (1e-9, 0.1)


class NmsDecoder(RowDecoder):
    name = "nms"
    output_meaning = "final detections, best first, and then rows of zeros"
    auxiliary_output_count = 1  # the output of the raw head, in the network's pixels
    has_nms = True

    @property
    def min_conf(self) -> float:
        return self.spec.nms.conf

    @property
    def is_fast_nms(self) -> bool:
        """Whether the graph runs Fast NMS. A rotated file with a round limit is from release 0.2.0, and is greedy."""
        return self.task.has_rotated_boxes and self.spec.nms.rounds is None

    def get_spec_without_nms(self) -> ModelSpec:
        return replace(self.spec, head=RawDecoder.name)

    def apply_postprocessing(self, outputs: Outputs) -> Outputs:
        dense, *other_outputs = outputs
        padded_rows = []
        for image_dense in dense:
            rows = self._map_rows_to_frame(self._gather_best_class_rows(image_dense, self._select_anchors(image_dense)))
            padded_rows.append(np.pad(rows, ((0, self.spec.nms.max_det - len(rows)), (0, 0))))
        return [np.stack(padded_rows), *other_outputs, dense]

    def decode_candidates(self, output: np.ndarray) -> np.ndarray:
        """Remove the padding, except for one row of zeros if there is no detection."""
        count = max(int(np.count_nonzero(output[:, 4])), 1)
        return self.task.convert_to_detections(output[:count].copy())

    def select_detections(self, candidates: np.ndarray) -> np.ndarray:
        return candidates[candidates[:, 4] > 0]

    def get_score_cutoff(self, candidates: np.ndarray) -> float:
        nms = self.spec.nms
        threshold = float(candidates[-1, 4]) if len(candidates) == nms.max_det else nms.conf
        return threshold + _SCORE_MARGIN

    def compute_part_errors(self, expected: Outputs, actual: Outputs) -> dict[str, float]:
        if not self.has_valid_rows(actual[0]):
            return {"detections": math.inf}
        dense = expected[-1]
        box_scale, score_scale = self.compute_dense_scales(dense)
        actual_rows, expected_rows, selection_errors = [], [], []
        for padded_rows, image_dense in zip(actual[0], dense, strict=True):
            count = np.count_nonzero(padded_rows[:, 4])
            if padded_rows[count:].any() or (np.diff(padded_rows[:, 4]) > 0).any():
                return {"order of the detections": math.inf}
            rows = padded_rows[:count]
            matched_rows, selection_error = self._match_rows(rows, image_dense, box_scale, score_scale)
            actual_rows.append(rows)
            expected_rows.append(matched_rows)
            selection_errors.append(selection_error)
        errors = compute_row_errors(
            np.concatenate(expected_rows), np.concatenate(actual_rows), box_scale * self._frame_scale, score_scale
        )
        return errors | {"choice of boxes": max(selection_errors)} | self.compute_secondary_errors(expected, actual)

    @property
    def _frame_scale(self) -> float:
        return max(self.spec.letterbox.scales) if self.spec.letterbox else 1

    def _match_rows(
        self, rows: np.ndarray, dense: np.ndarray, box_scale: float, score_scale: float
    ) -> tuple[np.ndarray, float]:
        """Return the predictions in `dense` that explain `rows` with the smallest error, and their selection error.

        Clipping to the frame can make the rows of several anchors equal, so prefer the anchors that numpy retains.
        """
        verifier = NmsVerifier(self.task, dense, self.is_fast_nms, box_scale, score_scale)
        frame_box_scale = box_scale * self._frame_scale
        get_class_rows = partial(self._get_class_rows, dense)
        is_omitted = np.ones(dense.shape[1], bool)
        is_omitted[self._select_anchors(dense)] = False
        matches = []
        for penalty in _OMITTED_ANCHOR_PENALTIES:
            anchors, matched_rows = match_anchors(
                rows, get_class_rows, frame_box_scale, score_scale, penalty * is_omitted
            )
            selection_error = verifier.compute_selection_error(rows[:, 5].astype(int), anchors)
            row_errors = compute_row_errors(matched_rows, rows, frame_box_scale, score_scale)
            matches.append((max(selection_error, *row_errors.values()), matched_rows, selection_error))
            if not is_omitted[anchors].any():  # a larger penalty gives the same match
                break
        return min(matches, key=lambda match: match[0])[1:]

    def _select_anchors(self, dense: np.ndarray) -> np.ndarray:
        """Return the anchors that NMS retains in the dense output of one image, by descending score."""
        nms = self.spec.nms
        anchors = rank_confident_anchors(dense[4 : 4 + self.spec.class_count], nms.conf)
        detections = self.task.convert_to_detections(self._gather_best_class_rows(dense, anchors))
        if self.task.has_rotated_boxes and not self.is_fast_nms:
            return anchors[apply_greedy_nms(detections, nms, compute_rotated_overlaps)]
        return anchors[self.task.apply_nms(detections)]

    def _gather_best_class_rows(self, dense: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        return self.task.gather_rows(dense, dense[4 : 4 + self.spec.class_count, anchors].argmax(axis=0), anchors)

    def _get_class_rows(self, dense: np.ndarray, class_id: int) -> np.ndarray:
        anchors = np.arange(dense.shape[1])
        return self._map_rows_to_frame(self.task.gather_rows(dense, np.full_like(anchors, class_id), anchors))

    def _map_rows_to_frame(self, rows: np.ndarray) -> np.ndarray:
        if self.spec.letterbox is None:
            return rows
        return self.task.create_row_transform(rows.shape[1], self.spec.letterbox)(rows)
