"""onnxruntime on a GPU, with its input and outputs bound to device memory.

onnxruntime captures the CUDA graph itself. In some releases, a capture from outside would record the host callbacks
that free its staging buffers, and each replay would free them again.

onnxruntime stores a captured graph for the calling thread only, so every run is on one worker thread. That also lets
the caller prepare the next batch during a run that synchronizes, as one with NonMaxSuppression does.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from repvit_deploy.backends.base import OnnxModel
from repvit_deploy.backends.cuda.driver import DeviceBuffer
from repvit_deploy.backends.cuda.runner import CudaRunner, IOBinding, Launch, Result
from repvit_deploy.backends.cuda.worker_thread import WorkerThread
from repvit_deploy.backends.onnxruntime import cuda_provider
from repvit_deploy.backends.onnxruntime.cuda_provider import CUDA_PROVIDER
from repvit_deploy.backends.onnxruntime.runner import create_session_options
from repvit_deploy.backends.runner import InputWriter, OutputCollector
from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.errors import UserError

# These read tensor values on the host, to determine a shape or the control flow.
_DATA_DEPENDENT_OPERATORS = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique"}
_NO_GRAPH_ID = -1


class OrtCudaRunner(CudaRunner):
    runtime = "onnxruntime"

    def __init__(self, model: OnnxModel, use_cuda_graph: bool = True) -> None:
        is_data_dependent = _has_data_dependent_operators(model)
        super().__init__(use_cuda_graph and not is_data_dependent)
        cuda_provider.load_cuda_libraries()
        self._model = model
        self._graph_count = 0
        self._ort_binding: Any = None
        self.session: Any = None
        if self.is_graph_enabled:
            with suppress(Exception):  # onnxruntime rejects graph capture if it assigns a compute node to the CPU
                self.session = self._create_session()
        if self.session is None:
            self.disable_cuda_graph()
        self._has_variable_outputs = is_data_dependent and not _has_fixed_output_shapes(self.session)
        self._worker = WorkerThread()

    def start_task(self, task: Callable[[], Result]) -> Callable[[], Result]:
        return self._worker.submit_task(task).result

    def release_runtime(self) -> None:
        self._worker.stop_thread()
        self._ort_binding = None
        self.session = None

    def submit_batch(self, shape: tuple[int, ...], dtype: np.dtype, write_input: InputWriter) -> OutputCollector:
        if not self._has_variable_outputs:
            return super().submit_batch(shape, dtype, write_input)
        images = np.empty(shape, dtype)
        write_input(images)
        with self._lock:
            self.prepare_thread()
            return self.start_task(partial(self._run_from_host, images))

    def bind_buffers(self, images: np.ndarray, input_buffer: DeviceBuffer) -> IOBinding:
        ort_binding = self._ort_binding = self.session.io_binding()
        input_name = self.session.get_inputs()[0].name
        ort_binding.bind_input(input_name, "cuda", 0, input_buffer.dtype, input_buffer.shape, input_buffer.address)
        run_options = _create_run_options(_NO_GRAPH_ID)
        if self._has_variable_outputs:
            return IOBinding(input_buffer, [], partial(_run_with_new_outputs, self.session, ort_binding, run_options))
        output_buffers = [DeviceBuffer(values.shape, values.dtype) for values in self._run_from_host(images)]
        for output, buffer in zip(self.session.get_outputs(), output_buffers, strict=True):
            ort_binding.bind_output(output.name, "cuda", 0, buffer.dtype, buffer.shape, buffer.address)
        return IOBinding(
            input_buffer, output_buffers, partial(self.session.run_with_iobinding, ort_binding, run_options)
        )

    def capture_graph(self, binding: IOBinding) -> Launch:
        """The first run with a new graph ID captures, and later runs replay. A graph is valid for one binding."""
        self._graph_count += 1
        replay = partial(self.session.run_with_iobinding, self._ort_binding, _create_run_options(self._graph_count))
        replay()
        return replay

    def disable_cuda_graph(self) -> None:
        super().disable_cuda_graph()
        self._ort_binding = None
        self.session = None  # free its GPU memory before creating the next session
        self.session = self._create_session()

    def _create_session(self) -> Any:
        provider_options = {
            "device_id": "0",
            "user_compute_stream": str(int(self.stream)),
            "use_tf32": "0",
            "enable_cuda_graph": "1" if self.is_graph_enabled else "0",
        }
        # With its fallback enabled, onnxruntime prints a failure and continues on the CPU.
        session = onnxruntime.InferenceSession(
            self._model, create_session_options(), [(CUDA_PROVIDER, provider_options)], enable_fallback=False
        )
        session.disable_fallback()
        if CUDA_PROVIDER not in session.get_providers():
            raise UserError(
                "CUDA was asked for, but onnxruntime could not start its CUDA provider. See: repvit-deploy doctor"
            )
        return session

    def _run_from_host(self, images: np.ndarray) -> Outputs:
        run_options = _create_run_options(_NO_GRAPH_ID, synchronize=True)
        return self.session.run(None, {self.session.get_inputs()[0].name: images}, run_options)


def _has_data_dependent_operators(model: OnnxModel) -> bool:
    if isinstance(model, bytes):
        proto = onnx.load_model_from_string(model)
    else:
        proto = onnx.load_model(model, format="protobuf", load_external_data=False)
    bodies = [proto.graph.node, *(function.node for function in proto.functions)]
    return any(node.op_type in _DATA_DEPENDENT_OPERATORS for nodes in bodies for node in nodes)


def _has_fixed_output_shapes(session: Any) -> bool:
    """Return True if the input's shape determines the declared shape of every output, as in a file with --nms."""
    input_axis_names = {size for size in session.get_inputs()[0].shape if isinstance(size, str)}
    return all(
        output.shape and all(isinstance(size, int) or size in input_axis_names for size in output.shape)
        for output in session.get_outputs()
    )


def _create_run_options(graph_id: int, synchronize: bool = False) -> Any:
    """Without `synchronize`, a run only enqueues its kernels, so that events time it as they time an engine."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    options.add_run_config_entry("disable_synchronize_execution_providers", "0" if synchronize else "1")
    return options


def _run_with_new_outputs(session: Any, ort_binding: Any, run_options: Any) -> None:
    """Let onnxruntime allocate the outputs, whose shapes can change between runs."""
    for output in session.get_outputs():
        ort_binding.bind_output(output.name, "cuda", 0)
    session.run_with_iobinding(ort_binding, run_options)
