import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import fuse_module, save_images
from ultralytics import YOLO
from ultralytics.nn import tasks

from repvit_deploy import blocks, fuse
from repvit_deploy.blocks import C3k2, C3k2RepViT, C3k2RepViTParallel, RepViTBlock, register


@pytest.fixture(autouse=True)
def _register_blocks():
    register()


@pytest.mark.parametrize(
    "create_block",
    [
        lambda: RepViTBlock(4, kernel=5, expansion=1, se=True, depthwise=False),
        lambda: blocks.PaperRepViTBlock(4),
        lambda: blocks.Bottleneck(4, 6),
        lambda: blocks.C3(4, 8, 2),
        lambda: C3k2(4, 8, 2, kernel=1, shortcut=[True, False]),
        lambda: C3k2RepViT(4, 8, paper=True),
        lambda: C3k2RepViTParallel(4, 8, 2),
        lambda: blocks.RepViTC3k2(4, C3k2(4, 8)),
    ],
)
def test_block_fuses_every_batch_norm(create_block):
    assert fuse_module(create_block()).operator_counts["batch_norm"] == 0


def test_stage_concatenates_expected_channel_count():
    stages = C3k2RepViT(4, 8), C3k2RepViTParallel(4, 8, 5), blocks.C3(4, 8, 5), blocks.C2f(4, 8, 5)
    assert [stage.cv2.conv.in_channels for stage in stages] == [16, 12, 8, 28]


@pytest.mark.parametrize(
    "create_block,expected_message",
    [
        (lambda: C3k2RepViT(4, 7), "7 is odd"),
        (lambda: C3k2RepViTParallel(4, 8, stride=2), "stride must be 1"),
        (lambda: RepViTBlock(4, stride=2), "stride must be 1"),
        (lambda: RepViTBlock(4, 8), "channels must be equal"),
        (lambda: C3k2RepViT(4, 8, kernel=7), "3 or 5"),
        (lambda: C3k2(4, 8, kernel=4), "3 or 5"),
        (lambda: C3k2(4, 8, 2, shortcut=[True]), "1 shortcut flags"),
        (lambda: C3k2(4, 8, 0), "n must be"),
    ],
)
def test_block_rejects_invalid_argument_by_name(create_block, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        create_block()


@pytest.mark.parametrize(
    "name,layer_indices,channel_count",
    [
        ("n-repvit-a", [4, 6], 128),
        ("s-repvit-a-p345", [4, 6, 8], 256),
        ("l-repvit-a-p4", [6], 512),
        ("n-repvit-b", [4], 128),
    ],
)
def test_packaged_config_has_expected_stages(name, layer_indices, channel_count):
    model = YOLO(f"yolo26{name}.yaml").model.model
    assert [layer.i for layer in model if isinstance(layer, blocks.csp.CSP)] == layer_indices
    assert model[layer_indices[0]].cv2.conv.out_channels == channel_count
    assert len(model[layer_indices[0]].m) == (1 if name.endswith("b") else 2)


def test_scheme_c_preserves_layer_indices_of_unmodified_stock_model():
    stock = YOLO("yolo26n.yaml").model
    scheme_c = YOLO("yolo26n-repvit-c.yaml").model
    assert sum(weight.numel() for weight in stock.parameters()) == 2_572_280 and tasks.C3k2 is not C3k2
    assert isinstance(scheme_c.model[4].stage, tasks.C3k2)
    later_keys = [key for key in stock.state_dict() if int(key.split(".")[1]) > 6]
    assert later_keys and set(later_keys) <= set(scheme_c.state_dict())


def write_config(*rows):
    backbone = [[-1, 1, "Conv", [32, 3, 2]]] * 3 + list(rows)
    config = {
        "nc": 1,
        "depth_multiple": 0.5,
        "width_multiple": 0.5,
        "backbone": backbone,
        "head": [[[-1], 1, "Detect", ["nc"]]],
    }
    Path("custom.yaml").write_text(yaml.safe_dump(config))
    return "custom.yaml"


def test_custom_yaml_scales_block_width_and_depth():
    rows = (
        [-1, 6, "C3k2RepViT", [64, {"kernel": 5}]],
        [-1, 4, "RepViTBlock", [64]],
        [-1, 2, "repvit_deploy.C3k2", [128, 1]],
    )
    stage, repeated, last = YOLO(write_config(*rows)).model.model[3:6]
    assert (len(stage.m), stage.width, stage.m[0].mix.conv.kernel_size) == (3, 16, (5, 5))
    assert len(repeated) == 2 and type(last) is C3k2 and last.m[0].cv2.conv.kernel_size == (1, 1)
    with pytest.raises(ValueError, match=r"Layer 3: RepViTBlock: .* not 16 and 32"):
        YOLO(write_config([-1, 1, "RepViTBlock", [64]]))


def test_trained_checkpoint_resumes_without_register_and_fuses_without_code():
    Path("labels").mkdir()
    for image in save_images(Path("images"), 4).iterdir():
        Path("labels", f"{image.stem}.txt").write_text("0 0.5 0.5 0.4 0.4")
    Path("data.yaml").write_text("train: images\nval: images\nnames: [thing]")
    model = YOLO(write_config([-1, 2, "C3k2RepViT", [32]]))
    options = {"imgsz": 64, "batch": 2, "workers": 0, "plots": False, "amp": False, "device": "cpu"}
    model.train(data="data.yaml", epochs=2, save_period=1, project=str(Path.cwd()), name="out", **options)
    Path("out/weights/last.pt").unlink()
    resume_script = "from ultralytics import YOLO; YOLO('out/weights/epoch0.pt').train(resume=True)"
    assert subprocess.run([sys.executable, "-c", resume_script], check=False).returncode == 0
    assert isinstance(torch.load("out/weights/last.pt", weights_only=False)["model"].model[3], C3k2RepViT)
    assert fuse("out/weights/epoch0.pt").manifest.fuse.fused.batch_norm_count == 0
