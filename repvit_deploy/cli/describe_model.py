"""The output of `inspect`."""

from collections import defaultdict

from repvit_deploy.cli.describe_folds import describe_folds
from repvit_deploy.cli.formatting import format_names, format_shape
from repvit_deploy.cli.terminal import Document, Table
from repvit_deploy.storage.reports import Finding, InspectReport, LayerReport


def describe_inspection(report: InspectReport) -> Document:
    document: Document = [_create_cost_table(report.layers)]
    activation_rows = []
    for layer in report.layers:
        if layer.activations:
            values = layer.activations.mean, layer.activations.variance, layer.activations.maximum
            activation_rows.append((layer.name, *(f"{value:.3g}" for value in values)))
    if activation_rows:
        document.append(Table((f"Outputs on {report.images} images", "Mean", "Variance", "Maximum"), activation_rows))
    folds = [fold for layer in report.layers for fold in layer.folds]
    unfused_nodes = [node for layer in report.layers for node in layer.left]
    document += describe_folds(folds, unfused_nodes, verbose=True)
    document.append(_create_findings_table(report.findings) if report.findings else "Nothing to flag.")
    if not activation_rows:
        document.append("Add --data to check activations and BN statistics too.")
    return document


def _create_cost_table(layers: list[LayerReport]) -> Table:
    rows = [
        (
            layer.name,
            layer.kind,
            format_shape(layer.shape[1:]),
            str(layer.concat_width) if layer.concat_width else "",
            f"{layer.parameters:,}",
            f"{layer.flops / 1e6:.1f}",
            "" if layer.latency_share is None else f"{layer.latency_share:.1%}",
            str(len(layer.folds)) if layer.folds else "",
        )
        for layer in layers
    ]
    return Table(("Layer", "Kind", "Output", "Concat", "Params", "MFLOPs", "Time", "Folds"), rows, text_columns=(0, 1))


def _create_findings_table(findings: list[Finding]) -> Table:
    """Return one row for each kind of finding. The JSON report lists every finding."""
    findings_by_kind = defaultdict(list)
    for finding in findings:
        findings_by_kind[finding.kind].append(finding)
    rows = [
        (kind, str(len(group)), format_names(finding.layer for finding in group), group[0].detail)
        for kind, group in findings_by_kind.items()
    ]
    return Table(("Flag", "Count", "Layers", "In the first of them"), rows, text_columns=(0, 2, 3))
