"""The wrapping of a plain ONNX file for a GPU. The graphs run on onnxruntime's CPU provider, behind the fakes."""

from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest
from fakes import clear_hardware_caches, install_fake_cuda, install_fake_nvidia_smi

from repvit_deploy import Predictor
from repvit_deploy.backends.registry import get_reference_backend
from repvit_deploy.core.spec import Preprocessing
from repvit_deploy.inference import offloading
from repvit_deploy.inference.model_inspection import inspect_model_file
from repvit_deploy.onnx_passes.offloading import add_anchor_selection, add_uint8_input

CLASS_COUNT = 60
# A 1x1 conv gives each pixel a box and scores, so equal pixels tie. 64 x 64 anchors are above the selection's minimum.
MODEL_TEXT = """<ir_version: 8, opset_import: ["": {opset}]>
detector (float[{batch}, 3, 64, 64] images) => (float[{batch}, 64, 4096] output0) {{
    logits = Conv(images, weight, bias)
    values = Sigmoid(logits)
    flat_values = Reshape(values, shape)
    output0 = Mul(flat_values, scale)
}}"""


@pytest.fixture(autouse=True, params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def cuda_provider(request, monkeypatch, tmp_path):
    clear_hardware_caches()
    if request.param == "fake":
        install_fake_nvidia_smi(monkeypatch, tmp_path)
        install_fake_cuda(monkeypatch)
    elif problem := get_reference_backend().find_gpu_problem():
        pytest.skip(problem)
    yield
    clear_hardware_caches()


def save_detector(path, batch=1, opset=18):
    model = onnx.parser.parse_model(MODEL_TEXT.format(batch=batch, opset=opset))
    weight = np.random.default_rng(0).normal(size=(64, 3, 1, 1))
    weight[4:] = np.abs(weight[4:])  # only bright pixels are confident
    bias = np.r_[np.zeros(4), -0.8 * weight[4:].sum(axis=(1, 2, 3)) - 1.2]
    scale = np.r_[64, 64, 16, 16, np.ones(CLASS_COUNT)][:, None]
    tensors = {"weight": np.float32(weight), "bias": np.float32(bias), "scale": np.float32(scale)}
    for name, values in (tensors | {"shape": np.array([0, 64, -1])}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    names = {index: f"class {index}" for index in range(CLASS_COUNT)}
    onnx.helper.set_model_props(model, {"task": "detect", "names": str(names), "imgsz": "[64, 64]"})
    onnx.save(model, path)
    return path


def create_frame(seed, bright_row_count):
    random = np.random.default_rng(seed)
    frame = random.integers(100, size=(48, 64, 3), dtype=np.uint8)
    frame[:bright_row_count] = random.choice([215, 235, 255], size=(bright_row_count, 64, 3))
    return frame


def assert_matches_cpu(predictor, model_file, frames):
    expected_predictions = Predictor(model_file.model_copy(update={"device": "cpu"})).predict_batch(frames)
    for actual, expected in zip(predictor.predict_batch(frames), expected_predictions, strict=True):
        assert len(expected) > 0
        np.testing.assert_array_equal(actual.class_ids, expected.class_ids)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)


@pytest.mark.parametrize("batch,opset,expected_limit", [(1, 18, 1024), (2, 18, 1024), ("N", 18, 1024), (1, 13, None)])
def test_wrapped_file_gives_the_cpu_predictions(tmp_path, monkeypatch, batch, opset, expected_limit):
    model_file = inspect_model_file(save_detector(tmp_path / "model.onnx", batch, opset), "cuda")
    predictor = Predictor(model_file)
    offloaded_model = predictor.pipeline.offloaded_model
    assert (offloaded_model.spec.channel_order, offloaded_model.anchor_limit) == ("bgr", expected_limit)
    assert offloaded_model.runner.uses_cuda_graph is True
    predictor.pipeline.runner.close()  # so the predictions cannot come from the plain file
    assert_matches_cpu(predictor, model_file, [create_frame(seed, 2) for seed in range(3)])


def test_wrapped_file_applies_the_mean_and_std(tmp_path):
    model_file = inspect_model_file(save_detector(tmp_path / "model.onnx"), "cuda")
    preprocessing = Preprocessing("letterbox", mean=(0.1, 0.0, 0.2), std=(0.9, 1.0, 0.7))
    model_file = model_file.model_copy(update={"spec": replace(model_file.spec, preprocessing=preprocessing)})
    predictor = Predictor(model_file)
    predictor.pipeline.runner.close()
    assert_matches_cpu(predictor, model_file, [create_frame(0, 2)])


def test_frame_with_more_confident_anchors_than_the_limit_loses_no_detection(tmp_path):
    model_file = inspect_model_file(save_detector(tmp_path / "model.onnx"), "cuda")
    predictor = Predictor(model_file)
    frames = [create_frame(seed, row_count) for seed, row_count in enumerate([2, 48, 48, 48, 2, 2, 2])]
    frames[1][:24] = 255  # more than the limit have the best score, and NMS reduces them to one box
    assert_matches_cpu(predictor, model_file, frames)
    predictor.pipeline.runner.close()  # the wrapped model is in use again
    assert_matches_cpu(predictor, model_file, frames[:1])


@pytest.mark.parametrize(
    "pass_name,faulty_pass",
    [
        ("add_uint8_input", lambda model, preprocessing, _: add_uint8_input(model, preprocessing, 1)),
        ("add_uint8_input", lambda model, _, count: add_uint8_input(model, Preprocessing(mean=(0.02,)), count)),
        ("add_anchor_selection", lambda model, _, count: add_anchor_selection(model, 1, count)),
    ],
    ids=["does not load", "wrong mean", "ranks by one class"],
)
def test_faulty_wrapper_is_rejected(tmp_path, monkeypatch, pass_name, faulty_pass):
    monkeypatch.setattr(offloading, pass_name, faulty_pass)
    model_file = inspect_model_file(save_detector(tmp_path / "model.onnx"), "cuda")
    predictor = Predictor(model_file)
    assert predictor.pipeline.offloaded_model is None
    assert_matches_cpu(predictor, model_file, [create_frame(0, 2)])
