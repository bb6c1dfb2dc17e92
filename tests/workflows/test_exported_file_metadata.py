import json
from pathlib import Path

import onnx
import pytest

from repvit_deploy import export_model


def read_json(path):
    return json.loads(Path(path).read_text())


def test_onnx_file_embeds_json_metadata_and_uses_lowest_ir_version(detector, cli):
    output = cli("export", detector.checkpoint_path, "-o", "run")
    model = onnx.load("run/model.onnx")
    metadata = json.loads({entry.key: entry.value for entry in model.metadata_props}["repvit_deploy"])
    assert model.ir_version == 8
    assert metadata["class_names"] == ["disc", "square", "ring"]
    assert metadata["checkpoint_sha256"] == read_json("run/manifest.json")["checkpoint"]["sha256"]
    assert metadata["resize"]["pad_value"] == 114
    assert metadata["nms"]["in_graph"] is False
    (output_metadata,) = metadata["outputs"]
    assert output_metadata["shape"] == [1, 7, 80]
    assert output_metadata["columns"][3:5] == ["height", "score of disc"]
    assert "pad with 114" in output
    assert "Ship run/model.onnx\n" in output
    assert "not the head that YOLO().predict uses" in cli("export", "run", "--head", "nms-free")


def test_sidecar_metadata_is_renamed_with_its_engine(detector):
    pytest.importorskip("tensorrt_rtx")
    export_model(detector.checkpoint_path, trt=True, out="run")
    renamed_files = export_model("run", trt=True, nms=True).renamed_files
    previous_engine_name = renamed_files["model.fp16.engine"]
    assert renamed_files["model.fp16.engine.json"] == f"{previous_engine_name}.json"
    assert read_json(f"run/{previous_engine_name}.json")["head"] == "raw"
    assert read_json("run/model.fp16.engine.json")["head"] == "nms"
