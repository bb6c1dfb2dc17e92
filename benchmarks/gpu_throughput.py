"""The `--throughput` mode of gpu.py: frames per second from 720p frames to boxes, with and without the overlap.

The "torch kernels" rows run Ultralytics' module inside this package's CUDA runner. They measure the transfers and the
overlap on a machine that has neither TensorRT nor onnxruntime's CUDA provider.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from common import create_untrained_checkpoint, load_peer_yolo, print_table_row

from repvit_deploy import Predictor, export_model
from repvit_deploy.backends.cuda.driver import DeviceBuffer
from repvit_deploy.backends.cuda.runner import CudaRunner, IOBinding, Launch
from repvit_deploy.backends.registry import get_reference_backend
from repvit_deploy.backends.tensorrt.library import list_installed_libraries
from repvit_deploy.core.errors import summarize_error
from repvit_deploy.core.spec import ModelSpec, Preprocessing
from repvit_deploy.data.images import create_input_batch, generate_synthetic_image, preprocess_image
from repvit_deploy.inference.gpu_pipeline import GpuPipeline

MODEL_NAME = "yolo11n"
SPEC = ModelSpec("detect", (640, 640), stride=32, head="raw", class_count=80, preprocessing=Preprocessing("letterbox"))
FRAME_SIZE = (720, 1280)
FRAME_COUNT = 64
ROUND_COUNT = 5
CONFIDENT_ANCHOR_COUNT = 100  # the model is untrained, so the threshold is set to give NMS a typical load

Case = Callable[[list[np.ndarray]], list[Any]]  # returns a sized result for each frame


def view_as_tensor(buffer: DeviceBuffer) -> torch.Tensor:
    interface = {"shape": buffer.shape, "typestr": buffer.dtype.str, "data": (buffer.address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class TorchKernelRunner(CudaRunner):
    """Runs an FP16 Ultralytics module on an FP32 NCHW input, or on a uint8 BGR input."""

    runtime = "torch"

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module = module
        self._torch_stream = torch.cuda.ExternalStream(int(self.stream))

    def bind_buffers(self, images: np.ndarray, input_buffer: DeviceBuffer) -> IOBinding:
        input_tensor = view_as_tensor(input_buffer)
        with torch.cuda.stream(self._torch_stream):
            output_buffer = DeviceBuffer(tuple(self._run_module(input_tensor).shape), np.dtype(np.float32))
        output_tensor = view_as_tensor(output_buffer)

        def launch_kernels() -> None:
            with torch.cuda.stream(self._torch_stream):
                output_tensor.copy_(self._run_module(input_tensor))

        return IOBinding(input_buffer, [output_buffer], launch_kernels)

    def capture_graph(self, binding: IOBinding) -> Launch:
        """torch must capture the graph itself, so that its allocator reserves the graph's memory."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._torch_stream):
            binding.launch()

        def replay_graph() -> None:
            with torch.cuda.stream(self._torch_stream):
                graph.replay()

        return replay_graph

    @torch.no_grad()
    def _run_module(self, images: torch.Tensor) -> torch.Tensor:
        if images.dtype == torch.uint8:
            images = images.flip(3).permute(0, 3, 1, 2).contiguous().float() / 255
        return self._module(images.half())[0]


def create_predictor_cases(name: str, predictor: Predictor, frames: list[np.ndarray]) -> dict[str, Case]:
    def predict_each_image(frames: list[np.ndarray]) -> list[Any]:
        return [predictor.predict_image(frame) for frame in frames]

    pairs = zip(predict_each_image(frames), predictor.predict_batch(frames), strict=True)
    equal_count = sum(np.array_equal(first.boxes, second.boxes) for first, second in pairs)
    pipeline: Any = predictor.pipeline
    print(
        f"{name}: CUDA graph {pipeline.runner.uses_cuda_graph}; wrapped at load {pipeline.offloaded_model is not None};"
        f" the overlap gives equal boxes on {equal_count} of {len(frames)} frames"
    )
    return {
        f"{name}, predict_image (no overlap)": predict_each_image,
        f"{name}, predict_batch": predictor.predict_batch,
        f"{name}, predict_stream": lambda frames: list(predictor.predict_stream(frames)),
    }


