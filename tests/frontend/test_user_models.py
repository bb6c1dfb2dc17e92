"""The exported model is the user's: it uses their classes, has all their outputs, and reports every assumption."""

import sys
import textwrap
from pathlib import Path
from types import ModuleType

import onnxruntime
import pytest
import timm
import torch
from helpers import create_conv, load_model, load_onnx_graph, run_onnx
from ultralytics.nn.modules import block

from repvit_deploy import UserError, export_model, fuse, gate
from repvit_deploy.demo.shapes import generate_scenes
from repvit_deploy.demo.training import create_image_batch
from repvit_deploy.frontend.checkpoint.untrained import initialize_batch_norms

IMAGES = torch.rand(1, 3, 16, 16)
NET_OPTIONS = {"code": "net.py", "arch": "Net", "imgsz": 16}
OVERRIDE_SOURCE = """from ultralytics.nn.modules import block
class Bottleneck(block.Bottleneck):
    def forward(self, x):
        return -self.cv2(self.cv1(x))
"""


def save_net(return_expression, header="", path="net.py"):
    """Write the code and the weights of a model that computes `y = self.conv(x)`. Return its convolution."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(
        f"import torch\n{textwrap.dedent(header)}\nclass Net(torch.nn.Module):\n    def __init__(self):\n"
        "        super().__init__()\n        self.conv = torch.nn.Conv2d(3, 4, 1)\n"
        f"    def forward(self, x):\n        y = self.conv(x)\n        return {return_expression}\n"
    )
    torch.manual_seed(0)
    conv = create_conv(3, 4, 1).requires_grad_(False)
    if not Path("net.pth").exists():
        torch.save(conv.state_dict(prefix="conv."), "net.pth")
    return conv


@pytest.mark.parametrize("code,trust", [("user/any.py", False), ("user/any.py", True), ("user", False)])
def test_user_class_overrides_library_class(code, trust):
    Path("user").mkdir()
    Path("user/any.py").write_text(OVERRIDE_SOURCE)
    layer = block.Bottleneck(3, 3, e=2).eval()
    torch.save(layer, "best.pt")
    run = export_model("best.pt", code=code, imgsz=16, trust=trust)
    torch.testing.assert_close(run_onnx(run.path, IMAGES), -layer.cv2(layer.cv1(IMAGES)))
    assert run.manifest.assumptions["code"] == "Bottleneck in any.py overrides the one in ultralytics"


def test_user_class_and_library_class_of_same_name_both_load(monkeypatch):
    Path("user.py").write_text(OVERRIDE_SOURCE)
    with monkeypatch.context() as patch:
        user_module = ModuleType("lab")
        patch.setitem(sys.modules, "lab", user_module)
        exec(OVERRIDE_SOURCE, vars(user_module))
        model = torch.nn.Sequential(block.Bottleneck(3, 3, e=2), user_module.Bottleneck(3, 3, e=2)).eval()
        torch.save(model, "best.pt")
    assert torch.equal(load_model(Path("best.pt"), code="user.py").original_module(IMAGES), model(IMAGES))


def test_fuse_reports_unused_code_file(checkpoint, cli):
    Path("unrelated.py").write_text("class Unrelated: pass")
    assert "unrelated.py is unused" in cli("fuse", checkpoint, "--code", "unrelated.py")


def test_code_directories_are_isolated_from_each_other_and_from_caller(monkeypatch):
    caller_module = ModuleType("steps")
    monkeypatch.setitem(sys.modules, "steps", caller_module)
    for directory, operator in (("a", ""), ("b", "-")):
        conv = save_net("activate(y)", "from steps import activate", f"{directory}/nets.py")
        Path(directory, "steps.py").write_text(f"def activate(x):\n    return {operator}x.relu()")
    for directory, sign in (("a", 1), ("b", -1), ("a", 1)):
        model = load_model(Path("net.pth"), code=directory, arch="nets.Net").original_module
        assert torch.equal(model(IMAGES), sign * conv(IMAGES).relu())
        assert sys.modules["steps"] is caller_module


def test_run_is_stale_only_after_graph_changes(cli):
    conv = save_net("activate(y)", "from steps import activate")
    Path("steps.py").write_text("def activate(x):\n    return x.clamp(min=0)")
    baseline_path = export_model("net.pth", **NET_OPTIONS).path
    Path("net.py").write_text(Path("net.py").read_text().replace("y", "result") + "# a comment")
    assert export_model().written == []
    Path("steps.py").write_text("def activate(x):\n    return x.clamp(min=1)")
    with pytest.raises(UserError, match="have changed since"):
        gate(baseline_path)
    assert "were not timed" in cli("bench", "--seconds", 0, "--device", "cpu")
    torch.testing.assert_close(run_onnx(export_model().path, IMAGES), conv(IMAGES).clamp(min=1))


def test_run_is_not_stale_after_library_upgrade(detector, monkeypatch):
    export_model(detector.checkpoint_path)
    monkeypatch.setattr("ultralytics.__version__", "9.9.9")
    assert export_model().written == []


@pytest.mark.parametrize(
    "return_expression,output_names",
    [
        ("y, Detections(y + 1, y + 2), None", ["output0", "boxes", "scores"]),
        ("{'conv2d': y, 'aux': [y + 1, y + 2]}", ["conv2d", "aux", "aux.2"]),
        ("Pair(y, types.SimpleNamespace(a=y + 1, b=y + 2))", ["first", "second.a", "second.b"]),
    ],
)
def test_nested_outputs_are_exported_under_their_keys(return_expression, output_names):
    header = """
    import collections, dataclasses, types
    Pair = collections.namedtuple("Pair", "first second")
    Detections = dataclasses.make_dataclass("Detections", ["boxes", "scores"])
    """
    conv = save_net(return_expression, header)
    path = export_model("net.pth", **NET_OPTIONS).path
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert [output.name for output in session.get_outputs()] == output_names
    for offset, output in enumerate(session.run(output_names, {"images": IMAGES.numpy()})):
        torch.testing.assert_close(torch.from_numpy(output), conv(IMAGES) + offset)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_duplicate_input_and_scalar_outputs_are_exported(precision):
    save_net("{'a': y, 'b': y, 'input': x, 'count': 3}")
    graph = load_onnx_graph(export_model("net.pth", precision=precision, **NET_OPTIONS).path)
    assert [value.name for value in (*graph.inputs, *graph.outputs)] == ["images", "a", "b", "input", "count"]


def test_export_rejects_string_output():
    save_net("y, 'a label'")
    with pytest.raises(UserError, match="returns a str"):
        export_model("net.pth", **NET_OPTIONS)


def test_task_classify_rejects_feature_map_output():
    save_net("y")
    with pytest.raises(UserError, match=r"--task classify.*\[1, 4, 16, 16\]"):
        load_model(Path("net.pth"), task="classify", **NET_OPTIONS)


@pytest.mark.parametrize(
    "condition,counterexample",
    [
        ("x.shape[3] > 512", "width 528"),
        ("x.shape[2] > x.shape[3]", "height"),
        ("x.shape[2] == x.shape[3]", "height"),
        ("y.shape[2] % 256 == 0", "height 256"),
        ("x.shape[2] * x.shape[3] > 4e6", "width"),
    ],
)
def test_dynamic_export_rejects_branch_on_size_with_line(condition, counterexample):
    save_net(f"-y if {condition} else y")
    with pytest.raises(UserError, match=rf"(?s)branches on the input's shape.*{counterexample}.*net\.py:9"):
        export_model("net.pth", dynamic="size", **NET_OPTIONS | {"imgsz": 48})


def test_dynamic_export_accepts_only_multiples_of_stride():
    conv = save_net("-y if x.shape[2] % 2 else y")  # The height is always even.
    path = export_model("net.pth", dynamic="size", **NET_OPTIONS | {"imgsz": 64}).path
    images = torch.rand(1, 3, 96, 640)
    torch.testing.assert_close(run_onnx(path, images), conv(images))
    for size in ((65, 64), (64, 80), (32, 64)):
        with pytest.raises(Exception, match="must be multiples of 32, from 64"):
            run_onnx(path, torch.rand(1, 3, *size))
    assert onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["stride"] == "32"


def save_renormalized_classifier(classifier, mean, std):
    """Save `classifier` with the BN statistics of images that are normalized with `mean` and `std`."""
    model = torch.load(classifier.checkpoint_path, weights_only=False)["model"].train()
    images = (create_image_batch(generate_scenes(64, 32, seed=9)) - mean) / std
    with torch.no_grad():
        for _ in range(60):
            model(images)
    torch.save({"model": model.eval(), "imgsz": 32}, "best.pt")
    return "best.pt"


@pytest.mark.parametrize(
    "mean,std,expected_pattern",
    [(0.45, 0.225, "imagenet"), (0.5, 0.5, "0.5/0.5"), (0.3, 0.1, r"0\.[23]\d*/0\.[01]")],
)
def test_fuse_suggests_normalization_that_matches_bn_statistics(classifier, mean, std, expected_pattern):
    with pytest.raises(UserError, match=f"Add --normalize {expected_pattern}") as raised:
        fuse(save_renormalized_classifier(classifier, mean, std), data=classifier.data)
    suggestion = str(raised.value).partition("--normalize ")[2].partition(", ")[0]
    run = fuse("best.pt", data=classifier.data, normalize=suggestion)
    assert run.manifest.assumptions["normalization"] == f"{suggestion}, from --normalize"


def test_uint8_export_requires_confirmed_normalization(classifier, cli):
    output = cli("fuse", classifier.checkpoint_path)
    assert "Normalization: none, an unconfirmed guess" in output
    assert "Assumed channels: 3" in output
    assert "stride: 32" in output
    assert "only a guess" in cli("export", "--input", "uint8", code=2)
    assert "none, which matches the BN statistics" in cli("export", "--input", "uint8", "--data", classifier.data)


def save_repvit(activation_class):
    config = {"embed_dim": (16, 32), "depth": (2, 2), "num_classes": 7}
    model = initialize_batch_norms(timm.models.repvit.RepVit(act_layer=activation_class, **config))
    torch.save(model.state_dict(), "repvit.pth")
    return model


def test_repvit_activation_is_validated_against_bn_statistics():
    save_repvit(torch.nn.GELU)
    assert "GELU, which matches the BN statistics" in load_model(Path("repvit.pth")).assumptions["activation"]
    model = save_repvit(torch.nn.ReLU)
    with pytest.raises(UserError, match="--activation relu"):
        load_model(Path("repvit.pth"))
    torch.testing.assert_close(load_model(Path("repvit.pth"), activation="relu").original_module(IMAGES), model(IMAGES))


def test_export_succeeds_with_unwritable_home_directory(detector, monkeypatch):
    Path("file").touch()
    for variable in ("XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(variable, str(Path("file/home").absolute()))
    assert run_onnx(export_model(detector.checkpoint_path).path, torch.rand(1, 3, 64, 64)).isfinite().all()
