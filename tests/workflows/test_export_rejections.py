"""Each check receives a finite, plausible, wrong result. The correct result passes with the same budget."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import (
    CUSTOM_MODEL_SOURCE,
    INT8_MARKER,
    corrupt_onnx_outputs,
    create_box_shift,
    run_onnx,
    save_custom_model,
)

from repvit_deploy import CheckFailed, export_model, fuse
from repvit_deploy.frontend.graph.graph import get_constant
from repvit_deploy.workflows.export import fp16, fused_program, onnx_export


def get_int8_report(run):
    return run.manifest.artifacts["model.int8.onnx"].onnx.int8


def parse_lost_points(error_info, metric):
    return float(re.search(rf"loses ([\d.]+) points of {metric}", str(error_info.value))[1])


@pytest.mark.parametrize("labelled,metric", [(True, "mAP50-95"), (False, "agreement with FP32's detections")])
def test_export_rejects_int8_with_shifted_boxes(detector, monkeypatch, labelled, metric):
    options = {"precision": "int8", "data": detector.data if labelled else detector.images}
    accuracy = get_int8_report(export_model(detector.checkpoint_path, out="correct", **options)).accuracy
    assert accuracy.metric == metric and accuracy.reference > 70 and accuracy.drop <= 1
    corrupt_onnx_outputs(monkeypatch, INT8_MARKER, create_box_shift(1.0))
    with pytest.raises(CheckFailed) as error_info:
        export_model(detector.checkpoint_path, out="wrong", **options)
    assert parse_lost_points(error_info, metric) > 5 and not Path("wrong").exists()


def test_export_rejects_int8_that_changes_3_percent_of_classes(classifier, monkeypatch):
    options = {"precision": "int8", "data": classifier.data, "task": "classify"}
    assert get_int8_report(export_model(classifier.checkpoint_path, out="correct", **options)).accuracy.drop <= 1

    def change_classes(outputs):
        """One image in about 30, which is too few for the scores to drift out of their budget."""
        return [np.roll(outputs[0], 1, axis=1)] if int(abs(outputs[0].sum()) * 1e4) % 30 == 0 else outputs

    corrupt_onnx_outputs(monkeypatch, INT8_MARKER, change_classes)
    with pytest.raises(CheckFailed) as error_info:
        export_model(classifier.checkpoint_path, out="wrong", **options)
    assert parse_lost_points(error_info, "agreement with FP32's top-1") > 1


@pytest.mark.slow
def test_hard_swish_is_used_only_within_the_budget(detector, monkeypatch):
    options = {"precision": "int8", "target": "openvino", "data": detector.data, "max_drop": 3}
    assert get_int8_report(export_model(detector.checkpoint_path, out="correct", **options)).hard_swish_layers
    corrupt_onnx_outputs(monkeypatch, b"HardSwish", create_box_shift(1.0), "openvino")
    report = get_int8_report(export_model(detector.checkpoint_path, out="wrong", **options))
    assert report.hard_swish_layers == [] and report.accuracy.drop <= 3


def test_export_rejects_fp16_with_5_percent_relative_error(classifier, monkeypatch):
    original_function = fp16.convert_to_fp16

    def inject_error(*arguments):
        model = original_function(*arguments)
        for value in next(node for node in model.graph if node.op_type == "Gemm").inputs[1:]:
            value.const_value = ir.tensor(value.const_value.numpy() * np.float16(1.05), name=value.name)
        return model

    export_model(classifier.checkpoint_path, precision="fp16", out="correct")
    monkeypatch.setattr(fp16, "convert_to_fp16", inject_error)
    with pytest.raises(CheckFailed, match=r"relative error 0\.05"):
        export_model(classifier.checkpoint_path, precision="fp16", out="wrong")


def test_export_verifies_the_serialized_bytes(checkpoint, monkeypatch):
    original_function = onnx_export.finalize_model

    def inject_error(*arguments):
        model = onnx.load_from_string(original_function(*arguments))
        weight = next(initializer for initializer in model.graph.initializer if len(initializer.dims) == 2)
        weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(1.01)).tobytes()
        return model.SerializeToString()

    monkeypatch.setattr(onnx_export, "finalize_model", inject_error)
    with pytest.raises(CheckFailed, match=r"model\.onnx on onnxruntime"):
        export_model(checkpoint)
    assert not Path("deploy").exists()


def test_fuse_rejects_corrupted_program(checkpoint, monkeypatch):
    original_function = fused_program.serialize_program

    def inject_error(graph, spec):
        [get_constant(node) for node in graph.nodes if node.op == "get_attr"][-2].mul_(1.01)
        return original_function(graph, spec)

    monkeypatch.setattr(fused_program, "serialize_program", inject_error)
    with pytest.raises(CheckFailed, match=r"fused\.pt2"):
        fuse(checkpoint)
    assert not Path("deploy").exists()


def test_edited_code_is_exported_again():
    model, images = save_custom_model("own.pt"), torch.rand(1, 3, 16, 16)
    export_model("own.pt", code="model.py", imgsz=16)
    Path("model.py").write_text(CUSTOM_MODEL_SOURCE.replace("return self", "return -self"))
    torch.testing.assert_close(run_onnx(export_model().path, images), -model(images))
