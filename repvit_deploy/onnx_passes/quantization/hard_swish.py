"""Approximate SiLU or GELU by a hard swish fitted to each channel: f(x) ~ gain * hardswish(slope * x + offset).

The exponential in SiLU takes a third of an INT8 model's CPU time. A hard swish has no exponential, and its slope and
offset fold into the preceding convolution. The approximation error is comparable to the 8-bit quantization error, so
only INT8 uses it, and only within the accuracy budget.
"""

from dataclasses import dataclass

import numpy as np

from repvit_deploy.onnx_passes.calibration import RunnerFactory, TensorStatistics
from repvit_deploy.onnx_passes.quantization.activations import Activation

_MAX_RELATIVE_ERROR = 0.1
_CANDIDATE_GAINS = np.geomspace(0.4, 1.6, 15)
_GAIN_SEARCH_CHANNEL_COUNT = 8
_GRID_POINT_COUNT = 32
_GRID_WEIGHT = 0.02  # total weight of the grid points, where the samples total 1
_ITERATION_COUNT = 4


@dataclass(frozen=True)
class HardSwishFit:
    gain: float
    slope: np.ndarray  # per channel
    offset: np.ndarray  # per channel
    relative_error: float  # RMS error divided by the RMS of the activation's output


def fit_hard_swish(
    activation: Activation, input_statistics: TensorStatistics, create_runner: RunnerFactory
) -> HardSwishFit | None:
    """Fit a hard swish to `activation`. Return None if the error exceeds `_MAX_RELATIVE_ERROR`."""
    samples = np.concatenate(input_statistics.samples, axis=1)
    channel_count, sample_count = samples.shape
    # A low-weight grid over the whole range keeps rare large values accurate, and regularizes constant channels.
    grid_start = min(*input_statistics.batch_minimums, -4)
    grid_stop = max(*input_statistics.batch_maximums, 4)
    grid = np.linspace(grid_start, grid_stop, _GRID_POINT_COUNT, dtype=np.float32)
    x = np.concatenate([samples, np.broadcast_to(grid, (channel_count, _GRID_POINT_COUNT))], axis=1)
    y = activation.compute_output(x, create_runner)
    sample_weights = np.full(sample_count, 1 / sample_count)
    grid_weights = np.full(_GRID_POINT_COUNT, _GRID_WEIGHT / _GRID_POINT_COUNT)
    weights = np.concatenate([sample_weights, grid_weights]).astype(np.float32)

    step = max(channel_count // _GAIN_SEARCH_CHANNEL_COUNT, 1)
    subset_fits = [_fit_channels(x[::step], y[::step], weights, float(gain)) for gain in _CANDIDATE_GAINS]
    best_gain = min(subset_fits, key=lambda fit: fit.relative_error).gain
    fit = _fit_channels(x, y, weights, best_gain)
    return fit if fit.relative_error <= _MAX_RELATIVE_ERROR else None


def _fit_channels(x: np.ndarray, y: np.ndarray, weights: np.ndarray, gain: float) -> HardSwishFit:
    """Fit the slope and offset of all channels by Gauss-Newton iteration. `x` and `y` are channels x points."""

    def compute_residual(z: np.ndarray) -> np.ndarray:
        return y - gain * z * np.clip(z / 6 + 0.5, 0, 1)

    slope = np.full((len(x), 1), 1 / gain, np.float32)
    offset = np.zeros((len(x), 1), np.float32)
    for _ in range(_ITERATION_COUNT):
        z = slope * x + offset
        derivative = gain * np.where(z > 3, 1, np.where(z < -3, 0, z / 3 + 0.5))
        jacobian = np.stack([derivative * x, derivative], axis=1)
        weighted_jacobian = jacobian * weights
        hessian = weighted_jacobian @ jacobian.transpose(0, 2, 1) + 1e-4 * np.eye(2)
        update = np.linalg.solve(hessian, weighted_jacobian @ compute_residual(z)[..., None])
        slope = slope + update[:, 0].astype(np.float32)
        offset = offset + update[:, 1].astype(np.float32)
    residual = compute_residual(slope * x + offset)
    relative_error = float(np.sqrt((residual**2 @ weights).sum() / ((y**2 @ weights).sum() + 1e-20)))
    return HardSwishFit(gain, slope[:, 0], offset[:, 0], relative_error)
