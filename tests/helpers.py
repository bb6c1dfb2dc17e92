import copy
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

from repvit_deploy.backends.onnxruntime.runner import OrtRunner
from repvit_deploy.backends.openvino.runner import OpenVinoRunner
from repvit_deploy.blocks import C3k2RepViT
from repvit_deploy.core.options.base import LoadOptions
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.images import generate_synthetic_image
from repvit_deploy.frontend.checkpoint import model as loading
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.checkpoint.untrained import initialize_batch_norms
from repvit_deploy.frontend.fusion.driver import rewrite_graph
from repvit_deploy.frontend.fusion.phases import create_phases
from repvit_deploy.frontend.graph.counts import compute_graph_counts
from repvit_deploy.frontend.graph.float64 import Float64Mode
from repvit_deploy.onnx_passes.editor import parse_model

SAMPLES_DIRECTORY = Path(__file__).parents[2] / "shared" / "samples"

CUSTOM_MODEL_SOURCE = """
from torch import nn

class Inner(nn.Conv2d):
    pass

class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = Inner(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.bn(self.conv(x)).mean((2, 3))
"""


class LambdaModule(nn.Module):
    """A module whose forward is a lambda over named layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def create_conv(c_in=4, c_out=4, kernel=3, **options):
    options.setdefault("padding", options.get("dilation", 1) * (kernel // 2))
    return nn.Conv2d(c_in, c_out, kernel, **options)


def create_bn(channels=4, **options):
    return nn.BatchNorm2d(channels, **options)


def randomize_batch_norms(module):
    with torch.no_grad():
        for norm in module.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                for values, low, high in (
                    (norm.weight, 0.5, 1.2),
                    (norm.bias, -0.5, 0.5),
                    (norm.running_mean, -0.3, 0.3),
                    (norm.running_var, 0.7, 1.5),
                ):
                    if values is not None:
                        values.uniform_(low, high)
    return module.eval().requires_grad_(False)


@dataclass
class FusionResult:
    operator_counts: Counter
    rule_counts: Counter
    reasons: str


def fuse_module(module, identity="auto", optional=(), channels=4, size=(8, 10), dynamic=()):
    """Rewrite `module`, and assert that the result is equivalent in float64."""
    randomize_batch_norms(module)
    graph, _ = LoadedModel(module, ModelSpec("other", size, 2, channels, 2, 4)).capture_graph(dynamic)
    result = rewrite_graph(graph, create_phases(identity, optional))
    images = torch.randn(2, channels, *size, dtype=torch.float64)
    expected = copy.deepcopy(module).double()(images.clone())
    with Float64Mode():
        actual = result.graph.build_module(use_float64=True)(images.clone())
    torch.testing.assert_close(actual, expected if isinstance(expected, tuple) else (expected,), rtol=1e-9, atol=1e-9)
    reasons = " | ".join(f"{item.layer}: {item.reason}" for item in result.unfused_nodes)
    return FusionResult(
        Counter(compute_graph_counts(result.graph.fx).operators), Counter(item.rule for item in result.folds), reasons
    )


def load_model(path, **options):
    return loading.load_model(path, LoadOptions.parse(options))


def create_tiny_classifier(seed=0, width=16):
    torch.manual_seed(seed)
    stem = create_conv(3, width, stride=2, bias=False), create_bn(width), nn.SiLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 5)
    return initialize_batch_norms(nn.Sequential(*stem, C3k2RepViT(width, width, 1), *head), 32)


def create_tiny_yolo(head="Detect", args=(), end2end=True, channels=3, calibrated=True):
    """Create a model with two scales, a few layers and a real Ultralytics head."""
    from ultralytics.nn import tasks

    rows = [[-1, 1, "Conv", [16, 3, 2]] for _ in range(3)] + [[-1, 1, "C3k2", [16]], [-1, 1, "Conv", [32, 3, 2]]]
    config = {"nc": 3, "scale": "", "backbone": rows, "head": [[[3, 4], 1, head, ["nc", *args]]], "channels": channels}
    config |= {"end2end": True, "reg_max": 1} if end2end else {}
    config |= {"kpt_shape": args[0]} if head.startswith("Pose") else {}
    config |= {"head": [[-1, 1, head, ["nc"]]]} if head == "Classify" else {}
    task = head.removesuffix("26")
    model_name = {"Detect": "Detection", "Segment": "Segmentation", "Classify": "Classification"}.get(task, task)
    torch.manual_seed(0)
    model = getattr(tasks, f"{model_name}Model")(config, ch=channels, verbose=False)
    model.task, model.args = task.lower(), {"imgsz": 64, "task": task.lower()}
    if not calibrated:
        return model
    initialize_batch_norms(model, 64)
    with torch.no_grad():  # scores spread over (0, 1), as a trained model's are
        for name, weight in model.named_parameters():
            if "cv3." in name and name.endswith((".2.bias", ".2.weight")):
                weight.normal_(-1.5 * name.endswith("bias"), 0.3)
    return model


def save_yolo(model, path="yolo.pt", **entries):
    torch.save({"model": copy.deepcopy(model).half(), "train_args": dict(model.args), **entries}, path)
    return Path(path)


def save_images(directory, count, size=(48, 64)):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        Image.fromarray(generate_synthetic_image(100 + seed, 3, size).pixels).save(directory / f"{seed}.png")
    return directory


def run_onnx(path, images):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def corrupt_onnx_outputs(monkeypatch, marker, corrupt, runtime="onnxruntime"):
    """Make every ONNX model whose bytes contain `marker` return `corrupt(outputs)`."""
    runner_class = OpenVinoRunner if runtime == "openvino" else OrtRunner
    original_init = runner_class.__init__
    original_call = runner_class.__call__

    def initialize_runner(self, model, *arguments, **options):
        self.is_corrupted = isinstance(model, bytes) and marker in model
        original_init(self, model, *arguments, **options)

    def run_model(self, images):
        outputs = original_call(self, images)
        return corrupt(outputs) if self.is_corrupted else outputs

    monkeypatch.setattr(runner_class, "__init__", initialize_runner)
    monkeypatch.setattr(runner_class, "__call__", run_model)


def load_onnx_graph(path):
    return parse_model(Path(path).read_bytes()).graph


def count_onnx_operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def read_files(directory="."):
    return {str(path): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


class PickledCall:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def save_custom_model(path, module="lab.nets", source=CUSTOM_MODEL_SOURCE):
    """Pickle a model whose classes are in `module`, which cannot be imported afterwards."""
    Path("model.py").write_text(source)
    names = [module.rsplit(".", depth)[0] for depth in range(module.count(".") + 1)]
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setitem(sys.modules, name, type(sys)(name))
        exec(source, vars(sys.modules[module]))
        model = randomize_batch_norms(sys.modules[module].Mine())
        torch.save(model, path)
    return model


def create_box_shift(pixels):
    def shift_boxes(outputs):
        outputs[0][:, :2] += pixels
        return outputs

    return shift_boxes


INT8_MARKER = b"DequantizeLinear"
