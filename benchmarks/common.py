"""Models and helpers that the benchmarks share. Importing this module keeps Ultralytics offline.

A "peer" is the corresponding model or export of Ultralytics or timm.
"""

import os
import runpy
import shutil
import sys
import tempfile
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.update(YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true", YOLO_VERBOSE="false")
os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())

import numpy as np
import torch

from repvit_deploy.backends.registry import get_backend
from repvit_deploy.backends.runner import Runner
from repvit_deploy.evaluation.latency.sampling import Rounds
from repvit_deploy.frontend.checkpoint.untrained import build_model_from_config, initialize_batch_norms

PEER_FP32 = "peer FP32"
PEER_OPENVINO = "peer INT8 OpenVINO"


def create_file_runner(row_name: str, model_path: Path, thread_count: int) -> Runner:
    """Load `model_path` in OpenVINO if `row_name` names it, and otherwise in onnxruntime."""
    backend = get_backend("openvino" if "OpenVINO" in row_name else "ort")
    return backend.create_runner(str(model_path), thread_count=thread_count)


def compute_median_ms(rounds: Rounds) -> float:
    return 1000 * float(np.median(np.concatenate(rounds)))


def print_table_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def create_untrained_checkpoint(model_name: str, work_directory: Path) -> tuple[Path, dict[str, Any]]:
    """Save a seeded Ultralytics or timm model. Return its path and the options that load it."""
    checkpoint_path = work_directory / f"{model_name}.pt"
    is_yolo = model_name.startswith("yolo")
    work_directory.mkdir(parents=True, exist_ok=True)
    if not checkpoint_path.exists():
        torch.manual_seed(0)
        if is_yolo:
            model = build_model_from_config(Path(f"{model_name}.yaml"), trust=False)
            torch.save({"model": model, "train_args": {"imgsz": 640}}, checkpoint_path)
        else:
            import timm

            torch.save(initialize_batch_norms(timm.create_model(model_name), 224).state_dict(), checkpoint_path)
    return checkpoint_path, {} if is_yolo else {"arch": model_name}


def train_yolo(config_name: str, checkpoint_path: Path, data_path: Path, epochs: int, imgsz: int) -> Path:
    """Train `config_name` from scratch, unless `checkpoint_path` exists. Return `checkpoint_path`."""
    from ultralytics import YOLO

    if not checkpoint_path.exists():
        model = YOLO(config_name)
        model.train(
            data=str(data_path),
            epochs=epochs,
            imgsz=imgsz,
            batch=8,
            nbs=8,  # one optimizer step per batch, because a short run on a small dataset has few batches
            seed=0,
            workers=0,
            val=False,
            plots=False,
            project=str(checkpoint_path.parent.resolve() / "training"),
            name=checkpoint_path.stem,
        )
        checkpoint_path.write_bytes(model.trainer.last.read_bytes())
    return checkpoint_path


def load_peer_yolo(checkpoint_path: Path, output_directory: Path, code_path: Path | None = None) -> Any:
    """Load a copy of the checkpoint in Ultralytics, which writes its exports next to it, in `output_directory`.

    `code_path` defines the custom modules that the checkpoint refers to.
    """
    from ultralytics import YOLO

    output_directory.mkdir(parents=True, exist_ok=True)
    checkpoint_copy = shutil.copy(checkpoint_path, output_directory)
    if code_path is None:
        return YOLO(checkpoint_copy)
    module = types.ModuleType(f"ultralytics.nn.modules.{code_path.stem}")
    module_name = module.__name__
    sys.modules[module_name] = module
    try:
        vars(module).update(runpy.run_path(str(code_path), run_name="peer_blocks"))
        return YOLO(checkpoint_copy)
    finally:
        del sys.modules[module_name]


def export_traced_peer(peer_model: Any, **options: Any) -> None:
    """Ultralytics' exporters for OpenVINO and NCNN call `torch.jit.trace`, which torch 2.16 no longer exports."""
    with mock.patch.object(torch.jit, "trace", torch.jit._trace.trace, create=True):
        peer_model.export(**options)


def export_peer_openvino(peer_model: Any, output_directory: Path, data_path: Path, **options: Any) -> Path:
    """Return the .xml file of Ultralytics' INT8 OpenVINO export in `output_directory`, which is created once."""
    if not any(output_directory.glob("*_openvino_model/*.xml")):
        export_traced_peer(peer_model, format="openvino", quantize=8, data=str(data_path), **options)
    return next(output_directory.glob("*_openvino_model/*.xml"))


def load_peer_timm(model_name: str, checkpoint_path: Path) -> torch.nn.Module:
    """Load a timm state dict, and fuse the model with timm's own reparameterization."""
    import timm

    state_dict = torch.load(checkpoint_path)
    classifier_bias = list(state_dict.values())[-1]
    model = timm.create_model(model_name, num_classes=len(classifier_bias)).eval()
    model.load_state_dict(state_dict)
    return timm.utils.reparameterize_model(model)
