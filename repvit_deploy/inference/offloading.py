"""Wrap a plain ONNX file at load, so that the GPU normalizes its input and selects its best anchors.

Both steps are exact. The resize and NMS of `--frame` and `--nms` are not added: the first differs from the host's by
up to one gray level, and the second needs limits that only an export can measure.
"""

from dataclasses import replace

import numpy as np
import onnx

from repvit_deploy.backends.registry import get_backend
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.arrays import Outputs
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.spec import OPSET, ModelSpec
from repvit_deploy.data.images import create_input_batch, generate_synthetic_image
from repvit_deploy.inference.gpu_pipeline import OffloadedModel
from repvit_deploy.inference.model_file import ModelFile, translate_runtime_errors
from repvit_deploy.onnx_passes.editor import parse_model, serialize_model
from repvit_deploy.onnx_passes.offloading import add_anchor_selection, add_uint8_input
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.tasks.tensors import compute_relative_error

ANCHOR_LIMIT = 1024
_MIN_SELECTION_INPUT_SIZE = 2**18  # values per image; the host filters a smaller output in a few microseconds
# Two sessions can choose different convolution algorithms.
_FP32_TOLERANCE = 1e-3
_REDUCED_PRECISION_TOLERANCE = 2e-2


def create_offloaded_model(model_file: ModelFile, plain_runner: Runner) -> OffloadedModel | None:
    """Return the wrapped model if it loads, keeps the CUDA graph, and gives the outputs of `plain_runner`."""
    spec = model_file.require_spec()
    images = [generate_synthetic_image(0, spec.channels, spec.imgsz)] * spec.batch
    try:
        with translate_runtime_errors(model_file.name):
            expected_outputs = plain_runner(create_input_batch(images, spec))
            model = _wrap_model(model_file, spec, expected_outputs[0])
            if model is None:
                return None
            actual_outputs = model.runner(create_input_batch(images, model.spec))
    except UserError:  # such as too little GPU memory for a second session; the file itself still runs
        return None
    tolerance = _FP32_TOLERANCE if model_file.precision == "fp32" else _REDUCED_PRECISION_TOLERANCE
    has_lost_graph = plain_runner.uses_cuda_graph and not model.runner.uses_cuda_graph
    if not has_lost_graph and _compute_error(model, expected_outputs, actual_outputs) <= tolerance:
        return model
    model.runner.close()
    return None


def _wrap_model(model_file: ModelFile, spec: ModelSpec, example_output: np.ndarray) -> OffloadedModel | None:
    if not example_output.any():  # in-graph NMS found nothing, so any wrapper would pass the check
        return None
    has_large_raw_output = (
        create_decoder(spec).supports_graph_nms
        and example_output[0].size >= _MIN_SELECTION_INPUT_SIZE
        and example_output.shape[2] > ANCHOR_LIMIT
    )
    if spec.channel_order and not has_large_raw_output:
        return None
    model = parse_model(onnx.load(model_file.path))
    anchor_limit = None
    if has_large_raw_output and model.opset_imports[""] >= OPSET:
        anchor_limit = ANCHOR_LIMIT
        model = add_anchor_selection(model, spec.class_count, anchor_limit)
    if not spec.channel_order:
        model = add_uint8_input(model, spec.preprocessing, spec.channels)
        spec = replace(spec, channel_order="bgr")
    runner = get_backend(model_file.target).create_runner(serialize_model(model), device=model_file.device)
    return OffloadedModel(runner, spec, anchor_limit)


def _compute_error(model: OffloadedModel, expected: Outputs, actual: Outputs) -> float:
    """Return the largest relative error of `actual`, the outputs of `model`. It is NaN if any error is."""
    errors = []
    if model.anchor_limit is not None:
        *actual, indices = actual
        if (np.diff(indices) <= 0).any() or indices.min() < 0 or indices.max() >= expected[0].shape[2]:
            return np.inf
        selected_output = np.take_along_axis(expected[0], indices, axis=2)
        best_scores, selected_scores = (
            np.sort(output[:, 4 : 4 + model.spec.class_count].max(axis=1)) for output in (expected[0], selected_output)
        )
        errors.append(compute_relative_error(best_scores[:, -model.anchor_limit :], selected_scores))
        expected = [selected_output, *expected[1:]]
    decoder = create_decoder(model.spec)
    if decoder.needs_nms:  # it compares boxes and scores on their own scales
        errors += decoder.compute_errors(expected, actual).values()
    else:
        errors += map(compute_relative_error, expected, actual)
    return float(np.max(errors))
