"""Compares the outputs of a transformed model with those of the original model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from repvit_deploy.core.arrays import ForwardFunction, Outputs
from repvit_deploy.core.errors import NOTHING_WRITTEN, CheckFailed, escape_newlines, summarize_error
from repvit_deploy.data.samples import SampleInputs
from repvit_deploy.storage.manifest import Check, Deviation
from repvit_deploy.tasks.decoders.base import OutputDecoder


@dataclass(frozen=True)
class Tolerance:
    """A limit on the relative error, which is raised for a network that amplifies rounding errors."""

    default: float
    baseline_factor: float  # the limit is at least this multiple of the original model's own rounding error
    maximum: float  # above it, a passed check would be meaningless

    def compute_limit(self, baseline_error: float) -> float:
        return max(self.default, min(self.baseline_factor * baseline_error, self.maximum))


FLOAT64 = Tolerance(1e-9, 10, 1e-3)
FP32 = Tolerance(1e-4, 10, 0.02)
FP16 = Tolerance(0.02, 4 * 2**13, 0.1)  # FP16 has 13 fewer mantissa bits than FP32
TOLERANCES = {"fp32": FP32, "fp16": FP16}


class Reference:
    """The outputs of the original model on `samples`, in FP32 and in float64, each computed once.

    `jittered_forward` is `float64_forward` with the last bits of every value perturbed. The difference between the two
    is the baseline error in float64. The baseline error in FP32 is the difference between FP32 and float64.
    """

    def __init__(
        self,
        decoder: OutputDecoder,
        samples: SampleInputs,
        original: ForwardFunction,
        float64_forward: ForwardFunction,
        jittered_forward: ForwardFunction,
    ) -> None:
        self.decoder = decoder
        self.samples = samples
        self.original = original
        self._float64_forward = float64_forward
        self._jittered_forward = jittered_forward
        self._float64_outputs: dict[int, Outputs] = {}
        self._float64_baseline_errors: dict[int, dict[str, float]] = {}
        self._known_baseline_errors: dict[str, float] | None = None

    @classmethod
    def from_forward(
        cls,
        decoder: OutputDecoder,
        samples: SampleInputs,
        forward: ForwardFunction,
        baseline_errors: dict[str, float] | None = None,
    ) -> "Reference":
        """Create the reference of a model that cannot run in float64. Missing `baseline_errors` are taken as 0."""
        reference = cls(decoder, samples, forward, forward, forward)
        reference._known_baseline_errors = baseline_errors or {}
        return reference

    def wrap_model(
        self, decoder: OutputDecoder, samples: SampleInputs, wrap_network: Callable[[ForwardFunction], ForwardFunction]
    ) -> "Reference":
        """Create the reference of the model that `wrap_network` builds around this model."""
        return Reference(
            decoder,
            samples,
            wrap_network(self.original),
            wrap_network(self._float64_forward),
            wrap_network(self._jittered_forward),
        )

    def replace_decoder(self, decoder: OutputDecoder) -> "Reference":
        """Return a copy that shares the cached outputs, and compares them with `decoder`."""
        reference = copy.copy(self)
        reference.decoder = decoder
        return reference

    @cached_property
    def expected_outputs(self) -> list[Outputs]:
        """The FP32 outputs of the original model, for each batch of `samples`."""
        outputs_by_batch = [self.original(batch) for batch in self.samples.batches]
        if not all(np.isfinite(output).all() for outputs in outputs_by_batch for output in outputs):
            raise CheckFailed(
                f"The original model outputs NaN or Inf on {self.samples.description}, so no export can be verified."
            )
        return outputs_by_batch

    def get_float64_outputs(self, batch_index: int) -> Outputs:
        if batch_index not in self._float64_outputs:
            self._float64_outputs[batch_index] = self._float64_forward(self.samples.batches[batch_index])
        return self._float64_outputs[batch_index]

    def compare_in_float64(self, forward: ForwardFunction) -> Check:
        """Compare `forward` on the first batch of each shape in float64, where rounding cannot hide a defect."""
        stage = "rewrites in float64"
        # Evaluate the original first, so that its failure is not attributed to a rewrite.
        batch_count = len(self.expected_outputs)
        first_index_by_shape: dict[tuple[int, ...], int] = {}
        for index in range(batch_count):
            first_index_by_shape.setdefault(self.samples.batches[index].shape, index)
        deviations = []
        for index in first_index_by_shape.values():
            errors = self._compute_errors(forward, index, self.get_float64_outputs(index), stage)
            deviations.append(_apply_tolerance(errors, FLOAT64, partial(self._get_float64_baseline_errors, index)))
        return Check(stage=stage, inputs="the first batch of each shape", parts=_select_worst_deviations(deviations))

    def compare_outputs(self, forward: ForwardFunction, stage: str, tolerance: Tolerance = FP32) -> Check:
        deviations = []
        for index, expected in enumerate(self.expected_outputs):
            errors = self._compute_errors(forward, index, expected, stage)
            deviations.append(_apply_tolerance(errors, tolerance, partial(self._get_fp32_baseline_errors, index)))
        return Check(stage=stage, inputs=self.samples.description, parts=_select_worst_deviations(deviations))

    def verify_outputs(self, forward: ForwardFunction, stage: str, tolerance: Tolerance = FP32) -> Check:
        """Like `compare_outputs`, but raise `CheckFailed` if the check fails."""
        return require_passed(self.compare_outputs(forward, stage, tolerance), tolerance)

    def require_finite_outputs(self, forward: ForwardFunction, stage: str) -> None:
        """Require only finite outputs of the correct shapes, for INT8, whose accuracy is validated separately."""
        for index, expected in enumerate(self.expected_outputs):
            if max(self._compute_errors(forward, index, expected, stage).values()) == np.inf:
                shape = list(self.samples.batches[index].shape)
                raise CheckFailed(f"{stage} outputs NaN, Inf or a wrong shape for input shape {shape}.")

    def _compute_errors(
        self, forward: ForwardFunction, batch_index: int, expected: Outputs, stage: str
    ) -> dict[str, float]:
        batch = self.samples.batches[batch_index]
        try:
            actual = forward(batch)
        except Exception as error:  # each runtime has its own exception types
            raise CheckFailed(f"{stage} does not run on {list(batch.shape)}: {summarize_error(error)}") from error
        return self.decoder.compute_errors(expected, actual)

    def _get_float64_baseline_errors(self, batch_index: int) -> dict[str, float]:
        if batch_index not in self._float64_baseline_errors:
            expected = self.get_float64_outputs(batch_index)
            jittered = self._jittered_forward(self.samples.batches[batch_index])
            self._float64_baseline_errors[batch_index] = self.decoder.compute_errors(expected, jittered)
        return self._float64_baseline_errors[batch_index]

    def _get_fp32_baseline_errors(self, batch_index: int) -> dict[str, float]:
        if self._known_baseline_errors is not None:
            return self._known_baseline_errors
        return self.decoder.compute_errors(self.get_float64_outputs(batch_index), self.expected_outputs[batch_index])


def _apply_tolerance(
    errors: dict[str, float], tolerance: Tolerance, get_baseline_errors: Callable[[], dict[str, float]]
) -> dict[str, Deviation]:
    """Pair each error with its limit. Call `get_baseline_errors` only if necessary, since it runs in float64."""
    baseline_errors = get_baseline_errors() if max(errors.values()) > tolerance.default else {}
    return {
        part: Deviation(error=error, tolerance=tolerance.compute_limit(baseline_errors.get(part, 0)))
        for part, error in errors.items()
    }


def _select_worst_deviations(deviations_by_batch: list[dict[str, Deviation]]) -> dict[str, Deviation]:
    """Return, for each part, the deviation that is largest relative to its tolerance."""
    worst_deviations: dict[str, Deviation] = {}
    for deviations in deviations_by_batch:
        for part, deviation in deviations.items():
            worst = worst_deviations.get(part)
            if worst is None or deviation.error / deviation.tolerance > worst.error / worst.tolerance:
                worst_deviations[part] = deviation
    return worst_deviations


def require_passed(check: Check, tolerance: Tolerance, failing_step: str | None = None) -> Check:
    """Return `check`, or raise `CheckFailed` with its failed parts. `failing_step` defaults to `check.stage`."""
    if check.passed:
        return check
    if is_numerically_unstable(check, tolerance):
        lines = [
            f"The original model amplifies rounding errors too much to verify {check.stage}. "
            "Check that it is trained, and pass real images with --data."
        ]
    else:
        lines = [f"The result differs from the original, first at {failing_step or check.stage}."]
    for part, deviation in check.parts.items():
        part_name = escape_newlines(part)
        if not np.isfinite(deviation.error):
            lines.append(f"  {part_name}: NaN, Inf or a wrong shape")
        elif not deviation.passed:
            lines.append(f"  {part_name}: relative error {deviation.error:.2g}, allowed {deviation.tolerance:.2g}")
    raise CheckFailed("\n".join([*lines, NOTHING_WRITTEN]))


def is_numerically_unstable(check: Check, tolerance: Tolerance) -> bool:
    """Return True if every failed part has so large a baseline error that no stage can be identified as the cause."""
    failures = [deviation for deviation in check.parts.values() if not deviation.passed]
    return all(deviation.tolerance == tolerance.maximum and np.isfinite(deviation.error) for deviation in failures)
