"""Triton model repositories. No server runs here: each config.pbtxt is parsed with Triton's schema."""

import ast
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from google.protobuf import text_format
from helpers import load_onnx_graph, read_files

from repvit_deploy import UserError, export_model
from repvit_deploy.backends.onnxruntime.runner import OrtRunner

# What release 0.2.0 wrote for the `checkpoint` fixture.
LEGACY_CONFIG = """name: "tiny"
platform: "onnxruntime_onnx"
max_batch_size: 0
input {
  name: "images"
  data_type: TYPE_FP32
  dims: [1, 3, 32, 32]
}
output {
  name: "output0"
  data_type: TYPE_FP32
  dims: [1, 5]
}
"""


@pytest.fixture(autouse=True)
def schema():
    return pytest.importorskip("tritonclient.grpc.model_config_pb2")


@pytest.fixture
def read_config(schema):
    return lambda directory: text_format.Parse(Path(directory, "config.pbtxt").read_text(), schema.ModelConfig())


@pytest.mark.parametrize(
    "options", [{}, {"dynamic": "batch,size"}, {"dynamic": "batch", "frame": "90x160", "nms": True}]
)
def test_config_matches_the_model(detector, schema, read_config, options):
    version = export_model(detector.checkpoint_path, triton="models", **options).triton_version
    config = read_config("models/detector")
    session = OrtRunner(version / "model.onnx").session
    is_batched = "dynamic" in options
    assert (config.name, config.platform, version.name) == ("detector", "onnxruntime_onnx", "1")
    assert (config.max_batch_size > 1) == config.HasField("dynamic_batching") == is_batched
    data_types = {"tensor(float)": schema.TYPE_FP32, "tensor(uint8)": schema.TYPE_UINT8}
    tensors = [*session.get_inputs(), *session.get_outputs()]
    for entry, tensor in zip([*config.input, *config.output], tensors, strict=True):
        assert (entry.name, entry.data_type) == (tensor.name, data_types[tensor.type])
        assert [-1] * is_batched + list(entry.dims) == [size if isinstance(size, int) else -1 for size in tensor.shape]
    assert Path("models/detector", config.output[0].label_filename).read_text() == "disc\nsquare\nring\n"
    (accelerator,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (accelerator.name, dict(accelerator.parameters)) == ("cuda", {"use_tf32": "0"})
    metadata = ast.literal_eval(config.parameters["metadata"].string_value)
    assert (metadata["task"], metadata["names"]) == ("detect", {0: "disc", 1: "square", 2: "ring"})
    assert metadata["args"]["nms"] == ("nms" in options)


def test_yolo_predicts_through_the_config_as_from_the_file(detector, read_config, monkeypatch):
    """Ultralytics' Triton client runs against a fake connection, which serves the repository."""
    from google.protobuf.json_format import MessageToDict
    from tritonclient import grpc
    from ultralytics import YOLO
    from ultralytics.nn.backends import triton

    run = export_model(detector.checkpoint_path, triton="models")
    runner = OrtRunner(run.triton_version / "model.onnx")

    class FakeClient:
        def __init__(self, **options):
            self.outputs = []

        def get_model_config(self, name, as_json):
            return {"config": MessageToDict(read_config(f"models/{name}"), preserving_proto_field_name=True)}

        def infer(self, model_name, inputs, outputs):
            self.outputs = runner(np.frombuffer(inputs[0]._get_content(), np.float32).reshape(inputs[0].shape()))
            return self

        def as_numpy(self, name):
            return self.outputs[0]

    monkeypatch.setattr(grpc, "InferenceServerClient", FakeClient)
    monkeypatch.setattr(triton, "check_requirements", lambda *_: True)
    image_path = sorted(Path(detector.images).rglob("*.png"))[0]
    (actual,) = YOLO("grpc://fake.invalid/detector", task="detect").predict(image_path, imgsz=64)
    (expected,) = YOLO(run.path).predict(image_path, imgsz=64)
    assert actual.names == expected.names
    assert len(actual.boxes) > 0
    np.testing.assert_allclose(actual.boxes.data, expected.boxes.data, atol=0.01)


@pytest.mark.parametrize(
    "output_type,body,expected_batch_size,expected_dims",
    [
        ("float[N, 192]", "y = Flatten(x)", 8, [192]),
        ("float[M, 8]", "y = Flatten<axis = 3>(x)", 0, [-1, 8]),
        ("float[N]", "y = ReduceMax<axes = [1, 2, 3], keepdims = 0>(x)", 8, [1]),
    ],
)
def test_batching_requires_the_batch_as_first_output_axis(
    read_config, output_type, body, expected_batch_size, expected_dims
):
    text = f'<ir_version: 8, opset_import: ["": 17]> net (float[N, 3, 8, 8] x) => ({output_type} y) {{{body}}}'
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    export_model("net.onnx", triton="models")
    config = read_config("models/net")
    assert (config.max_batch_size, list(config.output[0].dims)) == (expected_batch_size, expected_dims)
    assert len(config.input[0].dims) == (3 if expected_batch_size else 4)


@pytest.mark.parametrize("target,expected_accelerators", [("ort", []), ("openvino", ["openvino"])])
def test_int8_file_is_served_by_its_target_on_the_cpu(classifier, schema, read_config, target, expected_accelerators):
    options = {"precision": "int8", "data": classifier.data, "triton": "models", "triton_name": "net"}
    export_model(classifier.checkpoint_path, target=target, **options)
    config = read_config("models/net")
    accelerators = config.optimization.execution_accelerators.cpu_execution_accelerator
    assert [accelerator.name for accelerator in accelerators] == expected_accelerators
    assert [group.kind for group in config.instance_group] == [schema.ModelInstanceGroup.KIND_CPU]


def test_int8_file_for_tensorrt_is_rejected_without_an_engine(classifier):
    with pytest.raises(UserError, match="Add --trt"):
        export_model(classifier.checkpoint_path, target="trt", precision="int8", data=classifier.data, triton="models")
    assert read_files() == {}


def test_later_export_adds_a_version_and_preserves_an_edited_config(checkpoint, trt, cli, read_config):
    cli("export", checkpoint, "--triton", "models")
    first_version_files = read_files("models/tiny/1")
    config_path = Path("models/tiny/config.pbtxt")
    edited_config = f"{config_path.read_text()}instance_group {{ count: 2 }}\n"
    config_path.write_text(edited_config)
    cli("export", checkpoint, "--triton", "models", "--precision", "fp16")
    engine_options = "--trt", "--dynamic", "batch", "--max-shape", "4x32x32", "--triton", "models"
    assert "has been edited" in cli("export", checkpoint, *engine_options, code=2)
    assert config_path.read_text() == edited_config
    config_path.unlink()
    cli("export", checkpoint, *engine_options)
    config = read_config("models/tiny")
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 4)
    assert read_files("models/tiny/1") == first_version_files
    assert load_onnx_graph("models/tiny/2/model.onnx")
    assert Path("models/tiny/3/model.plan").read_bytes() == trt.built_engines[-1]


@pytest.mark.parametrize("user_edit", ["", "instance_group { count: 2 }\n"])
def test_repository_from_release_0_2_0_accepts_new_versions(checkpoint, user_edit):
    Path("models/tiny/1").mkdir(parents=True)
    Path("models/tiny/1/config.pbtxt").write_text(LEGACY_CONFIG)
    config_path = Path("models/tiny/config.pbtxt")
    config_path.write_text(LEGACY_CONFIG + user_edit)
    run = export_model(checkpoint, triton="models")
    assert run.triton_version.name == "2"
    assert any(str(config_path) in note for note in run.notes)
    assert export_model(checkpoint, triton="models").triton_version.name == "3"
    if user_edit:
        assert config_path.read_text() == LEGACY_CONFIG + user_edit
    else:
        assert "use_tf32" in config_path.read_text()
