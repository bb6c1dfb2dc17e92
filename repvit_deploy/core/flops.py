"""FLOP counts of convolutions and matrix products. Shared by the FX graph and the ONNX graph."""

import math
from collections.abc import Sequence
from typing import Literal

ProductKind = Literal["conv", "transposed conv", "matrix"]


def count_product_flops(
    kind: ProductKind, input_shape: Sequence[int], weight_shape: Sequence[int], output_shape: Sequence[int]
) -> int:
    """Return twice the number of multiply-adds."""
    if kind == "matrix":
        return 2 * math.prod(output_shape) * input_shape[-1]
    element_count = math.prod(input_shape if kind == "transposed conv" else output_shape)
    return 2 * element_count * math.prod(weight_shape[1:])
