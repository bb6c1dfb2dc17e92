"""The engine builder for TensorRT 10, TensorRT 11 and TensorRT-RTX. The ONNX graph's types set the precision."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from platformdirs import user_cache_path

from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.cuda.gpu_info import TURING
from repvit_deploy.backends.onnxruntime.runner import OrtRunner
from repvit_deploy.backends.tensorrt.library import TensorRtLibrary
from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.files import compute_sha256, write_atomically
from repvit_deploy.core.interrupts import defer_interrupts
from repvit_deploy.core.spec import MAX_TOP_K, ProgressCallback
from repvit_deploy.onnx_passes.editor import extract_outputs, parse_model, serialize_model
from repvit_deploy.onnx_passes.queries import get_input, get_name

InputShapes = Sequence[tuple[int, ...]]  # minimum, optimal and maximum


def build_engine(
    library: TensorRtLibrary,
    onnx_content: bytes,
    input_shapes: InputShapes,
    workspace_gib: float | None,
    progress: ProgressCallback,
) -> bytes:
    trt = library.module
    _check_top_k(onnx_content, input_shapes)
    builder = library.create_builder()
    # The flag's bit position differs between versions.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse(onnx_content):
        error = parser.get_error(0)
        location = f" at {error.node_name()} ({error.node_operator()})" if error.node_name() else ""
        raise UserError(f"{library.name} cannot read the model{location}: {library.pop_first_error(error.desc())}")
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # FP32 layers must compute in FP32
    if workspace_gib:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(workspace_gib * 2**30))
    if -1 in tuple(network.get_input(0).shape):
        profile = builder.create_optimization_profile()
        profile.set_shape(network.get_input(0).name, *input_shapes)
        config.add_optimization_profile(profile)
    if library.is_rtx and driver.get_compute_capability() == TURING:  # by default its engines need Ampere or later
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    with _use_timing_cache(library, config), _monitor_build(trt, config, progress):
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise UserError(f"{library.name} could not build the engine: {library.pop_first_error()}")
    return bytes(engine)


def _check_top_k(onnx_content: bytes, input_shapes: InputShapes) -> None:
    """Reject a K above TensorRT's limit or the candidate count. TensorRT detects the latter only at inference time."""
    model = parse_model(onnx_content)
    k_names = list(dict.fromkeys(get_name(get_input(node, 1)) for node in model.graph if node.op_type == "TopK"))
    if not k_names:
        return
    runner = OrtRunner(serialize_model(extract_outputs(model, [*map(get_name, model.graph.outputs), *k_names])))
    dtype = (model.graph.inputs[0].dtype or ir.DataType.FLOAT).numpy()
    for shape in dict.fromkeys(input_shapes[:2]):
        try:
            k_values = runner(np.zeros(shape, dtype))[-len(k_names) :]
        except Exception as error:
            raise UserError(
                f"TopK has too few candidates at {list(shape)}; raise --min-shape. ({summarize_error(error)})"
            ) from error
        max_k = max(int(k.max()) for k in k_values)
        if max_k > MAX_TOP_K:
            raise UserError(
                f"The model has a TopK with K={max_k}, and TensorRT allows {MAX_TOP_K}. Lower it, or use --head raw."
            )


@contextmanager
def _use_timing_cache(library: TensorRtLibrary, config: Any) -> Iterator[None]:
    """Attach the stored timing cache to `config`, and store it again after the build."""
    if library.is_rtx:  # it does not time kernels during a build
        yield
        return
    path = user_cache_path("repvit-deploy") / f"timing-{compute_sha256(library.identity.encode())[:16]}.cache"
    cache = None
    with suppress(OSError):
        cache = config.create_timing_cache(path.read_bytes())
    if cache is None or not config.set_timing_cache(cache, False):  # corrupt, or from another driver or device
        library.errors.clear()
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    yield
    with suppress(OSError):  # the cache is only an optimization
        write_atomically(path, bytes(cache.serialize()))


@contextmanager
def _monitor_build(trt: Any, config: Any, progress: ProgressCallback) -> Iterator[None]:
    """Report the build's phases, and stop it on Ctrl-C. The bindings discard an exception from a callback."""
    interrupted = threading.Event()

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if not parent_phase:
                progress(f"TensorRT: {phase_name}")

        def step_complete(self, phase_name: str, step: int) -> bool:
            return not interrupted.is_set()

        def phase_finish(self, phase_name: str) -> None:
            pass

    monitor = Monitor()  # the config does not keep it alive
    config.progress_monitor = monitor
    with defer_interrupts(interrupted):
        yield
    if interrupted.is_set():
        raise KeyboardInterrupt
