"""A TensorRT engine on the GPU."""

from typing import Any

import numpy as np

from repvit_deploy.backends.cuda.driver import DeviceBuffer
from repvit_deploy.backends.cuda.runner import CudaRunner, IOBinding
from repvit_deploy.backends.runner import PROFILED_CALL_COUNT, NodeTime
from repvit_deploy.backends.tensorrt.engine_file import strip_header
from repvit_deploy.backends.tensorrt.library import TensorRtLibrary
from repvit_deploy.core.errors import UserError


class TensorRtRunner(CudaRunner):
    def __init__(self, library: TensorRtLibrary, content: bytes, use_cuda_graph: bool = True) -> None:
        super().__init__(use_cuda_graph)
        if problem := library.runtime_problem:
            raise UserError(f"The engine cannot be run, because {problem}")
        self.library = library
        self.runtime = library.name
        self._trt_runtime = library.module.Runtime(library.logger)  # it must outlive the engine
        self._runtime_config: Any = None
        self.engine = self._trt_runtime.deserialize_cuda_engine(strip_header(content))
        self.context: Any = None if self.engine is None else self._create_context()
        if self.context is None:
            raise UserError(
                f"{library.name} {library.version} cannot load the engine ({library.pop_first_error()}). "
                "Build it on this machine."
            )
        tensor_names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        input_mode = library.module.TensorIOMode.INPUT
        input_names = [name for name in tensor_names if self.engine.get_tensor_mode(name) == input_mode]
        if len(input_names) != 1:
            raise UserError(f"The engine has {len(input_names)} inputs; only engines with one can be run.")
        self.input_name: str = input_names[0]
        self.output_names = [name for name in tensor_names if name != self.input_name]

    @property
    def declared_shape(self) -> tuple[int, ...]:
        """The input shape, with -1 on each dynamic axis."""
        return tuple(self.engine.get_tensor_shape(self.input_name))

    @property
    def optimal_shape(self) -> tuple[int, ...]:
        if -1 not in self.declared_shape:
            return self.declared_shape
        return tuple(self.engine.get_tensor_profile_shape(self.input_name, 0)[1])

    def get_dtype(self, tensor_name: str) -> np.dtype:
        return np.dtype(self.library.module.nptype(self.engine.get_tensor_dtype(tensor_name)))

    def bind_buffers(self, images: np.ndarray, input_buffer: DeviceBuffer) -> IOBinding:
        if not self.context.set_input_shape(self.input_name, input_buffer.shape):
            raise UserError(f"The engine was not built for an input of {list(input_buffer.shape)}.")
        self.context.set_tensor_address(self.input_name, input_buffer.address)
        output_buffers = []
        for name in self.output_names:
            shape = tuple(self.context.get_tensor_shape(name))
            if min(shape, default=0) < 0:
                raise UserError(f"The engine's output {name} has a data-dependent shape, which is not supported.")
            buffer = DeviceBuffer(shape, self.get_dtype(name))
            self.context.set_tensor_address(name, buffer.address)
            output_buffers.append(buffer)
        return IOBinding(input_buffer, output_buffers, self._enqueue_inference)

    def is_capturable(self) -> bool:
        if not hasattr(self.context, "is_stream_capturable"):  # only TensorRT-RTX has this query
            return True
        return self.context.is_stream_capturable(int(self.stream))

    def disable_cuda_graph(self) -> None:
        super().disable_cuda_graph()
        self.library.errors.clear()  # the capture's errors must not be reported as the cause of a later failure

    def release_runtime(self) -> None:
        self.context = None  # each object must be destroyed before the one that created it
        self._runtime_config = None
        self.engine = None

    def profile_nodes(self, images: np.ndarray) -> list[NodeTime]:
        node_times: list[NodeTime] = []

        class Profiler(self.library.module.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                node_times.append((layer_name, "TensorRT layer", ms))

        self._profiler = Profiler()  # the context does not keep it alive
        self.context.profiler = self._profiler
        for _ in range(PROFILED_CALL_COUNT):
            self(images)
        return node_times

    def _create_context(self) -> Any:
        if not self.library.is_rtx:
            return self.engine.create_execution_context()
        # By default the kernels for a new shape are compiled in the background, after a CUDA graph has been captured.
        self._runtime_config = self.engine.create_runtime_config()
        strategy = self.library.module.DynamicShapesKernelSpecializationStrategy.EAGER
        self._runtime_config.dynamic_shapes_kernel_specialization_strategy = strategy
        return self.engine.create_execution_context(self._runtime_config)

    def _enqueue_inference(self) -> None:
        if not self.context.execute_async_v3(int(self.stream)):
            raise UserError(f"The engine failed to run: {self.library.pop_first_error()}")
