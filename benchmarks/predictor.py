"""Compare `Predictor` with Ultralytics' `predict` on the same ONNX files, on one core.

    python benchmarks/predictor.py model.onnx --frames images/ --startup
    python benchmarks/predictor.py coco.onnx --frames video.mp4 --conf 0.001
    python benchmarks/predictor.py model.onnx --frames images/ --size 2160x3840
    python benchmarks/predictor.py dynamic-batch.onnx --frames images/ --batch 32

The overhead is the CPU time of a call outside the onnxruntime session. Calls alternate between the two libraries.
Masks are decoded in both: Ultralytics' at the size of the model's input, and ours at the size of the frame.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
from common import print_table_row

import repvit_deploy as rd
from repvit_deploy.core.spec import Size, parse_size
from repvit_deploy.data.image_paths import list_images
from repvit_deploy.tasks.boxes import compute_iou, compute_pairwise_probiou

FRAME_COUNT = 16
MIN_IOU = 0.97
MAX_KEYPOINT_DISTANCE = 1.0  # in pixels
STARTUP_RUN_COUNT = 3
STARTUP_SCRIPTS = {
    "Predictor": "import repvit_deploy as rd; rd.Predictor(sys.argv[1], threads=1).predict_image(frame)",
    "Ultralytics": "from ultralytics import YOLO; YOLO(sys.argv[1]).predict(frame, verbose=False)",
}


class TimedSession(onnxruntime.InferenceSession):
    """Runs on one thread, and accumulates the CPU time of all sessions."""

    seconds = 0.0

    def __init__(self, model: Any, sess_options: Any = None, providers: Any = None, **keywords: Any) -> None:
        sess_options = sess_options or onnxruntime.SessionOptions()
        sess_options.intra_op_num_threads = 1
        super().__init__(model, sess_options, providers, **keywords)

    def run(self, *arguments: Any, **keywords: Any) -> Any:
        return self._measure_call(partial(super().run, *arguments, **keywords))

    def run_with_iobinding(self, *arguments: Any, **keywords: Any) -> Any:
        return self._measure_call(partial(super().run_with_iobinding, *arguments, **keywords))

    def _measure_call(self, function: Callable[[], Any]) -> Any:
        start = time.thread_time()
        result = function()
        TimedSession.seconds += time.thread_time() - start
        return result


def load_frames(source: Path, size: Size) -> list[np.ndarray]:
    if source.is_dir():
        frames = [cv2.imread(str(path)) for path in list_images(source)[:FRAME_COUNT]]
    else:
        capture, frames = cv2.VideoCapture(str(source)), []
        for index in np.linspace(0, capture.get(cv2.CAP_PROP_FRAME_COUNT), FRAME_COUNT, endpoint=False):
            capture.set(cv2.CAP_PROP_POS_FRAMES, int(index))
            frames.append(capture.read()[1])
    return [cv2.resize(frame, size[::-1]) for frame in frames]


def measure_overheads(functions: list[Callable[[Any], Any]], batches: list[Any], seconds: float) -> np.ndarray:
    """Return the median overhead and session time of each of `functions`, in milliseconds for each frame."""
    for function in functions:
        function(batches[0])
    samples: list[list[tuple[float, float]]] = [[] for _ in functions]
    deadline = time.process_time() + seconds
    for batch in cycle(batches):
        for function, function_samples in zip(functions, samples, strict=True):
            TimedSession.seconds, start = 0.0, time.thread_time()
            function(batch)
            function_samples.append((time.thread_time() - start - TimedSession.seconds, TimedSession.seconds))
        if time.process_time() > deadline:
            break
    return 1000 * np.median(samples, axis=1) / len(batches[0])


def count_matches(prediction: Any, result: Any) -> tuple[int, int]:
    """Return the count of matching detections, and the larger of the two detection counts."""
    peer = result.boxes if result.obb is None else result.obb
    if not len(prediction) or not len(peer):
        return 0, max(len(prediction), len(peer))
    if result.obb is None:
        rows = np.column_stack([prediction.boxes, prediction.scores, prediction.class_ids])
        peer_rows = peer.data.numpy()
        # A box in the padding has no area after clipping, and so no IoU.
        is_identical = np.abs(rows[:, None] - peer_rows).max(axis=2) < 0.01
        overlaps = np.maximum(compute_iou(rows, peer_rows), is_identical)
    else:
        overlaps = compute_pairwise_probiou(prediction.rotated_boxes.astype(float), peer.xywhr.double().numpy())
        overlaps *= prediction.class_ids[:, None] == peer.cls.numpy()
    peer_indices = overlaps.argmax(axis=1)
    is_match = overlaps.max(axis=1) >= MIN_IOU
    if prediction.masks is not None:
        for index, peer_index in enumerate(peer_indices):
            mask, peer_mask = prediction.masks[index], result.masks.data[peer_index].numpy() > 0
            is_match[index] &= np.count_nonzero(mask & peer_mask) >= MIN_IOU * np.count_nonzero(mask | peer_mask)
    if prediction.keypoints is not None:
        distances = np.abs(prediction.keypoints - result.keypoints.data.numpy()[peer_indices])
        is_match &= distances.max(axis=(1, 2)) <= MAX_KEYPOINT_DISTANCE
    return int(is_match.sum()), max(len(prediction), len(peer))


def measure_startup_seconds(model_path: Path, frame: np.ndarray) -> np.ndarray:
    """Return the median wall-clock and CPU seconds from process start to the first result, for each script."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in STARTUP_SCRIPTS}
    compileall.compile_dir(Path(rd.__file__).parent, quiet=1)  # as pip does, except in an editable install
    with tempfile.TemporaryDirectory() as directory:
        frame_path = Path(directory, "frame.npy")
        np.save(frame_path, frame)
        for _ in range(STARTUP_RUN_COUNT):
            for name, script in STARTUP_SCRIPTS.items():
                code = f"import sys, time, numpy; frame = numpy.load(sys.argv[2]); {script}; "
                code += "print(time.time(), time.process_time())"
                start = time.time()
                output = subprocess.check_output([sys.executable, "-c", code, model_path, frame_path])
                end, cpu_seconds = map(float, output.split()[-2:])
                samples[name].append((end - start, cpu_seconds))
    return np.median(list(samples.values()), axis=1)


