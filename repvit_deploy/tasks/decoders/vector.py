"""One vector for each image, which can be class scores, measurements or an embedding."""

from collections.abc import Sequence
from typing import Any

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import Letterbox
from repvit_deploy.data.frames import Frame
from repvit_deploy.tasks.decoders.classifier import ClassifierDecoder
from repvit_deploy.tasks.decoders.tensor import copy_named_outputs
from repvit_deploy.tasks.generic import VectorTask
from repvit_deploy.tasks.prediction import Prediction


class VectorDecoder(ClassifierDecoder):
    name = "vector"

    def create_task(self) -> VectorTask:
        return VectorTask(self.spec)

    def decode_prediction(
        self, frame: Frame, letterbox: Letterbox, outputs: Outputs, class_ids: Sequence[int] | None = None
    ) -> Prediction:
        """Return the values, and also probabilities in case the values are class scores."""
        prediction = super().decode_prediction(frame, letterbox, outputs)
        prediction.outputs = copy_named_outputs(self.task, outputs)
        return prediction

    def describe_outputs(self, outputs: Outputs) -> list[dict[str, Any]]:
        return [{"meaning": "one vector for each image: class scores, measurements or an embedding"}]
