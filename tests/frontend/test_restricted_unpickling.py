"""What a checkpoint's pickle can and cannot do without `--trust`."""

import inspect
import os
import pickle
import zipfile
from pathlib import Path

import dill
import fork_code
import numpy as np
import pytest
import timm
import torch
from einops.layers.torch import Rearrange, Reduce
from helpers import PickledCall, create_conv, create_tiny_classifier, create_tiny_yolo, load_model
from rich.text import Span
from torch import nn
from torch.nn.utils import prune

from repvit_deploy import UserError


def create_pruned_conv():
    with torch.no_grad():
        return prune.ln_structured(prune.l1_unstructured(create_conv(3, 4), "weight", 0.5), "weight", 0.25, 2, 0)


MODULE_FACTORIES = {
    "stored methods and hooks": fork_code.StatefulLayer,
    "timm features": lambda: timm.create_model("resnet10t", features_only=True, out_indices=(0,)),
    "timm feature hooks": lambda: timm.create_model("resnet10t", features_only=True, feature_cls="hook"),
    "einops": lambda: nn.Sequential(
        create_conv(3, 4), Rearrange("b c h w -> b c w h"), Reduce("b c h w -> b c h", "max")
    ),
    "pruning hooks": create_pruned_conv,
    "compiled layer": lambda: nn.Sequential(torch.compile(create_conv(3, 4), backend="eager"), nn.ReLU()),
    "pixel unshuffle stem": lambda: nn.Sequential(nn.PixelUnshuffle(2), create_conv(12, 4)),
}


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_restricted_load_preserves_module_outputs(name):
    model = MODULE_FACTORIES[name]().eval()
    images = torch.rand(1, 3, 32, 32)
    torch.save({"model": model, "imgsz": 32}, "model.pt")
    loaded = load_model(Path("model.pt"), code=fork_code.__file__)
    with torch.no_grad():
        result = model(images)
        expected = tuple(result) if isinstance(result, list) else (result,)
        torch.testing.assert_close(loaded.module(images), expected)
    graph, _ = loaded.capture_graph()
    assert len(graph.output_nodes) == len(expected)


def test_restricted_load_reads_fused_model_saved_with_dill():
    model = create_tiny_yolo(end2end=False).fuse(verbose=False)
    images = torch.rand(1, 3, 64, 64)
    torch.save({"model": model, "fitness": np.float64(1), "curve": np.ones(2)}, "model.pt", pickle_module=dill)
    torch.testing.assert_close(load_model(Path("model.pt")).module(images)[0], model(images)[0])


@pytest.mark.parametrize(
    "payload,expected_message",
    [
        (PickledCall(os.mkdir, "executed"), "mkdir"),
        (PickledCall(eval, "open('executed', 'w')"), "eval"),
        (PickledCall(torch.save, 1, "executed"), "save"),
        (PickledCall(getattr, nn.ReLU(), "__class__"), "getattr"),
        (PickledCall(nn.Linear, 2, 2), "calls Linear"),
    ],
)
@pytest.mark.parametrize("is_zip_format", [True, False])
def test_forbidden_call_is_reported_and_not_executed(cli, payload, expected_message, is_zip_format):
    torch.save({"model": nn.ReLU(), "extra": payload}, "bad.pt", _use_new_zipfile_serialization=is_zip_format)
    assert expected_message in cli("fuse", "bad.pt", code=2)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    "create_payload",
    [
        lambda: PickledCall(fork_code.double_output, 0, 0, 1),
        lambda: PickledCall(fork_code.Settings, 1),
        lambda: PickledCall(fork_code.StatefulLayer().compute_gate, torch.ones(1, 1, 1, 1)),
        lambda: PickledCall(fork_code.StatefulLayer().stored_partial, torch.ones(1)),
        lambda: PickledCall(dill._dill._load_type, "FunctionType"),
        lambda: PickledCall(getattr, fork_code.StatefulLayer(), "load_state_dict"),
    ],
)
def test_pickle_cannot_call_user_code(create_payload):
    torch.save({"model": create_conv(3, 4), "extra": create_payload()}, "bad.pt")
    with pytest.raises(UserError, match="cannot be read"):
        load_model(Path("bad.pt"), code=fork_code.__file__)


class MarkerLayer(nn.Module):
    def forward(self, *_):
        Path("executed").touch()


@pytest.mark.parametrize("get_callable", [lambda layer: layer, lambda layer: layer.forward])
def test_pickle_cannot_call_layer_or_forward(cli, get_callable):
    Path("marker.py").write_text(f"from pathlib import Path\nfrom torch import nn\n{inspect.getsource(MarkerLayer)}")
    payload = PickledCall(torch._tensor._rebuild_from_type_v2, get_callable(MarkerLayer()), torch.Tensor, (), {})
    torch.save({"model": create_tiny_classifier(), "extra": payload}, "bad.pt")
    assert "not callable" in cli("fuse", "bad.pt", "--code", "marker.py", code=2)
    assert not Path("executed").exists()


def test_referenced_module_is_not_imported(cli, monkeypatch):
    Path("untrusted.py").write_text("open('executed', 'w')")
    monkeypatch.syspath_prepend(".")
    with zipfile.ZipFile("bad.pt", "w") as archive:
        archive.writestr("bad/data.pkl", pickle.PROTO + b"\x02cuntrusted\nThing\n.")
    assert "untrusted.Thing" in cli("fuse", "bad.pt", code=2)
    assert not Path("executed").exists()


def test_protocol_4_reports_forbidden_globals(cli):
    Path("bad.pt").write_bytes(pickle.dumps([PickledCall(os.getpid), PickledCall(os.mkdir, "executed")], protocol=4))
    assert f"{os.name}.mkdir" in cli("fuse", "bad.pt", code=2)
    assert not Path("executed").exists()


def test_protocol_4_requires_trust_in_every_command(cli):
    torch.save(create_tiny_classifier(), "model.pt", pickle_protocol=4)
    assert "protocol 4" in cli("fuse", "model.pt", code=2)
    cli("fuse", "model.pt", "--trust", "--imgsz", 32)
    assert "--trust" in cli("export", code=2)


def test_class_of_installed_library_requires_trust_and_not_code():
    torch.save({"model": create_conv(3, 4), "extra": Span(0, 1, "")}, "model.pt")
    with pytest.raises(UserError, match="--trust") as raised:
        load_model(Path("model.pt"))
    assert "--code" not in str(raised.value)
    assert isinstance(load_model(Path("model.pt"), trust=True).original_module, nn.Conv2d)


@pytest.mark.parametrize("key_count,exit_code", [(1, 0), (2, 2)])
def test_checkpoint_key_is_not_printed_as_ci_command(cli, key_count, exit_code):
    keys = ["a\n::warning::injected", "##[error]injected"][:key_count]
    torch.save(dict.fromkeys(keys, create_tiny_classifier()), "best.pt")
    output = cli("fuse", "best.pt", "--imgsz", 32, code=exit_code)
    assert "injected" in output
    assert "##[" not in output
    assert not any(line.strip().startswith("::") for line in output.split("\n"))