def benchmark_file(model_path: Path, frames: list[np.ndarray], arguments: argparse.Namespace) -> None:
    from ultralytics import YOLO

    predictor = rd.Predictor(model_path, threads=1, conf=arguments.conf)
    predict_peer = partial(YOLO(model_path).predict, conf=arguments.conf, imgsz=predictor.spec.imgsz, verbose=False)

    def predict_masks(batch: list[np.ndarray]) -> list[Any]:
        return [prediction.masks for prediction in predictor.predict_batch(batch)]

    batches = [list(islice(cycle(frames), start, start + arguments.batch)) for start in range(len(frames))]
    predict_peer(batches[0])
    torch.set_num_threads(1)  # Ultralytics sets it when it loads the model
    functions = [predict_peer, predict_masks]
    if predictor.task.has_masks:
        functions.append(predictor.predict_batch)
    (peer_ms, peer_session_ms), *our_times = measure_overheads(functions, batches, arguments.seconds)

    predictor = rd.Predictor(model_path, threads=1, conf=arguments.conf)
    match_count, detection_count = np.sum(
        [count_matches(predictor.predict_image(frame), predict_peer(frame, retina_masks=True)[0]) for frame in frames],
        0,
    )
    for (overhead_ms, session_ms), suffix in zip(our_times, ("", ", masks not read"), strict=False):
        times = [f"{value:.2f}" for value in (session_ms, peer_session_ms, overhead_ms, peer_ms)]
        ratio = f"{overhead_ms / peer_ms:.2f}x"
        print_table_row([f"{model_path}{suffix}", *times, ratio, f"{match_count} of {detection_count}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", help="ONNX files that YOLO() loads")
    parser.add_argument("--frames", type=Path, required=True, help="a video, or a directory of images")
    parser.add_argument("--size", type=parse_size, default="720x1280", help="to which the frames are resized")
    parser.add_argument("--conf", type=float, default=0.25)
    parser.add_argument("--batch", type=int, default=1, help="frames in each call")
    parser.add_argument("--seconds", type=float, default=8, help="of timing, for each file")
    parser.add_argument("--startup", action="store_true", help="also time process start to the first result")
    arguments = parser.parse_args()

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    cv2.setNumThreads(1)
    onnxruntime.InferenceSession = TimedSession
    frames = load_frames(arguments.frames, arguments.size)
    print_table_row(["File", "Session ms", "Peer's", "Overhead ms", "Peer's", "Ratio", "Matching detections"])
    print_table_row(["---"] * 7)
    for model_path in arguments.models:
        benchmark_file(model_path, frames, arguments)
    if arguments.startup:
        our_seconds, peer_seconds = measure_startup_seconds(arguments.models[0], frames[0])
        for clock, seconds, reference in zip(("wall-clock", "CPU"), our_seconds, peer_seconds, strict=True):
            print(f"First result, {clock}: {seconds:.2f} s against {reference:.2f} s, {seconds / reference:.2f}x")


if __name__ == "__main__":
    main()
