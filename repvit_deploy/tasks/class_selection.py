"""Locate the class scores in each output layout, and restrict outputs to some of the classes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.classify import has_probabilities
from repvit_deploy.tasks.decoders.classifier import ClassifierDecoder
from repvit_deploy.tasks.decoders.nms_free import NmsFreeDecoder
from repvit_deploy.tasks.decoders.objectness import ObjectnessDecoder
from repvit_deploy.tasks.decoders.queries import QueryDecoder
from repvit_deploy.tasks.decoders.raw import RawDecoder

_ROW_CLASS_COLUMN = 5


class ScoreLayout(NamedTuple):
    """The class scores are consecutive columns along `axis`, from `start`."""

    axis: int
    start: int

    def list_retained_columns(self, column_count: int, class_count: int, class_ids: Sequence[int]) -> list[int]:
        """Return the columns that precede the scores, the scores of `class_ids`, and the columns that follow."""
        score_columns = [self.start + class_id for class_id in class_ids]
        return [*range(self.start), *score_columns, *range(self.start + class_count, column_count)]


_SCORE_LAYOUTS = {
    RawDecoder.name: ScoreLayout(1, 4),
    NmsFreeDecoder.name: ScoreLayout(1, 4),  # of the input of its top-k
    ObjectnessDecoder.name: ScoreLayout(2, 5),
    QueryDecoder.name: ScoreLayout(2, 4),
    ClassifierDecoder.name: ScoreLayout(1, 0),
}


def find_score_layout(spec: ModelSpec) -> ScoreLayout | None:
    """Return None if the outputs of `spec` have no score for each class."""
    return _SCORE_LAYOUTS.get(spec.head)


def select_output_classes(output: np.ndarray, spec: ModelSpec, class_ids: Sequence[int]) -> np.ndarray:
    """Return the first output of a batch, from an exported file of `spec`, with only `class_ids`, renumbered from 0."""
    layout = find_score_layout(spec)
    if layout is None:
        return _select_detection_rows(output, class_ids)
    columns = layout.list_retained_columns(output.shape[layout.axis], spec.class_count, class_ids)
    selected_output = output.take(columns, layout.axis)
    if not spec.is_detector and has_probabilities(output):
        return selected_output / selected_output.sum(axis=1, keepdims=True).clip(min=np.finfo(output.dtype).tiny)
    return selected_output


def _select_detection_rows(rows: np.ndarray, class_ids: Sequence[int]) -> np.ndarray:
    """Renumber the classes of `rows`, and replace each row of another class with zeros, as NMS pads its output."""
    is_class = rows[..., _ROW_CLASS_COLUMN, None] == np.asarray(class_ids)
    selected_rows = np.where(is_class.any(axis=-1, keepdims=True), rows, 0)
    selected_rows[..., _ROW_CLASS_COLUMN] = is_class.argmax(axis=-1)
    return selected_rows
