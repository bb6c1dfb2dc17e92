"""Estimate how long the first trial of a search takes, so that a shorter time budget is rejected at once."""

import numpy as np

from repvit_deploy.backends.runner import create_wall_clock_timer
from repvit_deploy.frontend.graph.graph import Graph, aten
from repvit_deploy.frontend.pruning.device import create_forward_function, select_training_device

_TIMED_CALL_COUNT = 3
# The work of one step, as a number of pixels in forward passes. Ablation grows with the number of convolutions.
_STEP_PIXEL_COUNT = 2**24
_STEP_PIXEL_COUNT_PER_CONV = 2**18
_MAX_STEP_IMAGE_COUNT = 2000
_VIEW_COUNT = 3
_GRAPH_SECONDS_PER_NODE = 0.01  # capturing, rewriting and lowering run in Python, whatever the device


def estimate_first_trial_seconds(graph: Graph, images: np.ndarray, validation_image_count: int) -> float:
    forward = create_forward_function(graph, select_training_device())
    measure_seconds = create_wall_clock_timer(lambda: forward(images))
    seconds_per_image = min(measure_seconds() for _ in range(_TIMED_CALL_COUNT)) / len(images)
    conv_count = sum(node.target is aten.conv2d.default for node in graph.nodes)
    pixel_count = _STEP_PIXEL_COUNT + _STEP_PIXEL_COUNT_PER_CONV * conv_count
    image_count = min(pixel_count / images[0, 0].size, _MAX_STEP_IMAGE_COUNT) + 2 * _VIEW_COUNT * validation_image_count
    return image_count * seconds_per_image + _GRAPH_SECONDS_PER_NODE * len(graph.nodes)
