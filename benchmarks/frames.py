"""Compare `--frame --nms` with Ultralytics' `predict`, from a frame in memory to the final boxes.

python benchmarks/frames.py WORK_DIR CHECKPOINT IMAGES [--code FILE] [--imgsz N] [--frame HxW ...]
"""

import argparse
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
from common import compute_median_ms, load_peer_yolo, print_table_row

from repvit_deploy import export_model
from repvit_deploy.backends.onnxruntime.runner import create_session_options
from repvit_deploy.backends.registry import get_reference_backend
from repvit_deploy.backends.runner import Timer, create_wall_clock_timer
from repvit_deploy.cli.formatting import format_shape, format_speedup
from repvit_deploy.core.spec import Size, parse_size
from repvit_deploy.data.image_paths import list_images
from repvit_deploy.evaluation.latency.sampling import sample_latencies
from repvit_deploy.evaluation.latency.statistics import compute_paired_ratio
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.tasks.boxes import compute_iou

MATCH_IOU_THRESHOLD = 0.97
type Detector = Callable[[np.ndarray], np.ndarray]  # maps a frame to its boxes


def load_frames(image_directory: Path, frame_size: Size) -> list[np.ndarray]:
    """Scale each image to cover `frame_size`, and crop it."""
    frame_height, frame_width = frame_size
    frames = []
    for image_path in list_images(image_directory):
        image = cv2.imread(str(image_path))
        height, width = image.shape[:2]
        scale = max(frame_height / height, frame_width / width)
        scaled_image = cv2.resize(image, (int(width * scale + 1), int(height * scale + 1)))
        frames.append(np.ascontiguousarray(scaled_image[:frame_height, :frame_width]))
    return frames


def create_export_detector(onnx_path: Path) -> Detector:
    runner = get_reference_backend().create_runner(str(onnx_path), thread_count=1)

    def detect_boxes(frame: np.ndarray) -> np.ndarray:
        rows = runner(frame[None])[0][0]
        return rows[rows[:, 4] > 0]

    return detect_boxes


def create_peer_detector(model: Any, imgsz: int | list[int]) -> Detector:
    return lambda frame: model.predict(frame, imgsz=imgsz, verbose=False)[0].boxes.data.numpy()


def create_peer_onnx_detector(model: Any, imgsz: int | list[int], example_frame: np.ndarray) -> Detector:
    """Run Ultralytics' ONNX export in Ultralytics' predictor, on one thread like the export it is compared with."""
    from ultralytics import YOLO

    onnx_path = model.export(format="onnx", imgsz=imgsz)
    onnx_model = YOLO(onnx_path)
    detector = create_peer_detector(onnx_model, imgsz)
    detector(example_frame)  # creates `onnx_model.predictor`
    onnx_model.predictor.model.backend.session = onnxruntime.InferenceSession(
        onnx_path, create_session_options(1), ["CPUExecutionProvider"]
    )
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    return detector


def measure_box_agreement(reference: Detector, candidate: Detector, frames: list[np.ndarray]) -> tuple[float, int]:
    """Return the fraction of both detectors' boxes that have a match, and the mean box count of a detector."""
    matches = []
    for frame in frames:
        iou = compute_iou(reference(frame), candidate(frame))
        matches.extend(iou.max(axis=1, initial=0) >= MATCH_IOU_THRESHOLD)
        matches.extend(iou.max(axis=0, initial=0) >= MATCH_IOU_THRESHOLD)
    return float(np.mean(matches)), len(matches) // 2


def create_frame_timer(detector: Detector, frames: list[np.ndarray]) -> Timer:
    """Return a timer that passes the next of `frames` to `detector` on each call."""
    frame_iterator = cycle(frames)
    return create_wall_clock_timer(lambda: detector(next(frame_iterator)))


def measure_frame_size(frame_size: Size, arguments: argparse.Namespace) -> None:
    frames = load_frames(arguments.images, frame_size)
    run = export_model(
        arguments.checkpoint,
        frame=frame_size,
        nms=True,
        out=arguments.work_directory / "run",
        code=arguments.code,
        imgsz=arguments.imgsz,
    )
    canvas_size = inspect_model_file(run.path).require_spec().letterbox.canvas_size
    peer_model = load_peer_yolo(arguments.checkpoint, arguments.work_directory / "peer", arguments.code)
    detector = create_export_detector(run.path)
    reference_detector = create_peer_detector(peer_model, arguments.imgsz)
    matched_fraction, box_count = measure_box_agreement(reference_detector, detector, frames)
    detectors = [
        detector,
        create_peer_onnx_detector(peer_model, list(canvas_size), frames[0]),
        create_peer_onnx_detector(peer_model, arguments.imgsz, frames[0]),
    ]
    timers = [create_frame_timer(detector, frames) for detector in detectors]
    export_rounds, *peer_rounds = sample_latencies(timers, arguments.seconds)
    print_table_row(
        [
            format_shape(frame_size),
            format_shape(canvas_size),
            f"{matched_fraction:.1%} of {box_count}",
            f"{compute_median_ms(export_rounds):.2f}",
            *(format_speedup(compute_paired_ratio(rounds, export_rounds)) for rounds in peer_rounds),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--code", type=Path)
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--frame", type=parse_size, nargs="+", default=[(720, 1280)])
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    print_table_row(["Frame", "Network", "Boxes matched", "Export, ms", "Against the same size", "Against the square"])
    for frame_size in arguments.frame:
        measure_frame_size(frame_size, arguments)


if __name__ == "__main__":
    main()
