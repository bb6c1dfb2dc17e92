"""A detector's prediction for one image, in the form that evaluation uses."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from repvit_deploy.core.spec import Box


@dataclass(frozen=True)
class Detections:
    """Each array has rows of x1, y1, x2, y2, score, class and the task's extra values, by descending score."""

    candidates: np.ndarray  # before NMS
    detections: np.ndarray  # the candidates that mAP scores
    score_cutoff: float  # below it, rounding can decide whether a row is a candidate
    # What the application receives at the file's own threshold. An anchor reports only its best class.
    results: np.ndarray = field(default_factory=lambda: np.empty((0, 6)))
    prototypes: np.ndarray | None = None  # of the masks
    prototype_box: Box = (0, 0, 0, 0)  # the region that `prototypes` cover, in the pixels of the rows

    def map_rows(self, convert_rows: Callable[[np.ndarray], np.ndarray]) -> "Detections":
        """Return a copy with `convert_rows` applied to each array of rows."""
        return replace(
            self,
            candidates=convert_rows(self.candidates),
            detections=convert_rows(self.detections),
            results=convert_rows(self.results),
        )


def compute_score_cutoff(candidates: np.ndarray) -> float:
    """Return the score below which rounding can decide whether a row is among the truncated `candidates`."""
    return float(min(2 * candidates[-1, 4], candidates[len(candidates) // 2, 4]))
