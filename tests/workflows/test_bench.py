"""The rows that `bench` selects."""

from pathlib import Path

import onnx
from helpers import create_tiny_yolo, save_yolo

from repvit_deploy import bench


def test_bench_times_unused_head_separately_and_writes_nothing():
    rows = bench(save_yolo(create_tiny_yolo()), seconds=0, device="cpu").rows
    assert [row.name for row in rows] == ["train-mode", "unused head removed", "fused", "ONNX (not saved)"]
    assert [row.runtime for row in rows] == ["torch", "torch", "torch", "onnxruntime"]
    for row in rows:
        assert row.median_ms <= row.p90_ms <= row.p99_ms
        assert row.speedup.low <= row.speedup.value <= row.speedup.high
        assert row.cuda_graph is None
    assert not Path("deploy").exists()


def test_bench_finds_image_among_several_inputs():
    text = """<ir_version: 8, opset_import: ["": 18]>
    g (float[n, 2] size, float[n, 1, 1, 1] gain, float[n, 3, h, w] x) => (float[n, 3, h, w] y) {y = Mul(x, gain)}"""
    onnx.save(onnx.parser.parse_model(text), "a.onnx")
    assert bench("a.onnx", imgsz=48, seconds=0, device="cpu").rows[0].shape == (1, 3, 48, 48)
