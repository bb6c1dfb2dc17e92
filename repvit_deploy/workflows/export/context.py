"""The model that is being exported: its captured graph, its verified rewrites, and their reference outputs."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from repvit_deploy.core.arrays import ForwardFunction, Outputs
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.files import compute_sha256
from repvit_deploy.core.spec import Axis, ChannelOrder, FoldIdentity, Letterbox, ModelSpec, ProgressCallback, Shape
from repvit_deploy.data.dataset import Dataset
from repvit_deploy.data.samples import create_sample_inputs, get_verification_shapes
from repvit_deploy.evaluation.equivalence.preprocessing import LibraryError, verify_preprocessing
from repvit_deploy.evaluation.equivalence.reference import FLOAT64, Reference, is_numerically_unstable, require_passed
from repvit_deploy.frontend.checkpoint.library_preprocessing import create_library_preprocessing
from repvit_deploy.frontend.checkpoint.model import PROBE_BATCH_SIZE, LoadedModel, load_model
from repvit_deploy.frontend.checkpoint.normalization import require_confirmed_normalization, validate_normalization
from repvit_deploy.frontend.fusion.driver import RewriteResult, find_first_divergent_fold, rewrite_graph
from repvit_deploy.frontend.fusion.phases import TORCH_RULES, create_phases
from repvit_deploy.frontend.graph.capture import format_user_error
from repvit_deploy.frontend.graph.counts import compute_graph_counts, count_parameters
from repvit_deploy.frontend.graph.fingerprint import compute_graph_fingerprint, is_equal_except_batch_size
from repvit_deploy.frontend.graph.graph import Graph
from repvit_deploy.frontend.runners.cpu import Float64Runner, TorchRunner
from repvit_deploy.storage.checkpoint_file import is_model_config
from repvit_deploy.storage.checkpoint_source import CheckpointSource
from repvit_deploy.storage.manifest import Check, Fold, FuseReport, GraphCounts
from repvit_deploy.tasks.decoders import create_decoder
from repvit_deploy.workflows.export.cache_request import get_dataset_fingerprint, open_optional_dataset

if TYPE_CHECKING:  # slow to import, and `fuse` needs none of them
    import onnx_ir as ir

    from repvit_deploy.evaluation.accuracy.shared_budget import SharedBudget
    from repvit_deploy.onnx_passes.quantization.calibrated_model import CalibratedModel


@dataclass(frozen=True)
class VerifiedGraph:
    """A rewritten graph, and its float64 comparison with the original."""

    rewrite_result: RewriteResult
    float64_check: Check

    @property
    def graph(self) -> Graph:
        return self.rewrite_result.graph


@dataclass(frozen=True)
class ExportContext:
    """Derived values are computed on first use. A method that changes the model returns a new context."""

    model: LoadedModel
    fold_identity: FoldIdentity
    dataset: Dataset | None
    progress: ProgressCallback
    checkpoint_sha256: str
    letterbox: Letterbox | None = None  # in-graph preprocessing; the model's input is its canvas
    dynamic_axes: tuple[Axis, ...] = ()
    # A pruned model is verified against `pruned_graph`, and its accuracy is measured against `unpruned_context`.
    pruned_graph: Graph | None = None
    unpruned_context: "ExportContext | None" = None
    shared_budget: "SharedBudget | None" = None  # if set, every lossy file is validated against its reference
    # Shared by the exports of this context for several backends and precisions.
    fp32_models: "dict[tuple[Fold, ...], tuple[ir.Model, list[Check]]]" = field(default_factory=dict, init=False)
    calibrated_models: "dict[ir.Model, CalibratedModel]" = field(default_factory=dict, init=False)
    _added_assumptions: dict[str, str] = field(default_factory=dict, init=False)
    _rewrite_results: dict[tuple[str, ...], RewriteResult] = field(default_factory=dict, init=False)
    _verified_graphs: dict[tuple[Fold, ...], VerifiedGraph] = field(default_factory=dict, init=False)

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @property
    def is_pruned(self) -> bool:
        return self.pruned_graph is not None

    @property
    def dataset_fingerprint(self) -> str | None:
        return get_dataset_fingerprint(self.dataset)

    @property
    def assumptions(self) -> dict[str, str]:
        return self.model.assumptions | self._added_assumptions

    def configure_input(self, dynamic_axes: tuple[Axis, ...], channel_order: ChannelOrder | None) -> "ExportContext":
        """Return the context with `dynamic_axes`, and with uint8 input if `channel_order` is set."""
        if (dynamic_axes, channel_order) == (self.dynamic_axes, self.spec.channel_order):
            return self
        if channel_order:
            require_confirmed_normalization(self.model)
        return replace(self, model=self.model.with_uint8_input(channel_order), dynamic_axes=dynamic_axes)

    def convert_to_raw_head(self) -> "ExportContext":
        """Return the context with the output layout that in-graph NMS and the letterbox require."""
        raw_spec = create_decoder(self.spec).get_raw_spec()
        if raw_spec == self.spec:
            return self
        return replace(self, model=replace(self.model, spec=raw_spec))

    def resize_to_letterbox(self, letterbox: Letterbox | None) -> "ExportContext":
        if letterbox is None:
            return self
        return replace(self, model=self.model.with_image_size(letterbox.canvas_size), letterbox=letterbox)

    @cached_property
    def _capture(self) -> tuple[Graph, GraphCounts]:
        self.progress("Capturing the graph with dynamic axes" if self.dynamic_axes else "Capturing the graph")
        return self.model.capture_graph(self.dynamic_axes)

    @property
    def graph(self) -> Graph:
        return self.pruned_graph or self._capture[0]

    @cached_property
    def parameter_count(self) -> int:
        return count_parameters(self.graph.nodes)

    @cached_property
    def fingerprint(self) -> str:
        """The hash of the graph, weights, preprocessing and output names. Comments and versions do not affect it.

        It omits `preprocessing.crop`, so that earlier runs remain valid. An ONNX file's build key includes that.
        """
        preprocessing = self.spec.preprocessing
        # Manifests store this hash, so the text must not follow the names of classes or fields.
        preprocessing_text = (
            f"Preprocessing(fit={preprocessing.resize_method!r}, crop_fraction={preprocessing.crop_fraction!r}, "
            f"mean={preprocessing.mean!r}, std={preprocessing.std!r})"
        )
        text = f"({compute_graph_fingerprint(self.graph)!r}, {preprocessing_text}, {self.spec.output_names!r})"
        return compute_sha256(text.encode())

    @cached_property
    def preprocessing_checks(self) -> list[Check]:
        """The comparison with the preprocessing of the model's library, if there is one and the dataset has images."""
        if self.dataset is None:
            return []
        try:
            library = create_library_preprocessing(self.model)
            check = verify_preprocessing(library, self.spec, self.dataset) if library else None
        except LibraryError as error:
            self._added_assumptions["preprocessing check"] = f"skipped, because the library's code failed: {error}"
            return []
        return [check] if check else []

    @cached_property
    def reference(self) -> Reference:
        return self.create_reference(get_verification_shapes(self.spec, self.dynamic_axes))

    def create_reference(self, shapes: list[Shape]) -> Reference:
        module = self.pruned_graph.build_module() if self.pruned_graph else self.model.module
        return Reference(
            create_decoder(self.spec),
            create_sample_inputs(self.spec, self.dataset, shapes),
            _translate_forward_errors(TorchRunner(module), "run"),
            _translate_forward_errors(self._run_in_float64, "run in float64"),
            partial(self._run_in_float64, add_jitter=True),
        )

    def _run_in_float64(self, images: np.ndarray, add_jitter: bool = False) -> Outputs:
        if self.pruned_graph:
            return Float64Runner(self.pruned_graph.build_module(use_float64=True), add_jitter)(images)
        # A copy, because modules cache tensors between calls.
        return Float64Runner(copy.deepcopy(self.model.module), add_jitter)(images)

    @property
    def exported_output_count(self) -> int:
        return len(self.reference.expected_outputs[0]) - self.reference.decoder.auxiliary_output_count

    def remove_auxiliary_outputs(self, graph: Graph) -> Graph:
        exported_graph = graph.copy()
        exported_graph.select_outputs(range(self.exported_output_count))
        return exported_graph

    @cached_property
    def small_batch_context(self) -> "ExportContext | None":
        """The context at a small batch size, if that changes nothing else in the graph. Otherwise None."""
        if self.spec.batch <= PROBE_BATCH_SIZE or self.is_pruned:
            return None
        graph = self.graph
        small_context = replace(self, model=self.model.with_batch_size(PROBE_BATCH_SIZE))
        try:
            small_graph = small_context.graph
        except UserError:  # the forward accepts only its own batch size
            return None
        return small_context if is_equal_except_batch_size(graph, small_graph) else None

    def _get_rewrite_result(self, optional_rules: Sequence[str]) -> RewriteResult:
        key = tuple(optional_rules)
        if key not in self._rewrite_results:
            common_phases = create_phases(self.fold_identity)
            if key:
                optional_phases = create_phases(self.fold_identity, key)[len(common_phases) :]
                self._rewrite_results[key] = self._get_rewrite_result(()).apply_phases(optional_phases)
            else:
                self._rewrite_results[key] = rewrite_graph(self.graph, common_phases)
        return self._rewrite_results[key]

    def get_verified_graph(self, optional_rules: Sequence[str] = ()) -> VerifiedGraph:
        """Rewrite the graph and verify it in float64. Rule sets that apply the same folds share one result."""
        self.graph  # noqa: B018 - capture first, so that the progress messages are in order
        self.progress("Folding, and verifying the result in float64")
        rewrite_result = self._get_rewrite_result(optional_rules)
        folds = tuple(rewrite_result.folds)
        if folds not in self._verified_graphs:
            check = self._verify_rewrite(rewrite_result.graph, optional_rules)
            self._verified_graphs[folds] = VerifiedGraph(rewrite_result, check)
        return self._verified_graphs[folds]

    def _verify_rewrite(self, graph: Graph, optional_rules: Sequence[str]) -> Check:
        # float64 on a large batch takes minutes and gigabytes, and detects nothing more.
        if self.small_batch_context:
            small_result = self.small_batch_context.get_verified_graph(optional_rules)
            if is_equal_except_batch_size(graph, small_result.graph):
                inputs = f"the same graph at batch {PROBE_BATCH_SIZE}"
                return small_result.float64_check.model_copy(update={"inputs": inputs})

        def compare_graph(candidate: Graph) -> Check:
            return self.reference.compare_in_float64(Float64Runner(candidate.build_module(use_float64=True)))

        check = compare_graph(graph)
        if check.passed or is_numerically_unstable(check, FLOAT64):
            return require_passed(check, FLOAT64)
        self.progress("Finding the rewrite that diverges")
        phases = create_phases(self.fold_identity, optional_rules)
        fold = find_first_divergent_fold(self.graph, phases, lambda candidate: compare_graph(candidate).passed)
        return require_passed(check, FLOAT64, f"the rewrite '{fold.rule}' in {fold.layer}" if fold else "graph capture")

    def create_fuse_report(self, optional_rules: Sequence[str] = TORCH_RULES) -> FuseReport:
        rewrite_result = self._get_rewrite_result(optional_rules)
        return FuseReport(
            as_trained=self._capture[1],
            unused_removed=compute_graph_counts(self.graph.fx),
            fused=compute_graph_counts(rewrite_result.graph.fx),
            folds=rewrite_result.folds,
            left=rewrite_result.unfused_nodes,
        )


def load_export_context(
    source: CheckpointSource,
    progress: ProgressCallback,
    check_normalization: bool = True,
    dataset: Dataset | None = None,
) -> ExportContext:
    """Load the checkpoint of `source`. `dataset` is its --data, if the caller has already opened it."""
    options = source.options
    dataset = dataset or open_optional_dataset(options.data, progress)
    progress(f"Loading {source.name}")
    is_trained = not is_model_config(source.checkpoint_path)
    model = load_model(source.checkpoint_path, options, expected_sha256=source.sha256 if is_trained else None)
    model = validate_normalization(model, dataset if check_normalization and is_trained else None)
    return ExportContext(model, options.fold_identity or "auto", dataset, progress, source.sha256)


def _translate_forward_errors(forward: ForwardFunction, action: str) -> ForwardFunction:
    def run_forward(images: np.ndarray) -> Outputs:
        try:
            return forward(images)
        except Exception as error:
            cause = format_user_error(error)
            raise UserError(f"The model does not {action} on an input of {list(images.shape)}.\n{cause}") from error

    return run_forward
