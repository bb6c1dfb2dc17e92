"""Rewrite a convolution with few channels as a wider one that processes several pixels at a time.

onnxruntime runs INT8 convolutions channels-last, where adjacent pixels can be reinterpreted as additional channels
without a copy. Its kernels are several times faster with 32 channels than with 3 or 8, which outweighs the added zeros.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from repvit_deploy.onnx_passes.queries import get_attribute, get_dimensions, get_input


@dataclass(frozen=True)
class WidenedConv:
    input_block_size: int  # number of adjacent input pixels that are packed into one
    output_block_size: int
    quantized_weight: np.ndarray
    attributes: dict[str, Any]


def widen_conv(conv: ir.Node, quantized_weight: np.ndarray) -> WidenedConv | None:
    """Return the equivalent wide convolution, or None if widening is impossible or would not be faster."""
    out_channels, in_channels, kernel_height, kernel_width = quantized_weight.shape
    stride_y, stride_x = get_attribute(conv, "strides", [1, 1])
    dilation_y, dilation_x = get_attribute(conv, "dilations", [1, 1])
    pad_top, pad_left, pad_bottom, _ = get_attribute(conv, "pads", [0] * 4)
    input_block_size, output_block_size = _select_block_sizes(in_channels, out_channels, kernel_width, stride_x)
    input_width = get_dimensions(get_input(conv))[-1]
    output_width = get_dimensions(conv.outputs[0])[-1]
    if get_attribute(conv, "group", 1) > 1 or output_block_size == 1:
        return None
    if not input_width or input_width % input_block_size or output_width % output_block_size:
        return None

    # Maps an output pixel and a kernel column to the input block that they read, and the offset within that block.
    taps = {
        (pixel, column): divmod(pixel * stride_x + column * dilation_x - pad_left, input_block_size)
        for pixel in range(output_block_size)
        for column in range(kernel_width)
    }
    first_block = min(block for block, _ in taps.values())
    last_block = max(block for block, _ in taps.values())
    block_count = last_block - first_block + 1
    wide_shape = (output_block_size, out_channels, input_block_size, in_channels, kernel_height, block_count)
    wide_weight = np.zeros(wide_shape, quantized_weight.dtype)
    for (pixel, column), (block, offset) in taps.items():
        wide_weight[pixel, :, offset, :, :, block - first_block] = quantized_weight[..., column]
    wide_weight = wide_weight.reshape(
        output_block_size * out_channels, input_block_size * in_channels, kernel_height, block_count
    )

    block_stride = output_block_size * stride_x // input_block_size
    required_block_count = (output_width // output_block_size - 1) * block_stride + last_block + 1
    pad_right = max(required_block_count - input_width // input_block_size, 0)
    attributes = {
        "strides": [stride_y, block_stride],
        "dilations": [dilation_y, 1],
        "pads": [pad_top, -first_block, pad_bottom, pad_right],
        "kernel_shape": [kernel_height, block_count],
    }
    return WidenedConv(input_block_size, output_block_size, wide_weight, attributes)


def _select_block_sizes(in_channels: int, out_channels: int, kernel_width: int, stride: int) -> tuple[int, int]:
    """Return the input and output block sizes, in pixels."""
    if in_channels < 4:  # The stem: the fast kernels require a multiple of 4 input channels.
        output_block_size = 4 if out_channels <= 16 or stride % 2 else 2
        return 4, output_block_size
    if in_channels % 4 == 0 and kernel_width > 1 and in_channels <= 16 and out_channels <= 16:
        input_block_size = 2 if in_channels < 16 else 1
        output_block_size = 4 if out_channels <= 8 else 2
        return input_block_size, output_block_size
    return 1, 1
