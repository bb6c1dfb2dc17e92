"""Fakes of nvidia-smi, the CUDA driver, onnxruntime's CUDA provider and TensorRT, which compute on the CPU.

They exercise this package's control flow. They are no evidence that CUDA or TensorRT works.
"""

import ctypes
import enum
import itertools
import os
import sys
import threading
import time
from collections import defaultdict, deque
from contextlib import nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch
from cuda.bindings import driver as real_driver

from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.onnxruntime import cuda_provider, cuda_runner
from repvit_deploy.backends.onnxruntime.runner import OrtRunner
from repvit_deploy.backends.registry import get_backend
from repvit_deploy.backends.tensorrt import library
from repvit_deploy.evaluation.latency import worker
from repvit_deploy.frontend.runners import cuda_status
from repvit_deploy.frontend.runners.cuda import TorchCudaRunner
from repvit_deploy.workflows import bench, gate

FAKE_GPU_NAME = "Fake RTX"
_HARDWARE_CACHES = (
    cuda_status.find_torch_cuda_problem,
    driver.find_gpu_problem,
    driver._get_device,
    driver._get_context,
    cuda_provider.load_cuda_libraries,
    library._load_library,
)


def clear_hardware_caches():
    for cached_function in _HARDWARE_CACHES:
        cached_function.cache_clear()


def install_fake_nvidia_smi(monkeypatch, directory, name=FAKE_GPU_NAME, driver_version="580.65", capability="8.6"):
    """Put an nvidia-smi that lists one GPU on PATH, and return its path."""
    return install_fake_gpu_list(monkeypatch, directory, [(name, capability, "GPU-0a")], driver_version)


def install_fake_gpu_list(monkeypatch, directory, gpus, driver_version="580.65"):
    """Put an nvidia-smi on PATH that lists `gpus`, each a name, a compute capability and a UUID."""
    names, capabilities, uuids = zip(*gpus, strict=True)
    responses = {"*compute_cap*": capabilities, "*uuid*": uuids, "*": [f"{name}, {driver_version}" for name in names]}
    cases = [f"{pattern}) echo '{os.linesep.join(lines)}';;" for pattern, lines in responses.items()]
    script = Path(directory, "bin", "nvidia-smi")
    script.parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\ncase "$1" in {" ".join(cases)} esac')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return script


def install_in_process_worker(monkeypatch):
    """Run the timing worker in this process, because a subprocess would not have the fakes."""
    for workflow in (bench, gate):
        monkeypatch.setattr(workflow, "run_in_subprocess", worker.execute_request)
    monkeypatch.setattr(gate, "_SECONDS_PER_PROCESS", 0)


def install_fake_cuda_driver(monkeypatch):
    fake_driver = FakeCudaDriver()
    monkeypatch.setattr(driver, "import_driver", lambda: fake_driver)
    return fake_driver


def install_fake_cuda(monkeypatch):
    """Fake the CUDA driver, torch's CUDA streams and onnxruntime's CUDA provider. Return the fake onnxruntime."""
    install_fake_cuda_driver(monkeypatch)
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "Event", _FakeEvent)
    monkeypatch.setattr(cuda_status, "DEVICE", "cpu")
    monkeypatch.setattr(TorchCudaRunner, "_capture_graph", lambda _, launch: launch)
    fake_onnxruntime = FakeGpuOnnxruntime()
    monkeypatch.setattr(cuda_provider, "onnxruntime", fake_onnxruntime)
    monkeypatch.setattr(cuda_runner, "onnxruntime", fake_onnxruntime)
    install_in_process_worker(monkeypatch)
    return fake_onnxruntime


