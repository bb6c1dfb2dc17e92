"""The stage that compiles an ONNX model with its backend, and verifies the result wherever it can run."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from repvit_deploy.backends.base import Backend, list_boundary_shapes
from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.errors import AccuracyBudgetExceeded, CheckFailed
from repvit_deploy.core.files import compute_sha256
from repvit_deploy.core.spec import Precision
from repvit_deploy.data.samples import create_example_input
from repvit_deploy.evaluation.accuracy.validator import require_within_budget
from repvit_deploy.evaluation.equivalence.pre_post_processing import verify_nms_at_lower_threshold
from repvit_deploy.evaluation.latency.benchmark import measure_speedups
from repvit_deploy.storage.manifest import Ratio
from repvit_deploy.storage.run_directory import get_engine_filename, get_metadata_filename
from repvit_deploy.storage.transaction import VerifiedArtifact, compute_build_key
from repvit_deploy.workflows.export.artifacts import ExportJob, OnnxArtifact, ReferenceModel, RunFile

_TIMING_SECONDS = 1.0


def compile_model(artifact: OnnxArtifact, job: ExportJob) -> OnnxArtifact:
    """Add the compiled model and its metadata file, if the options request them."""
    if not job.backend.is_compilation_requested(job.options):
        return artifact
    precision = job.options.resolved_precision if artifact.precision == "fp32" else artifact.precision
    filenames = list_compiled_filenames(job.backend, precision, artifact.is_pruned)
    if artifact.metadata is None:
        filenames = filenames[-1:]
    artifact.writer.require_replaceable(filenames)

    build_key = _compute_compiled_build_key(artifact, job)
    if all(artifact.writer.has_file(name, build_key) for name in filenames):
        return replace(artifact, files=(*artifact.files, *(RunFile(name, build_key, None) for name in filenames)))

    artifact, compiled = _compile_first_accepted(artifact, precision, job)
    build_key = _compute_compiled_build_key(artifact, job)
    files = list(artifact.files)
    if artifact.metadata and not job.backend.is_compiled_to_directory:
        update = {"precision": precision, "target": job.backend.name, "engine_sha256": compute_sha256(compiled.content)}
        metadata_file = VerifiedArtifact(artifact.metadata.model_copy(update=update).serialize_json(), [])
        files.append(RunFile(filenames[0], build_key, metadata_file))
    return replace(artifact, files=(*files, RunFile(filenames[-1], build_key, compiled)))


def list_compiled_filenames(backend: Backend, precision: Precision, is_pruned: bool) -> list[str]:
    """Return the names of the metadata file, unless a directory contains it, and of the compiled model."""
    filename = get_engine_filename(precision, is_pruned, backend.compiled_suffixes[0])
    return [filename] if backend.is_compiled_to_directory else [get_metadata_filename(filename), filename]


def _compute_compiled_build_key(artifact: OnnxArtifact, job: ExportJob) -> str:
    return compute_build_key(
        artifact.build_key,
        compute_sha256(artifact.content),
        job.options.engine_build_options,
        job.backend.get_compiler_identity(),
        job.backend.find_compiled_runtime_problem(),  # a model that was not run is rebuilt once it can be verified
    )


def _compile_first_accepted(
    artifact: OnnxArtifact, precision: Precision, job: ExportJob
) -> tuple[OnnxArtifact, VerifiedArtifact]:
    """A compiled INT8 model can exceed a budget that its simulation met. The fallbacks are then tried in order."""
    budget_error = None
    for candidate in _generate_distinct_candidates(artifact):
        onnx_content = candidate.content
        if precision != candidate.precision:
            converted_content = candidate.reference_model.create_fp16_onnx()
            assert converted_content is not None
            onnx_content = converted_content
        try:
            compiled = compile_and_verify(onnx_content, precision, candidate.reference_model, job)
        except AccuracyBudgetExceeded as error:
            budget_error = error
            job.progress(f"The {job.backend.compiled_noun} exceeds --max-drop; keeping more layers in float")
            continue
        assert compiled.engine is not None
        speedup = None
        if precision == "int8" and compiled.engine.not_run_reason is None:
            speedup = _measure_speedup_over_fp16(compiled.content, candidate.reference_model, job)
        report = compiled.engine.model_copy(
            update={"onnx_sha256": compute_sha256(candidate.content), "speedup": speedup}
        )
        return candidate, replace(compiled, engine=report)
    assert budget_error is not None
    raise budget_error


def _generate_distinct_candidates(artifact: OnnxArtifact) -> Iterator[OnnxArtifact]:
    digests = set()
    try:
        for candidate in chain([artifact], artifact.generate_fallbacks()):
            digest = compute_sha256(candidate.content)
            if digest not in digests:
                digests.add(digest)
                yield candidate
    except AccuracyBudgetExceeded:  # the fallbacks are exhausted, and the caller reports the compiled model's error
        return


def _measure_speedup_over_fp16(content: bytes, reference_model: ReferenceModel, job: ExportJob) -> Ratio | None:
    """Return None if there is no valid FP16 model to compare with."""
    try:
        fp16_onnx = reference_model.create_fp16_onnx()
        if fp16_onnx is None:
            return None
        job.progress("Building an FP16 engine, to time INT8 against it")
        fp16_model = compile_and_verify(fp16_onnx, "fp16", reference_model, job)
    except CheckFailed:
        return None
    runners = [job.backend.create_compiled_runner(model) for model in (fp16_model.content, content)]
    return measure_speedups(runners, create_example_input(reference_model.spec), _TIMING_SECONDS)[1]


def compile_and_verify(
    onnx_content: bytes, precision: Precision, reference_model: ReferenceModel, job: ExportJob
) -> VerifiedArtifact:
    """Compile `onnx_content`. If it can run here, verify its outputs at the shape bounds, and its accuracy."""
    backend = job.backend
    options = job.options
    spec = reference_model.spec
    dynamic_axes = reference_model.dynamic_axes
    compiled = backend.compile_model(onnx_content, spec, dynamic_axes, precision, options, job.progress)
    artifact = VerifiedArtifact(compiled.content, [], engine=compiled.report, directory_files=compiled.directory_files)
    if compiled.report.not_run_reason:
        return artifact

    def create_variant_runner(variant_content: bytes) -> Runner:
        variant = backend.compile_model(variant_content, spec, dynamic_axes, precision, options, job.progress)
        return backend.load_compiled_model(variant)

    job.progress(f"Verifying the {backend.compiled_noun}")
    runner = backend.load_compiled_model(compiled)
    shapes = list_boundary_shapes(backend.get_shape_bounds(spec, dynamic_axes, options))
    criteria = reference_model.create_criteria(onnx_content, precision, shapes)
    stage = f"the {precision} {backend.compiled_noun}"
    model_name = f"The {precision.upper()} {backend.compiled_noun}"
    checks = reference_model.verify_stored_outputs(runner, stage, precision)
    if reference_model.name:
        stage += f" against {reference_model.name}"
        model_name += f", against {reference_model.name},"

    reference = criteria.reference
    if criteria.tolerance is None:
        reference.require_finite_outputs(runner, stage)
    else:
        checks.append(reference.verify_outputs(runner, stage, criteria.tolerance))
        checks += verify_nms_at_lower_threshold(
            reference, onnx_content, create_variant_runner, stage, criteria.tolerance
        )
    accuracy = None
    if criteria.validator:
        accuracy = require_within_budget(criteria.validator, runner, model_name, options.max_drop)
    report = compiled.report.model_copy(update={"status": "verified", "accuracy": accuracy})
    return replace(artifact, checks=checks, engine=report)
