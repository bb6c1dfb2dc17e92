"""The detection tasks, by the name that `ModelSpec.task` stores."""

from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.tasks.detect import DetectTask
from repvit_deploy.tasks.obb import ObbTask
from repvit_deploy.tasks.pose import PoseTask
from repvit_deploy.tasks.segment import SegmentTask

_DETECTION_TASK_CLASSES: dict[str, type[DetectTask]] = {
    "detect": DetectTask,
    "segment": SegmentTask,
    "pose": PoseTask,
    "obb": ObbTask,
}


def create_detection_task(spec: ModelSpec) -> DetectTask:
    """Create the task of a detector. For any other model, use `create_decoder(spec).task`."""
    if spec.task not in _DETECTION_TASK_CLASSES:
        raise ValueError(f"spec.task is '{spec.task}', expected one of {', '.join(_DETECTION_TASK_CLASSES)}.")
    return _DETECTION_TASK_CLASSES[spec.task](spec)