def _view_memory(address, shape, dtype):
    memory = (ctypes.c_byte * (int(np.prod(shape)) * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(shape)


class _FakeEvent:
    def __init__(self, enable_timing=True):
        self.timestamp = None
        self.marker = None  # the stream and the operation of the last cuEventRecord

    def record(self):
        self.timestamp = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1000 * (end.timestamp - self.timestamp)


class _DriverError(Exception):
    """Its argument is the status code that the fake driver returns."""


class FakeCudaDriver:
    """Replaces cuda.bindings.driver. Device memory is host memory, and a graph is a list of recorded operations.

    An operation runs as late as CUDA allows: when something waits for it. A missing wait thus gives a wrong result.
    """

    CUdevice_attribute = SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=8, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=6
    )
    CUstreamCaptureMode = real_driver.CUstreamCaptureMode

    def __init__(self):
        self.allocations = {}
        self.streams = set()
        self._freed_allocations = []  # retained, because pending operations can refer to them
        self._stream_handles = itertools.count(1)
        self._pending_operations = defaultdict(deque)  # by stream
        self._lock = threading.RLock()
        self._thread_state = threading.local()
        self.captured_operations = None  # a list while a capture is in progress
        self.is_capture_invalidated = False

    def __getattr__(self, name):
        """Check each call against the real bindings' parameter count, and return a status first, as they do."""
        signature = getattr(real_driver, name).__doc__.splitlines()[0]
        parameters = [parameter for parameter in signature.partition("(")[2].rstrip(")").split(",") if parameter]
        implementation = getattr(type(self), f"_{name}", lambda *_: 0)

        def call_function(*arguments):
            assert len(arguments) == len(parameters), name
            if not name.startswith(("cuInit", "cuDevice", "cuCtx")) and not self._get_context_stack():
                return real_driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
            try:
                return real_driver.CUresult.CUDA_SUCCESS, implementation(self, *arguments)
            except _DriverError as error:
                return error.args[0], None

        return call_function

    def enqueue_operation(self, operation, stream):
        """Record `operation` during a capture, and otherwise add it to `stream`."""
        with self._lock:
            if self.captured_operations is None:
                self._pending_operations[stream].append(operation)
            else:
                self.captured_operations.append(operation)

    def _run_operations(self, stream, last_operation=None):
        """Run the pending operations of `stream` up to `last_operation`, or by default all."""
        with self._lock:
            operations = self._pending_operations[stream]
            while operations and (last_operation is None or last_operation in operations):
                operations.popleft()()

    def _get_context_stack(self):
        return vars(self._thread_state).setdefault("contexts", [])

    def _cuCtxSetCurrent(self, context):
        self._get_context_stack()[-1:] = [context]

    def _cuCtxPushCurrent(self, context):
        self._get_context_stack().append(context)

    def _cuCtxPopCurrent(self):
        return self._get_context_stack().pop()

    def _cuStreamCreate(self, flags):
        stream = next(self._stream_handles)
        self.streams.add(stream)
        return stream

    def _cuStreamDestroy(self, stream):
        self.streams.remove(stream)

    def _cuDeviceGetName(self, length, device):
        return FAKE_GPU_NAME.encode().ljust(length, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        return attribute

    def _cuMemGetInfo(self):
        return [0, 0]

    def _cuMemAlloc(self, byte_count):
        allocation = ctypes.create_string_buffer(byte_count)
        self.allocations[ctypes.addressof(allocation)] = allocation
        return ctypes.addressof(allocation)

    def _cuMemFree(self, address):
        self._freed_allocations.append(self.allocations.pop(address))

    _cuMemAllocHost = _cuMemAlloc
    _cuMemFreeHost = _cuMemFree

    def _cuMemcpyDtoDAsync(self, destination, source, byte_count, stream):
        self.enqueue_operation(partial(ctypes.memmove, destination, source, byte_count), stream)

    _cuMemcpyHtoDAsync = _cuMemcpyDtoHAsync = _cuMemcpyDtoDAsync

    def _cuMemsetD8Async(self, destination, byte, byte_count, stream):
        self.enqueue_operation(partial(ctypes.memset, destination, byte, byte_count), stream)

    def _cuEventCreate(self, flags):
        return _FakeEvent()

    def _cuEventRecord(self, event, stream):
        event.marker = stream, partial(event.record)
        self.enqueue_operation(event.marker[1], stream)

    def _cuEventSynchronize(self, event):
        if event.marker:
            self._run_operations(*event.marker)

    def _cuStreamWaitEvent(self, stream, event, flags):
        self.enqueue_operation(partial(self._run_operations, *event.marker), stream)

    def _cuEventElapsedTime(self, start, end):
        return start.elapsed_time(end)

    def _cuStreamSynchronize(self, stream):
        if self.captured_operations is not None:
            self.is_capture_invalidated = True
            raise _DriverError(real_driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        self._run_operations(stream)

    def _cuStreamIsCapturing(self, stream):
        return int(self.captured_operations is not None)

    def _cuStreamBeginCapture(self, stream, mode):
        self.captured_operations = []
        self.is_capture_invalidated = False

    def _cuStreamEndCapture(self, stream):
        graph = self.captured_operations
        self.captured_operations = None
        if graph is None:
            raise _DriverError(real_driver.CUresult.CUDA_ERROR_ILLEGAL_STATE)
        if self.is_capture_invalidated:
            raise _DriverError(real_driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        return graph

    def _cuGraphInstantiate(self, graph, flags):
        return graph

    def _cuGraphLaunch(self, graph, stream):
        for operation in graph:
            self.enqueue_operation(operation, stream)


class FakeGpuOnnxruntime:
    """Replaces the GPU build of onnxruntime. `graph_fault` is None, "cpu nodes", "capture error" or "stale replay"."""

    RunOptions = onnxruntime.RunOptions

    def __init__(self):
        self.cuda_version = "13.0"
        self.graph_fault = None
        self.missing_libraries = []
        self.preload_count = 0

    def get_available_providers(self):
        return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def preload_dlls(self):
        self.preload_count += 1
        for name in self.missing_libraries:
            print(f"Failed to load {name}: {name}: cannot open shared object file")

    def InferenceSession(self, model, session_options, providers, enable_fallback):
        assert self.preload_count > 0
        ((_, provider_options),) = providers
        if provider_options["enable_cuda_graph"] == "1" and self.graph_fault == "cpu nodes":
            raise RuntimeError("This session cannot use the graph capture feature")
        return _FakeCudaSession(model, provider_options, self.graph_fault)


class _FakeIOBinding:
    def __init__(self):
        self.input = None
        self.outputs = {}

    def bind_input(self, name, device_type, device_id, dtype, shape, address):
        self.input = _view_memory(address, shape, dtype)

    def bind_output(self, name, device_type, device_id, dtype=None, shape=None, address=None):
        self.outputs[name] = _view_memory(address, shape, dtype) if address else None


class _FakeCudaSession:
    """A graph ID replays the binding that it first ran with, as in onnxruntime."""

    io_binding = _FakeIOBinding

    def __init__(self, model, provider_options, graph_fault):
        self.cpu_runner = OrtRunner(model)
        self.get_inputs = self.cpu_runner.session.get_inputs
        self.get_outputs = self.cpu_runner.session.get_outputs
        self.provider_options = provider_options
        self.graph_fault = graph_fault
        self.graphs = {}
        self.replay_count = 0
        self.synchronization_count = 0
        self.thread_ids = set()  # of the callers of `run_with_iobinding`

    def disable_fallback(self):
        pass

    def get_providers(self):
        return ["CUDAExecutionProvider"]

    def run(self, output_names, inputs, run_options):
        assert run_options.get_run_config_entry("gpu_graph_id") == "-1"
        return self.cpu_runner(*inputs.values())

    def run_with_iobinding(self, binding, run_options):
        if run_options.get_run_config_entry("disable_synchronize_execution_providers") != "1":
            self.synchronization_count += 1
        self.thread_ids.add(threading.get_ident())
        graph_id = run_options.get_run_config_entry("gpu_graph_id")
        images = binding.input
        if self.provider_options["enable_cuda_graph"] == "1" and graph_id != "-1":
            if self.graph_fault == "capture error":
                driver.call_driver("cuStreamBeginCapture", 0, 0)
                raise RuntimeError("operation not permitted when stream is capturing")
            binding, captured_images = self.graphs.setdefault(graph_id, (binding, images.copy()))
            images = captured_images if self.graph_fault == "stale replay" else binding.input
            self.replay_count += 1
        stream = int(self.provider_options["user_compute_stream"])
        driver.import_driver().enqueue_operation(partial(self._run_inference, images, binding), stream)

    def _run_inference(self, images, binding):
        for buffer, output in zip(binding.outputs.values(), self.cpu_runner(images), strict=True):
            if buffer is not None:
                buffer[...] = output


class FakeTensorRt:
    """Replaces the tensorrt module. An engine is its ONNX model, whose outputs pass through `corrupt_outputs`."""

    __version__ = "10.99"
    __spec__ = ModuleSpec("tensorrt", None)  # importing torch._dynamo calls find_spec on it
    IProgressMonitor = IProfiler = object
    NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
    BuilderFlag = SimpleNamespace(TF32="tf32")
    TensorIOMode = SimpleNamespace(INPUT="input")

    class ILogger:
        Severity = enum.IntEnum("Severity", ["ERROR", "WARNING"])

    def __init__(self):
        self.corrupt_outputs = lambda engine, outputs: outputs
        self.built_engines = []
        self.plugins_loaded = False
        self.synchronizes_stream = False  # as an engine with a loop or a data-dependent shape does

    def install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "tensorrt", self)
        monkeypatch.setattr(library, "list_installed_libraries", lambda: ["tensorrt"])
        return self

    def init_libnvinfer_plugins(self, logger, namespace):
        self.plugins_loaded = True

    def nptype(self, dtype):
        return dtype

    def OnnxParser(self, network, logger):
        def parse_model(content):
            image = OrtRunner(content).session.get_inputs()[0]
            network.content = content
            network.get_input = lambda _: SimpleNamespace(name=image.name, shape=_get_declared_shape(image))
            return True

        return SimpleNamespace(parse=parse_model)

    def Builder(self, logger):
        def build_network(network, config):
            self.built_engines.append(network.content)
            return network.content

        config = SimpleNamespace(
            clear_flag=lambda _: None,
            add_optimization_profile=lambda _: None,
            create_timing_cache=lambda saved: SimpleNamespace(saved=saved, serialize=lambda: saved + b"timed"),
            set_timing_cache=lambda cache, _: not cache.saved.startswith(b"another device"),
        )
        return SimpleNamespace(
            create_network=lambda _: SimpleNamespace(),
            create_builder_config=lambda: config,
            create_optimization_profile=lambda: SimpleNamespace(set_shape=lambda *_: None),
            build_serialized_network=build_network,
        )

    def Runtime(self, logger):
        return SimpleNamespace(deserialize_cuda_engine=lambda content: _FakeEngine(self, content))


def _get_declared_shape(tensor):
    return [size if isinstance(size, int) else -1 for size in tensor.shape]


class _FakeEngine:
    """An engine that is also its own execution context."""

    def __init__(self, module, content):
        self.module = module
        self.content = content
        self.cpu_runner = get_backend("trt").create_runner(content)
        session = self.cpu_runner.session
        self.tensors = {tensor.name: tensor for tensor in (*session.get_inputs(), *session.get_outputs())}
        self.num_io_tensors = len(self.tensors)
        self.buffers = {}
        self.shapes = {}

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return "input" if name == self.cpu_runner.input_name else "output"

    def get_tensor_dtype(self, name):
        return np.dtype(np.uint8 if "uint8" in self.tensors[name].type else np.float32)

    def get_tensor_shape(self, name):
        return self.shapes.get(name) or _get_declared_shape(self.tensors[name])

    def set_input_shape(self, name, shape):
        outputs = self.cpu_runner(np.zeros(shape, self.get_tensor_dtype(name)))
        self.shapes = dict(zip(self.tensors, [shape, *(output.shape for output in outputs)], strict=True))
        return True

    def set_tensor_address(self, name, address):
        self.buffers[name] = _view_memory(address, self.shapes[name], self.get_tensor_dtype(name))

    def execute_async_v3(self, stream):
        fake_driver = driver.import_driver()
        if self.module.synchronizes_stream and int(fake_driver.cuStreamSynchronize(stream)[0]):
            return False
        fake_driver.enqueue_operation(self._run_inference, stream)
        return True

    def _run_inference(self):
        images, *output_buffers = (self.buffers[name] for name in self.tensors)
        outputs = self.module.corrupt_outputs(self.content, self.cpu_runner(images))
        for buffer, output in zip(output_buffers, outputs, strict=True):
            buffer[...] = output
