"""A classifier's head: batch x classes, as logits or as probabilities."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import Letterbox
from repvit_deploy.data.frames import Frame
from repvit_deploy.data.images import PreprocessedImage
from repvit_deploy.tasks.classify import ClassifyTask, compute_probabilities, has_probabilities
from repvit_deploy.tasks.decoders.base import OutputDecoder
from repvit_deploy.tasks.prediction import Prediction


class ClassifierDecoder(OutputDecoder):
    name = "classifier"
    task: ClassifyTask

    def create_task(self) -> ClassifyTask:
        return ClassifyTask(self.spec)

    def decode_prediction(
        self, frame: Frame, letterbox: Letterbox, outputs: Outputs, class_ids: Sequence[int] | None = None
    ) -> Prediction:
        return Prediction(frame, self.spec.class_names, probabilities=compute_probabilities(outputs[0]))

    def decode_for_evaluation(self, image: PreprocessedImage, outputs: Outputs) -> np.ndarray:
        return outputs[0].astype(np.float64)

    def get_part_name(self, output_index: int) -> str:
        return "scores" if output_index == 0 else super().get_part_name(output_index)

    def describe_outputs(self, outputs: Outputs) -> list[dict[str, Any]]:
        scores_description = {
            "meaning": "a score for each class",
            "column_axis": 1,
            "columns": list(self.spec.class_names) or None,
            "scores": "probabilities" if has_probabilities(outputs[0]) else "logits",
        }
        return [scores_description, *super().describe_outputs(outputs[1:])]
