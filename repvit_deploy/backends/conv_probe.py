"""A one-convolution model for `doctor`. A runtime can start and still lack the kernels for this hardware."""

import base64

import numpy as np

from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.errors import UserError

CONV_INPUT_SHAPE = (1, 2, 3, 3)
_EXPECTED_SUM = 8
# A serialized ONNX model, because a device may lack the `onnx` package: a Conv with 2 x 2 x 2 weights that are all 1.
_CONV_MODEL = (
    "CAg6mgEKHAoGaW1hZ2VzCgRvbmVzEgRzdW1zIgRDb252OgASBGNvbnYqMggBCAIIAggCEAEiIAAAgD8AAIA/AACAPwAAgD8AAIA/AACAPwAAgD8A"
    "AIA/QgRvbmVzWiAKBmltYWdlcxIWChQIARIQCgIIAQoCCAIKAggDCgIIA2IeCgRzdW1zEhYKFAgBEhAKAggBCgIIAQoCCAIKAggCQgQKABAS"
)


def create_conv_model() -> bytes:
    return base64.b64decode(_CONV_MODEL)


def verify_conv_output(forward: ForwardFunction) -> None:
    """Raise `UserError` unless `forward` computes the model of `create_conv_model`."""
    (sums,) = forward(np.ones(CONV_INPUT_SHAPE, np.float32))
    if not np.allclose(sums, _EXPECTED_SUM):
        raise UserError(f"A conv that should give {_EXPECTED_SUM} gives {sums.ravel().tolist()}.")
