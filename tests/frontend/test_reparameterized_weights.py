"""State dicts that were saved after reparameterization."""

import re
import runpy
from pathlib import Path

import pytest
import timm
import torch
from helpers import load_model, randomize_batch_norms
from timm.utils import reparameterize_model

from repvit_deploy import UserError

USER_CODE = """
import torch
from torch import nn

class Block(nn.Sequential):
    def fuse(self):
        return torch.nn.utils.fuse_conv_bn_eval(*self)

class CachingBlock(nn.Conv2d):
    def reparameterize(self):
        self.gain = self.bias.detach().sum()
        self.bias = None

def create_model():
    return nn.Sequential(Block(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), nn.ReLU())

def create_caching_model():
    return nn.Sequential(CachingBlock(3, 4, 3))
"""


def create_repvit(**options):
    return randomize_batch_norms(timm.models.repvit.RepVit(embed_dim=(16, 32), depth=(2, 3), num_classes=7, **options))


def convert_to_official_layout(state_dict, block_prefixes):
    """Rename the keys of a reparameterized timm RepViT. `block_prefixes` are its blocks in the order of execution."""
    patterns = {r"stem\.conv1": "features.0.0", r"stem\.conv2": "features.0.2", "^head": "classifier"}
    for index, prefix in enumerate(block_prefixes, 1):
        for timm_name, official_name in (
            ("(token_mixer|spatial_downsample)", "token_mixer.0"),
            ("se", "token_mixer.1"),
            ("channel_downsample", "token_mixer.2"),
            ("(channel_mixer|ffn).conv1", "channel_mixer.m.0"),
            ("(channel_mixer|ffn).conv2", "channel_mixer.m.2"),
        ):
            patterns[f"{prefix}.{timm_name}"] = f"features.{index}.{official_name}"
    for pattern, replacement in patterns.items():
        state_dict = {re.sub(pattern, replacement, key): tensor for key, tensor in state_dict.items()}
    return state_dict


def assert_loads_as(model, state_dict, input_shape=(2, 3, 32, 32), **options):
    torch.save(state_dict, "weights.pth")
    images = torch.randn(input_shape)
    torch.testing.assert_close(load_model(Path("weights.pth"), **options).original_module(images), model(images))


@pytest.mark.parametrize(("legacy", "distillation"), [(False, True), (True, False)])
def test_reparameterized_timm_repvit_loads_without_arch(legacy, distillation):
    model = reparameterize_model(create_repvit(legacy=legacy, distillation=distillation))
    assert_loads_as(model, model.state_dict())


def test_partly_reparameterized_repvit_loads():
    model = create_repvit()
    reparameterize_model(model.stages[1], inplace=True)
    reparameterize_model(model.head, inplace=True)
    assert_loads_as(model, model.state_dict())


def test_reparameterized_official_repvit_loads():
    model = reparameterize_model(create_repvit())
    blocks = ["0.blocks.0", "0.blocks.1", "1.downsample.pre_block", "1.downsample"]
    blocks += [f"1.blocks.{index}" for index in range(3)]
    state_dict = convert_to_official_layout(model.state_dict(), [f"stages.{block}" for block in blocks])
    assert {"features.0.0.bias", "features.1.token_mixer.0.weight", "classifier.weight"} <= state_dict.keys()
    assert_loads_as(model, state_dict)


@pytest.mark.parametrize("key", ["stem.conv2.weight", "stages.0.blocks.1.token_mixer.weight", "head.bias"])
def test_reparameterized_repvit_with_missing_tensor_is_rejected(key):
    state_dict = reparameterize_model(create_repvit()).state_dict()
    del state_dict[key]
    torch.save(state_dict, "weights.pth")
    with pytest.raises(UserError, match="missing"):
        load_model(Path("weights.pth"))


@pytest.mark.parametrize(
    ("arch", "class_count", "channel_count"),
    [
        ("repghostnet_050", 3, 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ("repvit_m0_9", 12, 1),
                ("repvit_m0_9", 0, 3),
                ("repvgg_a0", 3, 1),
                ("mobileone_s0", 3, 4),
                ("fastvit_t8", 3, 1),
                ("efficientvit_m0", 3, 3),
                ("levit_128s", 3, 3),
            )
        ),
    ],
)
def test_reparameterized_timm_model_loads_with_arch(arch, class_count, channel_count):
    model = timm.create_model(arch, num_classes=class_count, in_chans=channel_count)
    model = reparameterize_model(randomize_batch_norms(model))
    assert_loads_as(model, model.state_dict(), (1, channel_count, 224, 224), arch=arch)


def create_user_model(factory_name):
    Path("model.py").write_text(USER_CODE)
    return reparameterize_model(randomize_batch_norms(runpy.run_path("model.py")[factory_name]()))


def test_reparameterized_user_model_loads_strictly():
    model = create_user_model("create_model")
    options = {"code": "model.py", "arch": "create_model"}
    assert_loads_as(model, model.state_dict(), **options)
    torch.save({"0.weight": model[0].weight}, "weights.pth")
    with pytest.raises(UserError, match=r"(?s)reparameterized.*1 missing, such as 0\.bias"):
        load_model(Path("weights.pth"), **options)


def test_tensor_derived_from_initial_weights_is_rejected():
    torch.save(create_user_model("create_caching_model").state_dict(), "weights.pth")
    with pytest.raises(UserError, match=r"needs the tensor 0\.gain"):
        load_model(Path("weights.pth"), code="model.py", arch="create_caching_model")
