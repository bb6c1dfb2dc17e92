"""Build the report of `inspect` from a loaded model."""

import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np

from repvit_deploy.backends.base import Backend
from repvit_deploy.backends.registry import get_backend
from repvit_deploy.core.errors import UserError
from repvit_deploy.core.options.measurement import InspectOptions
from repvit_deploy.core.spec import ProgressCallback
from repvit_deploy.data.images import iterate_batches
from repvit_deploy.evaluation.latency.model_statistics import profile_model_file
from repvit_deploy.frontend.graph.activation_statistics import (
    collect_activation_moments,
    find_activation_anomalies,
    find_wide_concats,
    is_channel_concat,
)
from repvit_deploy.frontend.graph.counts import count_node_flops, count_parameters
from repvit_deploy.frontend.graph.graph import get_example_shape, get_layer_name
from repvit_deploy.frontend.graph.layer_groups import LayerGroups
from repvit_deploy.storage.checkpoint_source import CheckpointSource
from repvit_deploy.storage.reports import Finding, InspectReport, LayerReport
from repvit_deploy.workflows.export.context import ExportContext, load_export_context
from repvit_deploy.workflows.export.onnx_export import export_temporary_onnx

_MAX_IMAGE_COUNT = 32


def inspect_layers(source: CheckpointSource, options: InspectOptions, progress: ProgressCallback) -> InspectReport:
    backend = get_backend(options.target)
    backend.check_installation()
    context = load_export_context(source, progress, check_normalization=False)
    graph = context.graph
    rewrite_result = context.get_verified_graph().rewrite_result
    groups = LayerGroups(context.model.original_module)
    nodes_by_group = groups.partition_nodes(graph)

    batches = _load_batches(context)
    activation_moments = collect_activation_moments(graph, batches)
    layer_ms, findings = _profile_on_backend(context, backend)
    findings += find_activation_anomalies(activation_moments, {nodes[-1] for nodes in nodes_by_group.values()})
    findings += find_wide_concats(graph)
    latency_fractions = _compute_latency_fractions(layer_ms, groups)

    layers = []
    for name, nodes in nodes_by_group.items():
        output_shape = get_example_shape(nodes[-1])
        output_moments = activation_moments.get(nodes[-1])
        concat_widths = [get_example_shape(node)[1] for node in nodes if is_channel_concat(node)]
        layers.append(
            LayerReport(
                name=name or get_layer_name(nodes[0]),
                kind=groups.class_names[name],
                shape=tuple(output_shape),
                channels=output_shape[1] if len(output_shape) > 1 else 1,
                concat_width=max(concat_widths, default=None),
                parameters=count_parameters(nodes),
                flops=sum(map(count_node_flops, nodes)) // context.spec.batch,
                latency_share=latency_fractions.get(name, 0.0) if layer_ms else None,
                folds=[fold for fold in rewrite_result.folds if groups.find_group(fold.layer) == name],
                left=[node for node in rewrite_result.unfused_nodes if groups.find_group(node.layer) == name],
                activations=output_moments.summarize_channels() if output_moments else None,
            )
        )
    image_count = len(batches) * context.spec.batch
    return InspectReport(target=options.target, images=image_count, layers=layers, findings=findings)


def _load_batches(context: ExportContext) -> list[np.ndarray]:
    """Return the input batches for the activation statistics: none without --data."""
    dataset = context.dataset
    if dataset is None:
        return []
    context.progress("Measuring activations")
    images = dataset.load_preprocessed_images(dataset.held_out + dataset.calibration, context.spec)
    return [batch for _, batch in iterate_batches(islice(images, _MAX_IMAGE_COUNT), context.spec)]


def _profile_on_backend(context: ExportContext, backend: Backend) -> tuple[dict[str, float], list[Finding]]:
    """Return the milliseconds per layer of the ONNX export on the CPU, and a finding if `backend` rejects it."""
    layer_ms: dict[str, float] = {}
    try:
        with tempfile.TemporaryDirectory() as temporary_directory:
            model_file = export_temporary_onnx(context, "the export", Path(temporary_directory), backend.name)
            layer_ms = profile_model_file(model_file, thread_count=1).layers
            backend.check_onnx_support(model_file.path.read_bytes(), model_file.shape, context.progress)
    except UserError as error:
        return layer_ms, [Finding(kind="rejected", layer=backend.name, detail=str(error).splitlines()[0])]
    return layer_ms, []


def _compute_latency_fractions(layer_ms: dict[str, float], groups: LayerGroups) -> dict[str, float]:
    """Return each group's fraction of the total time, which includes the `(<operator>)` entries of no layer."""
    total_ms = sum(layer_ms.values())
    group_ms: dict[str, float] = defaultdict(float)
    for layer_name, duration_ms in layer_ms.items():
        if not layer_name.startswith("("):
            group_ms[groups.find_group(layer_name)] += duration_ms
    return {name: duration_ms / total_ms for name, duration_ms in group_ms.items()}
