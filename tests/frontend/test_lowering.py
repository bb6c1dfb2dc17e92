"""Each optimization that uses a private torch interface is active, matches the public path, and falls back to it."""

import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from helpers import (
    LambdaModule,
    count_onnx_operators,
    create_bn,
    create_conv,
    create_tiny_yolo,
    randomize_batch_norms,
    run_onnx,
    save_yolo,
)
from torch import nn
from torch.nn import functional as F

from repvit_deploy import UserError, export_model
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.frontend import torch_internals
from repvit_deploy.frontend.checkpoint.model import LoadedModel
from repvit_deploy.frontend.graph import shape_guards
from repvit_deploy.frontend.graph.counts import get_operator_name
from repvit_deploy.frontend.lowering import program, translation
from repvit_deploy.frontend.lowering.export_diagnostics import diagnose_export_failure
from repvit_deploy.frontend.lowering.onnx_lowering import lower_to_onnx, simplify_onnx
from repvit_deploy.onnx_passes.editor import serialize_model

SPEC = ModelSpec("other", (8, 8), 2, 4, 2, 4)
INPUT_SHAPE = (2, 4, 8, 8)
REGISTRY_MODULE = "torch.onnx._internal.exporter._registration"


def create_model(forward=lambda model, x: model.conv(x).relu()):
    layers = {"conv": create_conv(), "bn": create_bn(), "linear": nn.Linear(8, 3)}
    return randomize_batch_norms(LambdaModule(forward, transposed_conv=nn.ConvTranspose2d(4, 4, 2, 2), **layers))


def capture_model(model, dynamic_axes=()):
    return LoadedModel(model, SPEC).capture_graph(dynamic_axes)[0]


def write_onnx(graph, path):
    Path(path).write_bytes(serialize_model(simplify_onnx(lower_to_onnx(graph, SPEC, ()))))
    return path


def record_calls(monkeypatch, module, function_name):
    """Return a list that receives the positional arguments of each call to `function_name` of `module`."""
    calls = []
    function = getattr(module, function_name)

    def record_call(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    monkeypatch.setattr(module, function_name, record_call)
    return calls


@pytest.mark.parametrize(
    "forward,is_direct",
    [
        (lambda model, x: torch.cat(model.conv(x).split(2, 1)[::-1], 1), True),
        (lambda model, x: torch.cat(x.split([1, 3], 1)[::-1], 1)[:, 1:, ::2], True),
        (lambda model, x: (2 * x + 1 - x / 4).sigmoid() - 3, True),
        (lambda model, x: torch.add(x, x.relu(), alpha=2), True),
        (lambda model, x: F.gelu(x) * F.silu(x) * F.hardswish(x) * F.hardsigmoid(x) * F.leaky_relu(x), True),
        (lambda model, x: x * x.mean((2, 3), keepdim=True) + x.mean(), True),
        (
            lambda model, x: (x.flatten(2) @ x.flatten(2).transpose(1, 2)).softmax(-1).unsqueeze(0).permute(0, 2, 1, 3),
            True,
        ),
        (lambda model, x: F.interpolate(F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 2), scale_factor=2), True),
        (lambda model, x: model.linear(x), True),
        (lambda model, x: model.linear(model.transposed_conv(model.bn(x)).reshape(2, -1, 8)), False),
    ],
)
def test_direct_translation_matches_public_exporter(forward, is_direct, monkeypatch):
    model = create_model(forward)
    graph = capture_model(model)
    exporter_calls = record_calls(monkeypatch, torch.onnx, "export")
    default_path = write_onnx(graph, "default.onnx")
    assert len(exporter_calls) == (0 if is_direct else 1)
    monkeypatch.setattr(translation, "translate_directly", lambda _: None)
    assert count_onnx_operators(default_path) == count_onnx_operators(write_onnx(graph, "public.onnx"))
    images = torch.randn(INPUT_SHAPE)
    torch.testing.assert_close(run_onnx(default_path, images), model(images))


def test_yolo_export_needs_neither_retracing_nor_public_exporter(monkeypatch):
    monkeypatch.setattr(torch.onnx, "export", None)
    monkeypatch.setattr(program, "trace_module", None)
    assert "Conv" in count_onnx_operators(export_model(save_yolo(create_tiny_yolo())).path)


