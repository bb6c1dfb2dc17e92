"""The export stages from a checkpoint to a verified ONNX model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from repvit_deploy.backends.runner import Runner
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import compute_sha256
from repvit_deploy.evaluation.latency.machine import resolve_thread_count
from repvit_deploy.storage.checkpoint_source import CheckpointSource
from repvit_deploy.storage.run_directory import (
    FUSED_FILENAME,
    PRUNED_WEIGHTS_FILENAME,
    PRUNING_PLOT_FILENAME,
    get_onnx_filename,
    get_reference_outputs_filename,
)
from repvit_deploy.storage.transaction import VerifiedArtifact, compute_build_key
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.workflows.export.artifacts import CheckpointOrigin, ExportJob, OnnxArtifact, RunFile
from repvit_deploy.workflows.export.checkpoint_reference import CheckpointReference, record_reference_outputs
from repvit_deploy.workflows.export.checkpoint_writer import CheckpointRunWriter
from repvit_deploy.workflows.export.compilation import compile_and_verify, list_compiled_filenames
from repvit_deploy.workflows.export.compiler_support import require_compiler_support
from repvit_deploy.workflows.export.context import ExportContext, load_export_context
from repvit_deploy.workflows.export.fp32 import require_within_limits
from repvit_deploy.workflows.export.fused_program import create_fused_file
from repvit_deploy.workflows.export.onnx_export import generate_onnx_candidates
from repvit_deploy.workflows.export.opset import require_installed_opset, require_opset_support
from repvit_deploy.workflows.export.pre_post_processing import get_exported_spec, resolve_letterbox
from repvit_deploy.workflows.export.tuning import select_fastest_onnx


@dataclass(frozen=True)
class GraphArtifact:
    """A captured model, in the three forms that the stages need."""

    source: CheckpointSource
    loaded_context: ExportContext  # as the checkpoint defines it
    static_context: ExportContext  # at the exported size and head, with a static float input
    context: ExportContext  # with the exported input; pruned after `prune_graph`
    writer: CheckpointRunWriter
    files: tuple[RunFile, ...] = ()
    supporting_files: tuple[RunFile, ...] = ()


def load_checkpoint(source: CheckpointSource, job: ExportJob) -> GraphArtifact:
    """Load and capture the model, and reject every invalid option before the long stages."""
    options = job.options
    require_installed_opset(options.opset)
    loaded_context = load_export_context(source, job.progress, dataset=job.dataset)
    require_within_limits(loaded_context, options.dynamic)
    letterbox = resolve_letterbox(loaded_context.spec, options)
    if options.prune and not create_decoder(loaded_context.spec).is_prunable:
        raise UserError("--prune distills every anchor's prediction, and this head returns only its top-k detections.")

    static_context = loaded_context
    if letterbox or options.nms:
        static_context = static_context.convert_to_raw_head().resize_to_letterbox(letterbox)
    context = static_context.configure_input(options.dynamic, options.uint8_channel_order)

    writer = CheckpointRunWriter(source, loaded_context, job.cache_request)
    filenames = [FUSED_FILENAME, *list_output_filenames(job, options.prune)]
    if options.prune:
        filenames += [PRUNED_WEIGHTS_FILENAME, PRUNING_PLOT_FILENAME]
    if job.backend.is_compilation_requested(options):
        job.backend.get_shape_bounds(get_exported_spec(context, options), options.dynamic, options)
    writer.require_replaceable(filenames)
    loaded_context.preprocessing_checks  # noqa: B018 - reject a mismatch now; `export_onnx` records the result
    return GraphArtifact(source, loaded_context, static_context, context, writer)


def list_output_filenames(job: ExportJob, is_pruned: bool) -> list[str]:
    precision = job.options.resolved_precision
    onnx_filename = get_onnx_filename(precision, is_pruned)
    filenames = [get_reference_outputs_filename(onnx_filename), onnx_filename]
    if job.backend.is_compilation_requested(job.options):
        filenames += list_compiled_filenames(job.backend, precision, is_pruned)
    return filenames


def add_fused_program(artifact: GraphArtifact, job: ExportJob) -> GraphArtifact:
    """Add `fused.pt2`, unless the run already has one."""
    if artifact.writer.has_file(FUSED_FILENAME):
        return artifact
    return replace(artifact, supporting_files=(create_fused_file(artifact.loaded_context, artifact.writer),))


def prune_graph(artifact: GraphArtifact, job: ExportJob) -> GraphArtifact:
    """With --prune, replace the graph by a pruned one. The run's pruned weights are reused where they apply."""
    if not job.options.prune:
        return artifact
    from repvit_deploy.workflows.export import pruning  # slow to import

    weights = artifact.writer.read_unverified_file(PRUNED_WEIGHTS_FILENAME)
    if weights is None or not pruning.is_reusable(weights, artifact.static_context, job.options):
        require_opset_support(artifact.context, job.options)
        require_compiler_support(artifact.context, job.options)
        weights = pruning.search_pruned_weights(artifact.static_context, job)
        artifact.writer.write_intermediate_files([*artifact.supporting_files, *pruning.create_pruning_files(weights)])
        artifact = replace(artifact, supporting_files=())
    return replace(
        artifact,
        context=pruning.apply_pruned_weights(artifact.context, weights),
        files=(RunFile(PRUNED_WEIGHTS_FILENAME),),
    )


