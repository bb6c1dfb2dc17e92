"""onnxruntime on the CPU."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from repvit_deploy.backends.base import OnnxModel
from repvit_deploy.backends.runner import PROFILED_CALL_COUNT, NodeTime, Runner
from repvit_deploy.core.arrays import Outputs

_KERNEL_EVENT_SUFFIX = "_kernel_time"
_FATAL_SEVERITY = 4


def create_session_options(thread_count: int = 0, profile_directory: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = _FATAL_SEVERITY  # errors are also raised as exceptions
    # Idle workers would otherwise spin on the cores where the next benchmark case is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_directory:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_directory / "profile")
    return options


class OrtRunner(Runner):
    runtime = "onnxruntime"

    def __init__(
        self, model: OnnxModel, thread_count: int = 0, profile_directory: Path | None = None, options: Any = None
    ) -> None:
        """`options`, if provided, replaces the session options for `thread_count` and `profile_directory`."""
        options = options or create_session_options(thread_count, profile_directory)
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self.input_name = self.session.get_inputs()[0].name
        self._constant_inputs: Mapping[str, np.ndarray] = {}

    def __call__(self, images: np.ndarray) -> Outputs:
        return self.session.run(None, {self.input_name: images, **self._constant_inputs})

    def set_constant_inputs(self, image_input_name: str, constant_inputs: Mapping[str, np.ndarray]) -> None:
        self.input_name = image_input_name
        self._constant_inputs = constant_inputs

    def profile_nodes(self, images: np.ndarray) -> list[NodeTime]:
        for _ in range(PROFILED_CALL_COUNT):
            self(images)
        events = json.loads(Path(self.session.end_profiling()).read_bytes(), strict=False)
        return [
            (event["name"].removesuffix(_KERNEL_EVENT_SUFFIX), event["args"]["op_name"], event["dur"] / 1000)
            for event in events
            if event["name"].endswith(_KERNEL_EVENT_SUFFIX)
        ]
