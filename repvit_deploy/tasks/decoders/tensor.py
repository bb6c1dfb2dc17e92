"""Any number of tensors of unknown meaning."""

from collections.abc import Sequence

import numpy as np

from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.spec import Letterbox
from repvit_deploy.data.frames import Frame
from repvit_deploy.data.images import PreprocessedImage
from repvit_deploy.tasks.base import Task
from repvit_deploy.tasks.decoders.base import OutputDecoder
from repvit_deploy.tasks.generic import TensorTask
from repvit_deploy.tasks.prediction import Prediction
from repvit_deploy.tasks.tensors import subsample_tensor

_MAX_EVALUATED_VALUES = 2**16  # of each output, for each image


class TensorDecoder(OutputDecoder):
    name = "plain"

    def create_task(self) -> TensorTask:
        return TensorTask(self.spec)

    def decode_prediction(
        self, frame: Frame, letterbox: Letterbox, outputs: Outputs, class_ids: Sequence[int] | None = None
    ) -> Prediction:
        return Prediction(frame, self.spec.class_names, outputs=copy_named_outputs(self.task, outputs))

    def decode_for_evaluation(self, image: PreprocessedImage, outputs: Outputs) -> list[np.ndarray]:
        return [subsample_tensor(output, _MAX_EVALUATED_VALUES) for output in outputs]


def copy_named_outputs(task: Task, outputs: Outputs) -> dict[str, np.ndarray]:
    return {task.get_output_name(index): np.array(output) for index, output in enumerate(outputs)}
