"""The conventional pruning baseline: Torch-Pruning's magnitude pruning of a stock YOLO, then supervised fine-tuning."""

import copy
from pathlib import Path
from typing import Self

import torch
from common import load_peer_yolo
from torch import Tensor, nn

from repvit_deploy.evaluation.latency.machine import count_usable_cores

PRUNING_RATIO = 0.5


class SplitOutputs(list):
    """Outputs that are already split, so `chunk` and `split` return them unchanged."""

    def chunk(self, *_arguments: object, **_keywords: object) -> Self:
        return self

    split = chunk


class SplitConv(nn.Module):
    """Two convolutions that replace one whose output is split in half, which Torch-Pruning cannot trace."""

    def __init__(self, conv_block: nn.Module) -> None:
        super().__init__()
        self.halves = nn.ModuleList(copy.deepcopy(conv_block) for _ in range(2))
        for index, half in enumerate(self.halves):
            for tensor in (half.conv.weight, half.bn.weight, half.bn.bias, half.bn.running_mean, half.bn.running_var):
                tensor.data = tensor.data.chunk(2)[index].clone()
            half.conv.out_channels = half.bn.num_features = len(half.bn.weight)

    def forward(self, features: Tensor) -> SplitOutputs:
        return SplitOutputs(half(features) for half in self.halves)


def export_magnitude_pruned(
    checkpoint_path: Path, data_path: Path, imgsz: int, training_seconds: float, work_directory: Path
) -> Path:
    """Prune the checkpoint, fine-tune it, and return the path of Ultralytics' ONNX export."""
    import torch_pruning
    from ultralytics import YOLO
    from ultralytics.models.yolo.detect import DetectionTrainer
    from ultralytics.nn.modules.block import C2PSA, Attention, C2f

    model = load_peer_yolo(checkpoint_path, work_directory).model.float().requires_grad_()
    for stage in [layer for layer in model.modules() if isinstance(layer, C2f | C2PSA)]:
        stage.cv1 = SplitConv(stage.cv1)
    head = model.model[-1]
    ignored_layers = [head.dfl, *(branch[-1] for branch in (*head.cv2, *head.cv3))]
    ignored_layers += [layer for layer in model.modules() if isinstance(layer, Attention)]
    torch_pruning.pruner.MagnitudePruner(
        model,
        torch.zeros(1, 3, imgsz, imgsz),
        torch_pruning.importance.GroupMagnitudeImportance(),
        pruning_ratio=PRUNING_RATIO,
        ignored_layers=ignored_layers,
        round_to=8,
    ).step()
    trainer = DetectionTrainer(
        overrides={
            "model": str(checkpoint_path),
            "data": str(data_path),
            "imgsz": imgsz,
            "time": training_seconds / 3600,
            "batch": 8,
            "nbs": 8,
            "seed": 0,
            "workers": 0,
            "val": False,
            "plots": False,
            "project": str(work_directory.resolve()),
            "exist_ok": True,
        }
    )
    torch.set_num_threads(count_usable_cores())  # as for --prune; Ultralytics would leave one core idle
    trainer.model = model
    trainer.train()
    return Path(YOLO(trainer.last).export(format="onnx", imgsz=imgsz))
