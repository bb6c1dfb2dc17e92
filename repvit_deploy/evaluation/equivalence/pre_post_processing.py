"""Verifies the in-graph letterbox (`--frame`) and NMS (`--nms`) of a file against numpy implementations."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from repvit_deploy.core.arrays import ForwardFunction, Outputs
from repvit_deploy.core.errors import NOTHING_WRITTEN, CheckFailed
from repvit_deploy.core.spec import ModelSpec
from repvit_deploy.data.images import letterbox_image
from repvit_deploy.evaluation.equivalence.reference import Reference, Tolerance
from repvit_deploy.onnx_passes.editor import extract_outputs, parse_model, serialize_model
from repvit_deploy.onnx_passes.letterbox import NETWORK_INPUT_NAME, NETWORK_OUTPUT_NAME
from repvit_deploy.onnx_passes.nms import replace_confidence_threshold
from repvit_deploy.onnx_passes.queries import get_name
from repvit_deploy.storage.manifest import Check
from repvit_deploy.tasks.decoders import create_decoder

_MAX_PIXEL_ERROR = 1  # in gray levels, for rounding
_LOW_THRESHOLD_CANDIDATE_COUNT = 16  # at most the round count of matrix NMS
RunnerFactory = Callable[[bytes], ForwardFunction]  # takes a serialized ONNX model


class PrePostProcessing(NamedTuple):
    spec: ModelSpec  # of the whole file
    wrap_network: Callable[[ForwardFunction], ForwardFunction]  # returns the reference of the whole file


def has_pre_post_processing(spec: ModelSpec) -> bool:
    return create_decoder(spec).has_nms or spec.letterbox is not None


def verify_letterbox(content: bytes, spec: ModelSpec, create_runner: RunnerFactory) -> ForwardFunction:
    """Verify the letterbox in the ONNX model `content`, and return it as a function.

    Runtimes round differently, so later checks start from the output of this function.
    """
    if spec.letterbox is None:
        return lambda images: [images]
    run_letterbox = create_runner(serialize_model(extract_outputs(parse_model(content), [NETWORK_INPUT_NAME])))
    noise = np.random.default_rng(0).integers(256, size=(1, *spec.imgsz, spec.channels), dtype=np.uint8)
    canvas = run_letterbox(noise.repeat(spec.batch, axis=0))[0].astype(np.float32)
    error = np.abs(canvas - letterbox_image(noise[0], spec.letterbox).pixels).max()
    if np.isnan(error) or error > _MAX_PIXEL_ERROR:
        raise CheckFailed(
            f"The letterbox of --frame differs from the reference by {error:.0f} gray levels. {NOTHING_WRITTEN}"
        )
    return run_letterbox


def extract_network(content: bytes, spec: ModelSpec, create_runner: RunnerFactory) -> ForwardFunction:
    """Return a function that runs the whole ONNX model `content`, and returns the outputs before post-processing.

    The network is not compiled on its own, because it could then round a few values differently.
    """
    if not has_pre_post_processing(spec):
        return create_runner(content)
    model = parse_model(content)
    output_names = [*map(get_name, model.graph.outputs), NETWORK_OUTPUT_NAME]
    runner = create_runner(serialize_model(extract_outputs(model, output_names)))

    def run_network(images: np.ndarray) -> Outputs:
        _, *other_outputs, network_output = runner(images)
        return [network_output, *other_outputs]

    return run_network


def prepend_letterbox(letterbox: ForwardFunction, network: ForwardFunction) -> ForwardFunction:
    return lambda frames: network(letterbox(frames)[0])


def append_postprocessing(network: ForwardFunction, spec: ModelSpec) -> ForwardFunction:
    """Return the reference of a file with `spec`, including the auxiliary outputs that its decoder compares with."""
    decoder = create_decoder(spec)
    return lambda images: decoder.apply_postprocessing(network(images)[: len(spec.output_names)])


def verify_nms_at_lower_threshold(
    reference: Reference, onnx_content: bytes, create_runner: RunnerFactory, stage: str, tolerance: Tolerance
) -> list[Check]:
    """If the samples produce no detection, verify a copy of the model whose score threshold admits some.

    Without this check, any graph that outputs zeros would pass.
    """
    spec = reference.decoder.spec
    if not reference.decoder.has_nms or any(outputs[0].any() for outputs in reference.expected_outputs):
        return []
    best_scores_by_image = [
        dense[4 : 4 + spec.class_count].max(axis=0) for outputs in reference.expected_outputs for dense in outputs[-1]
    ]
    conf = max(float(np.sort(scores)[-_LOW_THRESHOLD_CANDIDATE_COUNT:][0]) for scores in best_scores_by_image)
    runner = create_runner(serialize_model(replace_confidence_threshold(parse_model(onnx_content), conf)))
    decoder = create_decoder(replace(spec, nms=replace(spec.nms, conf=conf)))
    return [reference.replace_decoder(decoder).verify_outputs(runner, f"{stage} with --conf {conf:.2g}", tolerance)]
