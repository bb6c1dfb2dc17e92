"""Compare NCNN models with Ultralytics' NCNN export of their checkpoint, in interleaved rounds on one thread.

    python benchmarks/ncnn_peer.py WORK_DIR best.pt MODEL_DIR ... [--code blocks.py] [--data data.yaml]

The peer is exported into WORK_DIR at the checkpoint's training size, unless it is already there. Every model is loaded
by the same runner, so the runtime options of models of one precision are equal. `--data` adds mAP.
"""

import argparse
from pathlib import Path

from common import export_traced_peer, load_peer_yolo, print_table_row

from repvit_deploy import compare
from repvit_deploy.cli.formatting import format_shape, format_speedup


def export_peer_model(checkpoint_path: Path, work_directory: Path, code_path: Path | None) -> Path:
    peer_path = work_directory / f"{checkpoint_path.stem}_ncnn_model"
    if not (peer_path / "metadata.yaml").exists():
        export_traced_peer(load_peer_yolo(checkpoint_path, work_directory, code_path), format="ncnn")
    return peer_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--code", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()

    peer_path = export_peer_model(arguments.checkpoint, arguments.work_directory, arguments.code)
    report = compare(
        peer_path, *arguments.models, data=arguments.data, threads=1, seconds=arguments.seconds, device="cpu"
    )
    print(f"{report.machine.cpu}; {report.machine.versions}\n")
    header = ["Model", "Input", "ms", "Against the peer", "mAP50-95"]
    print_table_row(header)
    print_table_row(["---"] * len(header))
    for row in report.models:
        accuracy = "" if row.map50_95 is None else f"{row.map50_95:.2f}"
        speedup = format_speedup(row.exported_speedup)
        print_table_row([row.name, format_shape(row.shape), f"{row.exported_ms:.2f}", speedup, accuracy])
    print("", *report.notes, sep="\n")


if __name__ == "__main__":
    main()
