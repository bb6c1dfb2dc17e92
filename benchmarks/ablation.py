"""Train the baseline and schemes A, B and C briefly on one YOLO dataset, then compare them.

python benchmarks/ablation.py DATA.yaml WORK_DIR [--epochs 30] [--imgsz 320]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import yaml
from common import train_yolo

MODEL_CONFIGS = {
    "baseline": "yolo26n.yaml",
    "scheme-a": "yolo26n-repvit-a.yaml",
    "scheme-b": "yolo26n-repvit-b.yaml",
    "scheme-c": "yolo26n-repvit-c.yaml",
}
STAGE_BLOCKS = {"c3": ("C3", []), "c2f": ("C2f", []), "c3k2-k1": ("C3k2", [1]), "c3k2-k3": ("C3k2", [3])}


def write_stage_config(stage_name: str, work_directory: Path) -> Path:
    """Write YOLO26n with every CSP stage of its backbone replaced by `stage_name`, two Bottlenecks deep."""
    from ultralytics.nn.tasks import yaml_model_load

    block_name, block_arguments = STAGE_BLOCKS[stage_name]
    config = yaml_model_load("yolo26n.yaml")
    config["scales"] = {"n": config["scales"]["n"]}
    for index, (_, _, module_name, module_arguments) in enumerate(config["backbone"]):
        if module_name == "C3k2":
            channel_count = module_arguments[0]
            config["backbone"][index] = [-1, 4, f"repvit_deploy.{block_name}", [channel_count, *block_arguments]]
    config_path = work_directory / f"{stage_name}.yaml"
    config_path.write_text(yaml.safe_dump(config))
    return config_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--imgsz", type=int, default=320)
    arguments = parser.parse_args()
    work_directory = arguments.work_directory
    work_directory.mkdir(parents=True, exist_ok=True)
    from repvit_deploy.blocks import register

    register()
    checkpoint_paths = [
        train_yolo(config_name, work_directory / f"{name}.pt", arguments.data, arguments.epochs, arguments.imgsz)
        for name, config_name in MODEL_CONFIGS.items()
    ]
    compare_command = [sys.executable, "-m", "repvit_deploy", "compare", "--threads", "1"]
    report_flags = ["--markdown", work_directory / "schemes.md", "--plot", work_directory / "schemes.svg"]
    subprocess.run([*compare_command, *checkpoint_paths, "--data", arguments.data, *report_flags], check=True)
    config_paths = [write_stage_config(stage_name, work_directory) for stage_name in STAGE_BLOCKS]
    subprocess.run([*compare_command, *config_paths, "--markdown", work_directory / "stages.md"], check=True)


if __name__ == "__main__":
    main()
