"""Search, layer by layer, for the fastest INT8 model within the accuracy budget."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from repvit_deploy.core.arrays import ForwardFunction
from repvit_deploy.core.spec import ProgressCallback
from repvit_deploy.evaluation.accuracy.budget import compute_budget_usage, is_within_budget
from repvit_deploy.evaluation.accuracy.shared_budget import TimeBudgetExceeded
from repvit_deploy.evaluation.accuracy.validator import AccuracyValidator, create_budget_error
from repvit_deploy.onnx_passes.editor import serialize_model
from repvit_deploy.onnx_passes.quantization.calibrated_model import CalibratedModel, QuantizationConfig
from repvit_deploy.onnx_passes.queries import get_input, get_name
from repvit_deploy.storage.manifest import Accuracy

# Hard swishes are an optional speedup and accuracy is measured with noise, so they may use only part of the budget.
_HARD_SWISH_BUDGET_FRACTION = 0.6
_MAX_HARD_SWISH_COUNT = 48
_MAX_FLOAT_CONV_FRACTION = 0.75


@dataclass(frozen=True)
class Int8Candidate:
    config: QuantizationConfig
    model: ir.Model
    accuracy: Accuracy


@dataclass
class Int8Search:
    calibrated_model: CalibratedModel
    quantize_model: Callable[[CalibratedModel, QuantizationConfig], ir.Model]
    create_runner: Callable[[bytes], ForwardFunction]
    # Never lowers the precision by itself, because that error would mask the error of a single layer.
    create_strict_runner: Callable[[bytes], ForwardFunction]
    validator: AccuracyValidator  # accepts or rejects a candidate, on held-out images
    sensitivity_validator: AccuracyValidator  # ranks layers, on a few calibration images
    max_drop: float
    progress: ProgressCallback
    raise_if_expired: Callable[[], None] = lambda: None  # called before each measurement

    def iterate_accepted_candidates(self, try_hard_swish: bool) -> Iterator[Int8Candidate]:
        """Yield the fastest model within `max_drop`, then more conservative ones.

        Raise the budget error when no candidate remains.
        """
        self.progress(f"Checking INT8 accuracy on {self.validator.reference_evaluation.image_count} held-out images")
        default_candidate = self._evaluate_config(QuantizationConfig())
        if try_hard_swish and is_within_budget(default_candidate.accuracy, self.max_drop, _HARD_SWISH_BUDGET_FRACTION):
            hard_swish_candidate = None
            with suppress(TimeBudgetExceeded):  # the default candidate is already accepted
                hard_swish_candidate = self._search_hard_swishes()
            yield hard_swish_candidate or default_candidate
        elif is_within_budget(default_candidate.accuracy, self.max_drop):
            yield default_candidate

        # The default ranges exclude outlier images, so they clip rare large values.
        self.progress("Over the budget; checking accuracy with the full range of every calibration image")
        full_range_candidate = self._evaluate_config(QuantizationConfig(use_full_ranges=True))
        if is_within_budget(full_range_candidate.accuracy, self.max_drop):
            yield full_range_candidate

        best_candidate = min(
            default_candidate,
            full_range_candidate,
            key=lambda candidate: compute_budget_usage(candidate.accuracy, self.max_drop),
        )
        yield from self._search_float_convs(best_candidate)

    def _search_float_convs(self, candidate: Int8Candidate) -> Iterator[Int8Candidate]:
        """Starting from `candidate`, revert increasing numbers of the most sensitive convolutions to float."""
        base_config = candidate.config
        convs = self.calibrated_model.convs
        self.progress(f"Measuring the sensitivity of each of {len(convs)} convs")
        ranked_names = sorted(convs, key=lambda name: -self._measure_sensitivity(name, base_config))
        max_float_count = int(_MAX_FLOAT_CONV_FRACTION * len(convs))
        float_count = 0
        while float_count < max_float_count:
            float_count = min(float_count * 3 // 2 + 1, max_float_count)
            self.progress(f"Checking accuracy with the {float_count} most sensitive convs in float")
            candidate = self._evaluate_config(replace(base_config, float_convs=frozenset(ranked_names[:float_count])))
            if is_within_budget(candidate.accuracy, self.max_drop):
                yield candidate
        description = f"Even with {float_count} of {len(convs)} convs in float, INT8"
        raise create_budget_error(description, candidate.accuracy, self.max_drop, self.validator.decoder)

    def _search_hard_swishes(self) -> Int8Candidate | None:
        """Replace as many activations by hard swishes as the budget allows, lowest distortion per element first."""
        calibrated_model = self.calibrated_model
        element_counts = {}
        for name in calibrated_model.hard_swish_fits:
            input_name = get_name(calibrated_model.activations[name].input)
            element_counts[name] = calibrated_model.statistics[input_name].element_count
        largest_names = sorted(element_counts, key=lambda name: -element_counts[name])[:_MAX_HARD_SWISH_COUNT]
        if largest_names:
            self.progress(f"Measuring which of {len(largest_names)} activations a hard swish can replace")
        distortions = {
            name: self._measure_sensitivity(name, QuantizationConfig(hard_swish_convs=frozenset([name])))
            for name in largest_names
        }
        ranked_names = sorted(largest_names, key=lambda name: distortions[name] / element_counts[name])
        cumulative_distortions = np.cumsum([distortions[name] for name in ranked_names])
        hard_swish_count = int(np.searchsorted(cumulative_distortions, self.max_drop))
        while hard_swish_count:
            self.progress(f"Checking accuracy with {hard_swish_count} hard swish activations")
            config = QuantizationConfig(hard_swish_convs=frozenset(ranked_names[:hard_swish_count]))
            candidate = self._evaluate_config(config)
            if is_within_budget(candidate.accuracy, self.max_drop, _HARD_SWISH_BUDGET_FRACTION):
                return candidate
            hard_swish_count = hard_swish_count * 4 // 5
        return None

    def _evaluate_config(self, config: QuantizationConfig) -> Int8Candidate:
        self.raise_if_expired()
        model = self.quantize_model(self.calibrated_model, config)
        accuracy = self.validator.measure_accuracy(self.create_runner(serialize_model(model)))
        return Int8Candidate(config, model, accuracy)

    def _measure_sensitivity(self, conv_name: str, config: QuantizationConfig) -> float:
        """Return the distortion from quantizing only `conv_name`, with the backend's own Q/DQ placement."""
        self.raise_if_expired()
        convs = self.calibrated_model.convs
        if config.hard_swish_convs:
            quantized_names = {conv_name}
        else:
            # A placement may quantize a tensor for all of its consumers or for none, so they are measured together.
            quantized_names = {get_name(consumer) for consumer in get_input(convs[conv_name]).consumers()}
        isolated_config = replace(config, float_convs=frozenset(convs) - quantized_names)
        model = self.quantize_model(self.calibrated_model, isolated_config)
        return self.sensitivity_validator.measure_distortion(self.create_strict_runner(serialize_model(model)))
