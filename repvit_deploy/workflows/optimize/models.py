"""The models of a search, and their export through the stages of `export`."""

import copy
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from repvit_deploy.core.spec import ProgressCallback, Size
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.evaluation.accuracy.shared_budget import SharedBudget
from repvit_deploy.inference.run_artifacts import find_first_export_size
from repvit_deploy.storage.checkpoint_source import CheckpointSource
from repvit_deploy.storage.manifest import Accuracy, PruningTrial
from repvit_deploy.storage.run_directory import PRUNED_WEIGHTS_FILENAME, PRUNING_PLOT_FILENAME
from repvit_deploy.storage.transaction import VerifiedArtifact
from repvit_deploy.workflows.export.artifacts import ExportJob, OnnxArtifact
from repvit_deploy.workflows.export.checkpoint_stages import (
    GraphArtifact,
    export_onnx,
    list_output_filenames,
    load_checkpoint,
)
from repvit_deploy.workflows.export.compilation import compile_model
from repvit_deploy.workflows.export.context import ExportContext
from repvit_deploy.workflows.export.pruning import apply_pruned_weights
from repvit_deploy.workflows.optimize.variants import Variant


@dataclass
class ModelLoader:
    """Loads and captures the checkpoint once for each input size."""

    source: CheckpointSource
    dataset: Dataset
    variants: list[Variant]
    progress: ProgressCallback
    _graphs: dict[Size, GraphArtifact] = field(default_factory=dict, init=False)

    def create_job(self, variant: Variant) -> ExportJob:
        return ExportJob(variant.options, variant.backend, self.dataset, self.progress)

    def load_graph(self, size: Size | None) -> GraphArtifact:
        # No stored file is reused: writing the files of one size archives those of another.
        options = self.source.options.model_copy(update={"imgsz": size})
        source = replace(self.source, options=options, is_local_run=False)
        return load_checkpoint(source, self.create_job(self.variants[0]))  # the variants differ only after it

    def load_own_graph(self, requested_size: Size | None) -> GraphArtifact:
        """Load the checkpoint at its own size. The size of its run can be the result of an earlier search."""
        manifest = self.source.manifest
        size = requested_size
        if size is None and manifest:
            size = manifest.checkpoint.training_size or find_first_export_size(manifest)
        graph = self.load_graph(size or self.source.options.imgsz)
        training_size = graph.loaded_context.model.training_size
        if requested_size is None and training_size not in (None, graph.loaded_context.spec.imgsz):
            graph = self.load_graph(training_size)
        # Reject a file that is in the way now, and not after the search.
        filenames = [PRUNED_WEIGHTS_FILENAME, PRUNING_PLOT_FILENAME]
        for variant, is_pruned in product(self.variants, (False, True)):
            filenames += list_output_filenames(self.create_job(variant), is_pruned)
        graph.writer.require_replaceable(filenames)
        return graph

    def get_lossy_graph(self, size: Size, budget: SharedBudget) -> GraphArtifact:
        """Return the graph at `size`, whose exports `budget` validates."""
        if size not in self._graphs:
            self._graphs[size] = attach_budget(self.load_graph(size), budget)
        return self._graphs[size]

    def add_lossy_graph(self, graph: GraphArtifact, budget: SharedBudget) -> None:
        self._graphs[graph.static_context.spec.imgsz] = attach_budget(graph, budget)


def attach_budget(graph: GraphArtifact, budget: SharedBudget) -> GraphArtifact:
    def attach_to_context(context: ExportContext) -> ExportContext:
        # `replace` would discard the capture, the rewrites and the lowered models.
        budgeted_context = copy.copy(context)
        vars(budgeted_context).update(shared_budget=budget)
        return budgeted_context

    static_context = attach_to_context(graph.static_context)
    context = static_context if graph.context is graph.static_context else attach_to_context(graph.context)
    return replace(graph, static_context=static_context, context=context)


@dataclass(eq=False)
class SearchModel:
    """An input size and, if it is pruned, a set of weights. It is exported as one or more variants."""

    loader: ModelLoader
    budget: SharedBudget
    size: Size
    drop: float  # measured in FP32, in points
    budget_usage: float  # in FP32, as a fraction
    trial: PruningTrial | None = None
    weights: VerifiedArtifact | None = None
    latencies_ms: dict[Variant, float] = field(default_factory=dict)  # of the network; estimates unless `is_probed`
    is_probed: bool = False

    @property
    def name(self) -> str:
        size = "{}x{}".format(*self.size)
        return f"{size}, pruned to {self.trial.cost:.0%}" if self.trial else size

    @property
    def relative_cost(self) -> float:
        """A value that is proportional to the FP32 latency."""
        return math.prod(self.size) / (self.trial.speedup.value if self.trial else 1)

    @cached_property
    def graph(self) -> GraphArtifact:
        graph = self.loader.get_lossy_graph(self.size, self.budget)
        if self.weights is None:
            return graph
        return replace(graph, context=apply_pruned_weights(graph.context, self.weights))

    def estimate_latencies(self, probed_model: "SearchModel") -> None:
        scale = self.relative_cost / probed_model.relative_cost
        self.latencies_ms = {variant: scale * latency for variant, latency in probed_model.latencies_ms.items()}


@dataclass(frozen=True, eq=False)
class ExportedModel:
    """A verified file within the accuracy budget. It is in memory until the search ends."""

    model: SearchModel
    variant: Variant
    artifact: OnnxArtifact
    accuracy: Accuracy
    is_exact: bool

    @property
    def name(self) -> str:
        return f"{self.model.name}, {self.variant.name}"

    @property
    def deployed_file(self) -> VerifiedArtifact:
        return _get_deployed_file(self.artifact)


def export_variant(model: SearchModel, variant: Variant, exact_graph: GraphArtifact | None = None) -> ExportedModel:
    """Export `model` under its budget. `exact_graph` replaces its graph for a file that needs no budget."""
    job = model.loader.create_job(variant)
    artifact = compile_model(export_onnx(exact_graph or model.graph, job), job)
    if exact_graph:
        return ExportedModel(model, variant, artifact, model.budget.reference_accuracy, is_exact=True)
    file = _get_deployed_file(artifact)
    if file.engine:
        accuracy = file.engine.accuracy
    else:
        assert file.onnx is not None
        accuracy = file.onnx.checkpoint_accuracy
    assert accuracy is not None
    return ExportedModel(model, variant, artifact, accuracy, is_exact=False)


def _get_deployed_file(artifact: OnnxArtifact) -> VerifiedArtifact:
    file = artifact.files[-1].artifact
    assert file is not None
    return file