def test_every_direct_operator_has_a_translation():
    registry = torch_internals._create_onnx_registry()
    for packet in translation._DIRECT_OPERATORS:
        assert any(registry.is_registered(getattr(packet, overload)) for overload in packet.overloads()), packet


def remove_registry_module(monkeypatch):
    monkeypatch.setitem(sys.modules, REGISTRY_MODULE, None)


def add_required_registry_parameter(monkeypatch):
    registry_class = import_module(REGISTRY_MODULE).ONNXRegistry
    create_registry = registry_class.from_torchlib
    replacement = staticmethod(lambda opset_version: create_registry(opset_version=opset_version))
    monkeypatch.setattr(registry_class, "from_torchlib", replacement)


@pytest.mark.parametrize("change_interface", [remove_registry_module, add_required_registry_parameter])
def test_translation_uses_public_exporter_if_private_interface_changes(change_interface, monkeypatch):
    model = create_model()
    graph = capture_model(model)
    import_module("torch.onnx._internal.exporter._compat")  # the public exporter must not be affected by the change
    uncached_function = torch_internals._create_onnx_registry.__wrapped__
    monkeypatch.setattr(torch_internals, "_create_onnx_registry", uncached_function)
    change_interface(monkeypatch)
    exporter_calls = record_calls(monkeypatch, torch.onnx, "export")
    images = torch.randn(INPUT_SHAPE)
    torch.testing.assert_close(run_onnx(write_onnx(graph, "public.onnx"), images), model(images))
    assert len(exporter_calls) == 1


@pytest.mark.parametrize("is_interface_changed", [False, True])
@pytest.mark.parametrize(
    "forward", [lambda model, x: model.conv(x), lambda model, x: (model.conv(x), x.relu())], ids=["tensor", "tuple"]
)
def test_program_is_retraced_only_if_private_interface_changes(forward, is_interface_changed, monkeypatch):
    model = create_model(forward)
    graph = capture_model(model)
    trace_calls = record_calls(monkeypatch, program, "trace_module")
    if is_interface_changed:
        monkeypatch.setattr(torch.export, "ModuleCallSignature", lambda: None)
    content = program.serialize_program(graph, SPEC)
    assert len(trace_calls) == int(is_interface_changed)
    images = torch.randn(INPUT_SHAPE)
    torch.testing.assert_close(program.deserialize_program(content)(images), model(images))


def test_shape_guards_are_checked_without_private_printer(monkeypatch):
    monkeypatch.setattr(shape_guards, "compile_shape_guard", lambda _: None)
    capture_model(create_model(lambda model, x: -x if x.shape[3] > 1 else x), ("size",))
    with pytest.raises(UserError, match="wrong at width 514"):
        capture_model(create_model(lambda model, x: -x if x.shape[3] > 512 else x), ("size",))


def test_dynamic_capture_is_rejected_if_shape_guards_cannot_be_read(monkeypatch):
    monkeypatch.setattr(torch_internals, "get_fake_mode", lambda _: object())
    with pytest.raises(UserError, match="--dynamic batch cannot be verified"):
        capture_model(create_model(), ("batch",))


def test_export_diagnostics_name_first_failing_operator_and_its_source_line():
    def forward(model, x):
        x = model.conv(x).relu()
        x = x.cumsum(1)  # the failing line
        return x.sin().cumsum(2)

    def is_exportable(graph):
        return "cumsum" not in map(get_operator_name, graph.nodes)

    model = create_model(forward)
    batch = torch.randn(INPUT_SHAPE).numpy()
    arguments = (LoadedModel(model, SPEC), capture_model(model), ("batch",), batch, is_exportable)
    error = diagnose_export_failure(*arguments, cause="The cause.", progress=lambda _: None)
    summary, source_line, cause = str(error).splitlines()
    assert summary == "cumsum in the layer (top level) cannot be exported to ONNX with --dynamic batch."
    assert source_line.startswith(__file__) and source_line.endswith("# the failing line")
    assert cause == "The cause."
