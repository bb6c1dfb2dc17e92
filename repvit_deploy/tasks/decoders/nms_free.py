"""Ultralytics' NMS-free head: end-to-end rows, with the dense input of its top-k as an auxiliary output."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.decoders.base import OutputSample
from repvit_deploy.tasks.decoders.end_to_end import EndToEndDecoder
from repvit_deploy.tasks.decoders.rows import RowDecoder, compute_row_errors, has_top_k_rows, match_anchors


class NmsFreeDecoder(RowDecoder):
    name = "nms-free"
    match_order = 1
    auxiliary_output_count = 1
    has_top_k = True
    has_pre_top_k_output = True
    is_prunable = True

    @classmethod
    def match_outputs(cls, spec: ModelSpec, sample: OutputSample) -> ModelSpec | None:
        """Match only a model that was loaded with this head, since the loader adds the auxiliary output."""
        if spec.head != cls.name or len(sample.outputs) < 2 or not has_top_k_rows(spec, sample):
            return None
        return spec if sample.outputs[-1].shape[1] == 4 + spec.class_count + sample.extra_count else None

    def get_exported_spec(self) -> ModelSpec:
        return replace(self.spec, head=EndToEndDecoder.name)

    def compute_part_errors(self, expected: Outputs, actual: Outputs) -> dict[str, float]:
        errors: dict[str, float] = {}
        if len(actual) == len(expected):
            errors |= self.compute_dense_errors(expected[-1], actual[-1])
        errors |= self.compute_secondary_errors(expected, actual)
        return errors | self._compute_top_k_errors(expected[0], expected[-1], actual[0])

    def _compute_top_k_errors(self, expected: np.ndarray, dense: np.ndarray, actual: np.ndarray) -> dict[str, float]:
        """Match the rows of `actual` as a set against `dense`, since a top-k can order rows and break ties differently.

        Each row must be a distinct prediction in `dense`, and together the rows must have the k best scores.
        """
        if not self.has_valid_rows(actual):
            return {"detections": math.inf}
        box_scale, score_scale = self.compute_dense_scales(dense)
        matched_rows = [
            match_anchors(rows, partial(self._get_class_rows, image_dense), box_scale, score_scale)[1]
            for rows, image_dense in zip(actual, dense, strict=True)
        ]
        errors = compute_row_errors(np.stack(matched_rows), actual, box_scale, score_scale)
        ranking_error = np.abs(np.sort(expected[..., 4]) - np.sort(actual[..., 4])).max() / score_scale
        return errors | {"detected scores": max(errors["detected scores"], float(ranking_error))}

    def _get_class_rows(self, dense: np.ndarray, class_id: int) -> np.ndarray:
        """Return the row of every anchor for `class_id`. The boxes in `dense` already have the format of rows."""
        values = np.concatenate([dense[:4], dense[[4 + class_id]], dense[4 + self.spec.class_count :]])
        return np.insert(values, 5, class_id, axis=0).T
