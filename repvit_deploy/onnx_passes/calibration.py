"""Collect statistics of each tensor on calibration images. Batches are streamed, and only summaries are retained."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.errors import CheckFailed
from repvit_deploy.onnx_passes.editor import extract_outputs, serialize_model
from repvit_deploy.onnx_passes.queries import filter_activations, get_name

# Loads a serialized FP32 model.
RunnerFactory = Callable[[bytes], ForwardFunction]

_SAMPLED_BATCH_COUNT = 32
_SAMPLES_PER_BATCH = 48


@dataclass
class TensorStatistics:
    batch_minimums: list[float] = field(default_factory=list)  # at most 0
    batch_maximums: list[float] = field(default_factory=list)  # at least 0
    element_count: int = 0
    samples: list[np.ndarray] = field(default_factory=list)  # channels x positions, for each of the first batches

    @property
    def max_abs(self) -> float:
        return max(-min(self.batch_minimums), max(self.batch_maximums))


def collect_tensor_statistics(
    model: ir.Model,
    batches: Iterable[np.ndarray],
    create_runner: RunnerFactory,
    sampled_names: Collection[str] = (),
) -> dict[str, TensorStatistics]:
    """Return the statistics of each FP32 activation by name, with value samples for those in `sampled_names`."""
    values = list(model.graph.inputs)
    for node in model.graph:
        values.extend(node.outputs)
    names = [get_name(value) for value in filter_activations(values)]
    runner = create_runner(serialize_model(extract_outputs(model, names)))
    generator = np.random.default_rng(0)
    statistics_by_name = {name: TensorStatistics() for name in names}
    for batch_index, images in enumerate(batches):
        for name, tensor in zip(names, runner(images), strict=True):
            minimum = float(tensor.min(initial=0))
            maximum = float(tensor.max(initial=0))
            statistics = statistics_by_name[name]
            statistics.batch_minimums.append(minimum)
            statistics.batch_maximums.append(maximum)
            statistics.element_count = tensor.size
            if name in sampled_names and batch_index < _SAMPLED_BATCH_COUNT:
                if not np.isfinite(minimum + maximum):
                    raise CheckFailed(f"Tensor {name} contains NaN or Inf on calibration batch {batch_index + 1}.")
                statistics.samples.append(_sample_positions(tensor, generator))
    return statistics_by_name


def _sample_positions(tensor: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return all channels of `tensor` at random images and positions, as channels x samples."""
    flattened = tensor.reshape(*tensor.shape[:2], -1)
    image_indices = generator.integers(flattened.shape[0], size=_SAMPLES_PER_BATCH)
    position_indices = generator.integers(flattened.shape[2], size=_SAMPLES_PER_BATCH)
    return flattened[image_indices, :, position_indices].T