def export_onnx(artifact: GraphArtifact, job: ExportJob) -> OnnxArtifact:
    """Lower the graph to ONNX at the requested precision, and verify the bytes that will be written."""
    options = job.options
    context = artifact.context
    filename = get_onnx_filename(options.resolved_precision, context.is_pruned)
    spec = context.spec
    # User code or a hub configuration can change the metadata without changing the graph.
    metadata = spec.task, spec.class_names, spec.keypoint_shape, spec.stride
    build_key = compute_build_key(
        context.fingerprint,
        context.spec.preprocessing,
        metadata,
        context.dataset_fingerprint,
        options.onnx_build_options,
    )
    if context.shared_budget:  # it is validated against another reference than a file of `export`
        build_key = compute_build_key(build_key, context.shared_budget.reference_size)
    reference_model = CheckpointReference(context, options)
    model = artifact.loaded_context.model

    def create_artifact(onnx_file: VerifiedArtifact, is_stored: bool = False) -> OnnxArtifact:
        if not is_stored:
            onnx_file = replace(onnx_file, checks=[*artifact.loaded_context.preprocessing_checks, *onnx_file.checks])
        assert onnx_file.onnx is not None
        outputs_filename = get_reference_outputs_filename(filename)
        outputs_key = compute_build_key(compute_sha256(onnx_file.content), options.keep_images)
        reference_outputs = None
        if not is_stored or not artifact.writer.has_file(outputs_filename, outputs_key):
            reference_outputs = record_reference_outputs(context, options, onnx_file.content)
        return OnnxArtifact(
            content=onnx_file.content,
            precision=options.resolved_precision,
            metadata=onnx_file.onnx.metadata,
            is_pruned=context.is_pruned,
            build_key=build_key,
            reference_model=reference_model,
            writer=artifact.writer,
            files=(
                *artifact.files,
                RunFile(outputs_filename, outputs_key, reference_outputs),
                RunFile(filename, build_key, None if is_stored else onnx_file),
            ),
            supporting_files=artifact.supporting_files,
            generate_fallbacks=generate_artifacts,
            origin=CheckpointOrigin(artifact.source, model.spec.imgsz, model.training_size, onnx_file),
        )

    candidates = generate_onnx_candidates(context, options)  # lazy, and shared with the fallbacks

    def generate_artifacts() -> Iterator[OnnxArtifact]:
        return map(create_artifact, candidates)

    if options.tune:
        create_runner = partial(_create_tuning_runner, reference_model, job)
        return create_artifact(select_fastest_onnx(context, options, create_runner))
    stored_file = artifact.writer.read_file(filename, build_key)
    if stored_file:
        return create_artifact(stored_file, is_stored=True)
    return create_artifact(next(candidates))


def _create_tuning_runner(reference_model: CheckpointReference, job: ExportJob, onnx_content: bytes) -> Runner:
    backend = job.backend
    if not backend.is_simulated_on_cpu:
        thread_count = resolve_thread_count(job.options.threads)
        return backend.create_deployed_runner(onnx_content, job.options.resolved_precision, thread_count)
    compiled = compile_and_verify(onnx_content, job.options.resolved_precision, reference_model, job)
    return backend.create_compiled_runner(compiled.content)
