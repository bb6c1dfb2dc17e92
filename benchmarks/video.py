"""Compare the video frame rate of `Predictor` with Ultralytics' INT8 OpenVINO export, on one core (Linux).

    python benchmarks/video.py WORK_DIR model.onnx best.pt --data data.yaml [--code blocks.py] [--imgsz 320]

The 720p video pans over the dataset's validation images. Each rate includes opening and decoding it. The memory
measurement runs `predict --save --json` in its own process; `--memory-frames 0` skips it.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from itertools import cycle, islice
from pathlib import Path

# ruff: noqa: E402 - pin the process before any library counts the cores to size its thread pool
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import av
import cv2
import numpy as np
import psutil
from common import PEER_OPENVINO, export_peer_openvino, load_peer_yolo, print_table_row

from repvit_deploy import Predictor, predict
from repvit_deploy.data.dataset import open_dataset
from repvit_deploy.data.video_decoding import VideoDecoder
from repvit_deploy.evaluation.latency.machine import describe_machine

FRAME_SIZE = (720, 1280)
FRAME_RATE = 30
FRAME_COUNT = 300
FRAMES_PER_IMAGE = 30
MEMORY_FRAME_SIZE = (180, 320)  # 20,000 frames of 720p would take minutes to encode
PAN_STEP = 2  # in pixels for each frame


def write_video(path: Path, image_paths: list[Path], size: tuple[int, int]) -> Path:
    """Encode with x264's defaults (High profile, B-frames, CRF 23), unless `path` exists."""
    if path.exists():
        return path
    height, width = size
    margin = PAN_STEP * FRAMES_PER_IMAGE
    partial_path = path.with_suffix(".partial")
    with av.open(str(partial_path), "w", format="mp4") as container:
        stream = container.add_stream("libx264", FRAME_RATE, width=width, height=height)
        for image_path in islice(cycle(image_paths), FRAME_COUNT // FRAMES_PER_IMAGE):
            image = cv2.resize(cv2.imread(str(image_path)), (width + margin, height + margin))
            for offset in range(0, margin, PAN_STEP):
                pixels = np.ascontiguousarray(image[offset : offset + height, offset : offset + width])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="bgr24")))
        container.mux(stream.encode())
    return partial_path.replace(path)


def repeat_video(source_path: Path, path: Path, frame_count: int) -> Path:
    """Concatenate copies of `source_path`, without encoding, to at least `frame_count` frames."""
    with av.open(str(path), "w") as output:
        for repetition in range(-(-frame_count // FRAME_COUNT)):
            with av.open(str(source_path)) as source:
                source_stream = source.streams.video[0]
                if repetition == 0:
                    stream = output.add_stream_from_template(source_stream)
                for packet in source.demux(source_stream):
                    if packet.size:
                        packet.pts += repetition * source_stream.duration
                        packet.dts += repetition * source_stream.duration
                        packet.stream = stream
                        output.mux(packet)
    return path


def decode_video(path: Path) -> Iterable[int]:
    with VideoDecoder(path) as video:
        for frame in video:
            frame.convert_to_bgr()
            yield 0


def compare_frame_rates(video_path: Path, peer_path: Path, arguments: argparse.Namespace) -> None:
    from ultralytics import YOLO

    peer = YOLO(peer_path.parent, task="detect")
    predictor = Predictor(arguments.model, threads=1)
    output_directory = arguments.work_directory / "annotated"

    def save_video() -> list[int]:
        report = predict(
            arguments.model, video_path, threads=1, save=output_directory, json=output_directory / "video.json"
        )
        (video,) = report.videos
        return [sum(video.class_counts.values()) / video.frame_count] * video.frame_count

    cases: dict[str, Callable[[], Iterable[int]]] = {  # each yields the detection count of every frame
        PEER_OPENVINO: lambda: map(len, peer.predict(video_path, stream=True, verbose=False)),
        "predict_stream": lambda: map(len, predictor.predict_stream(video_path)),
        "predict --save --json": save_video,
        "decoding only": lambda: decode_video(video_path),
    }
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    detection_counts = {}
    for round_index in range(1 + arguments.rounds):  # the first is a warm-up
        for name in list(cases)[:: (-1) ** round_index]:
            start_time = clock()
            detection_counts[name] = list(cases[name]())
            seconds[name].append(clock() - start_time)
            assert len(detection_counts[name]) == FRAME_COUNT

    print_table_row(["Case", "FPS", "ms", "Against the peer (range of the rounds)", "Detections per frame"])
    for name in cases:
        frame_seconds = np.median(seconds[name][1:]) / FRAME_COUNT
        ratios = np.divide(seconds[PEER_OPENVINO], seconds[name])[1:]
        speedup = f"{np.median(ratios):.2f}x ({ratios.min():.2f}-{ratios.max():.2f})"
        mean_count = np.mean(detection_counts[name])
        print_table_row([name, f"{1 / frame_seconds:.0f}", f"{1000 * frame_seconds:.2f}", speedup, f"{mean_count:.1f}"])


def measure_memory(video_path: Path, arguments: argparse.Namespace) -> None:
    """Sample the resident memory of the CLI at each of its progress lines."""
    output_directory = arguments.work_directory / "annotated"
    command = [sys.executable, "-m", "repvit_deploy", "predict", arguments.model, video_path, "--threads", "1"]
    command += ["--save", output_directory, "--json", output_directory / "long.json"]
    samples = []
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if " FPS" in line:
                samples.append((int(line.rpartition(": ")[2].split()[0]), process.memory_info().rss / 2**20))
            elif not line.startswith("Opening"):
                print(line, end="", file=sys.stderr)
    assert process.returncode == 0
    print_table_row(["Frames", "Resident memory, MiB"])
    for index in np.unique(np.linspace(0, len(samples) - 1, 6).round().astype(int)):
        print_table_row([samples[index][0], f"{samples[index][1]:.1f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--code", type=Path)
    parser.add_argument("--imgsz", type=int, default=320, help="of the peer's export")
    parser.add_argument("--rounds", type=int, default=5, help="0 skips the frame rates")
    parser.add_argument("--memory-frames", type=int, default=20_000)
    parser.add_argument("--cpu-time", action="store_true", help="time the process's CPU use, on a busy machine")
    arguments = parser.parse_args()
    print(describe_machine({"onnxruntime", "openvino"}))
    directory = arguments.work_directory
    directory.mkdir(parents=True, exist_ok=True)
    image_paths = list(open_dataset(arguments.data).held_out)
    if arguments.rounds:
        peer_directory = directory / f"{arguments.checkpoint.stem}-1x{arguments.imgsz}"
        peer_model = load_peer_yolo(arguments.checkpoint, peer_directory, arguments.code)
        peer_path = export_peer_openvino(peer_model, peer_directory, arguments.data, imgsz=arguments.imgsz)
        compare_frame_rates(write_video(directory / "720p.mp4", image_paths, FRAME_SIZE), peer_path, arguments)
    if arguments.memory_frames:
        short_path = write_video(directory / "180p.mp4", image_paths, MEMORY_FRAME_SIZE)
        measure_memory(repeat_video(short_path, directory / "long.mp4", arguments.memory_frames), arguments)


if __name__ == "__main__":
    main()
