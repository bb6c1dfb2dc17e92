"""`--prune`: searching for pruned weights, reusing stored ones, and applying them to an export."""

import math
from dataclasses import replace

import safetensors.torch

from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import compute_sha256
from repvit_deploy.core.options.export import OnnxOptions
from repvit_deploy.core.spec import ProgressCallback
from repvit_deploy.evaluation.accuracy.budget import is_within_budget
from repvit_deploy.evaluation.accuracy.validator import MAX_VALIDATION_IMAGES
from repvit_deploy.frontend.pruning import pruner
from repvit_deploy.frontend.pruning.duration import estimate_first_trial_seconds
from repvit_deploy.frontend.pruning.plot import render_pruning_plot
from repvit_deploy.frontend.pruning.request import PruningRequest, PruningResult
from repvit_deploy.storage.run_directory import PRUNED_WEIGHTS_FILENAME, PRUNING_PLOT_FILENAME
from repvit_deploy.storage.transaction import VerifiedArtifact
from repvit_deploy.workflows.export.artifacts import ExportJob, RunFile
from repvit_deploy.workflows.export.context import ExportContext
from repvit_deploy.workflows.export.precision import create_held_out_validator


def is_reusable(weights: VerifiedArtifact, context: ExportContext, options: OnnxOptions) -> bool:
    """Return True if stored `weights` can replace a new search. They serve every precision, target and input type."""
    report = weights.pruning
    if report is None or report.interrupted:
        return False
    if options.prune_seconds not in (None, report.time_budget_seconds):
        return False
    if options.prune_steps not in (None, report.step_budget) or options.seed not in (0, report.seed):
        return False
    if report.data_sha256 is not None:
        return (report.data_sha256, report.max_drop) == (context.dataset_fingerprint, options.max_drop)

    # The report does not identify its dataset, so the weights are measured on this one.
    pruned_context = apply_pruned_weights(context, weights)
    if not pruned_context.is_pruned:
        return False
    forward = pruned_context.reference.original
    _, validator = create_held_out_validator(pruned_context, options, forward)
    accuracy = validator.measure_accuracy(forward)
    # An unknown search may have distilled on the training images that are withheld now.
    return accuracy.withheld_image_count == 0 and is_within_budget(accuracy, options.max_drop)


def estimate_min_pruning_seconds(context: ExportContext) -> float:
    """Estimate the time until the first trial has been evaluated and timed."""
    assert context.dataset is not None
    image_count = 0 if context.shared_budget else min(len(context.dataset.held_out), MAX_VALIDATION_IMAGES)
    return estimate_first_trial_seconds(context.graph, context.reference.samples.batches[0], image_count)


def search_pruned_models(context: ExportContext, request: PruningRequest, progress: ProgressCallback) -> PruningResult:
    """`context` must have a static float input."""
    assert context.dataset is not None
    result = pruner.prune_model(
        context.model,
        context.graph,
        context.exported_output_count,
        context.dataset,
        context.fold_identity,
        context.shared_budget,
        request,
        context.reference.samples.batches[0],
        progress,
    )
    return replace(result, report=result.report.model_copy(update={"data_sha256": context.dataset_fingerprint}))


def get_trial_weights(result: PruningResult, index: int | None) -> VerifiedArtifact:
    """Return the weights of the trial at `index`. Those for None are empty, and record that nothing was gained."""
    content = safetensors.torch.save({}) if index is None else result.weights[index]
    return VerifiedArtifact(content, [], pruning=result.report.model_copy(update={"selected_index": index}))


def search_pruned_weights(context: ExportContext, job: ExportJob) -> VerifiedArtifact:
    options = job.options
    seconds = None if options.prune_steps else options.resolved_prune_seconds
    if seconds is not None and seconds < (min_seconds := estimate_min_pruning_seconds(context)):
        raise UserError(
            f"One pruning trial of this model takes about {math.ceil(min_seconds)} s on this machine, and "
            f"--prune-seconds is {seconds:g}. Raise --prune-seconds: several times that minimum is useful."
        )
    request = PruningRequest(
        job.backend,
        options.max_drop,
        seconds=seconds,
        step_count=options.prune_steps,
        seed=options.seed,
        thread_count=options.threads or 1,
        calibration_image_count=options.calibration_images,
    )
    result = search_pruned_models(context, request, job.progress)
    return get_trial_weights(result, result.report.selected_index)


def create_pruning_files(weights: VerifiedArtifact) -> list[RunFile]:
    report = weights.pruning
    assert report is not None
    # Each search has its own key, so the run retains the weights that it displaces.
    build_key = compute_sha256(report.model_dump_json().encode())
    files = [RunFile(PRUNED_WEIGHTS_FILENAME, build_key, weights)]
    if report.trials:
        files.append(RunFile(PRUNING_PLOT_FILENAME, build_key, VerifiedArtifact(render_pruning_plot(report), [])))
    return files


def apply_pruned_weights(context: ExportContext, weights: VerifiedArtifact) -> ExportContext:
    """Return the pruned context, or `context` itself if the search accepted no faster model."""
    if weights.pruning is None or weights.pruning.selected_index is None:
        return context
    pruned_graph = pruner.load_pruned_graph(context.graph, context.fold_identity, weights.content)
    return replace(context, pruned_graph=pruned_graph, unpruned_context=context)
