"""The cache of tests/export_cache.py must never return the result of another model."""

import pytest
import torch
from export_cache import compute_module_key
from helpers import LambdaModule, create_tiny_classifier
from torch import nn


def compute_key(module):
    return compute_module_key(module, spec=None)


def test_equal_modules_have_one_key():
    assert compute_key(create_tiny_classifier()) == compute_key(create_tiny_classifier()) is not None


@pytest.mark.parametrize("change", ["weight", "attribute", "method"])
def test_key_depends_on_weights_attributes_and_methods(change, monkeypatch):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.SiLU()).requires_grad_(False)
    original_key = compute_key(module)
    if change == "weight":
        module[0].weight[0, 0, 0, 0] += 1e-3
    elif change == "attribute":
        module[0].stride = (2, 2)
    else:
        monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: torch.relu(x))
    assert compute_key(module) not in (original_key, None)


def test_module_with_user_code_has_no_key():
    assert compute_key(LambdaModule(lambda self, x: x)) is None