def create_peer_cases(name: str, create_model: Callable[[], Any], frame: np.ndarray, conf: float) -> dict[str, Case]:
    """Return no case if the peer fails. On TensorRT 11, Ultralytics' FP16 export needs nvidia-modelopt."""
    try:
        predict = partial(create_model().predict, conf=conf, quantize=16, imgsz=SPEC.imgsz, rect=False, device=0)
        predict(frame)
    except Exception as error:
        print(f"No row for {name}: {summarize_error(error)}")
        return {}
    return {name: lambda frames: [predict(frame)[0].boxes.data.cpu() for frame in frames]}


def create_cases(work_directory: Path, frames: list[np.ndarray]) -> dict[str, Case]:
    from ultralytics import YOLO

    checkpoint_path, _ = create_untrained_checkpoint(MODEL_NAME, work_directory)
    load_peer = partial(load_peer_yolo, checkpoint_path, work_directory / "peer")
    module = load_peer().model.fuse(verbose=False).eval().half().cuda()
    torch.cuda.synchronize()  # the runners' streams do not wait for the default stream
    float_runner = TorchKernelRunner(module)
    (output,) = float_runner(create_input_batch([preprocess_image(frames[0], SPEC, SPEC.imgsz)], SPEC))
    conf = float(np.sort(output[0, 4:].max(axis=0))[-CONFIDENT_ANCHOR_COUNT].clip(1e-4, 0.99))
    uint8_pipeline = GpuPipeline(replace(SPEC, channel_order="bgr"), TorchKernelRunner(module), MODEL_NAME)
    models: dict[str, Any] = {
        "torch kernels, float input": GpuPipeline(SPEC, float_runner, MODEL_NAME),
        "torch kernels, uint8 input": uint8_pipeline,
    }
    cases = create_peer_cases("Ultralytics, torch, FP16", load_peer, frames[0], conf)
    if not get_reference_backend().find_gpu_problem():
        models["onnxruntime"] = export_model(checkpoint_path, precision="fp16", out=work_directory / "onnx").path
    if list_installed_libraries():
        export_engine = partial(export_model, checkpoint_path, trt=True)
        models["engine"] = export_engine(out=work_directory / "engine").path
        frame_run = export_engine(frame=FRAME_SIZE, nms=True, conf=conf, out=work_directory / "frame-engine")
        models["engine, --frame --nms"] = frame_run.path
    if "tensorrt" in list_installed_libraries():
        cases |= create_peer_cases(
            "Ultralytics, engine", lambda: YOLO(load_peer().export(format="engine", quantize=16)), frames[0], conf
        )
    for name, model in models.items():
        cases |= create_predictor_cases(name, Predictor(model, device="cuda", conf=conf), frames)
    return cases


def run_throughput_benchmark(work_directory: Path) -> None:
    print(f"{torch.cuda.get_device_name()}, {MODEL_NAME} at {SPEC.imgsz[0]} px, FP16, batch 1")
    distinct_frames = [generate_synthetic_image(seed, 3, FRAME_SIZE).pixels for seed in range(4)]
    frames = [distinct_frames[index % len(distinct_frames)].copy() for index in range(FRAME_COUNT)]
    cases = create_cases(work_directory, frames)
    frame_rates: dict[str, list[float]] = {name: [] for name in cases}
    box_counts = {}
    for _ in range(ROUND_COUNT):
        for name, predict_frames in cases.items():
            start_time = time.perf_counter()
            results = predict_frames(frames)
            frame_rates[name].append(len(frames) / (time.perf_counter() - start_time))
            box_counts[name] = statistics.mean(map(len, results))
            del results  # freeing the frames must not count for the next case
    print_table_row(["Path", "Frames per second, median", "Range", "Boxes per frame"])
    for name, rates in frame_rates.items():
        rate_range = f"{min(rates):.0f} to {max(rates):.0f}"
        print_table_row([name, f"{statistics.median(rates):.0f}", rate_range, f"{box_counts[name]:.0f}"])
