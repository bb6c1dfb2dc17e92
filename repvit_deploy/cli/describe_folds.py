"""The applied folds and the unfused nodes of a model."""

from collections import Counter, defaultdict

from repvit_deploy.cli.formatting import format_names
from repvit_deploy.cli.terminal import Document, Table
from repvit_deploy.core.spec import format_count
from repvit_deploy.storage.manifest import Fold, FuseReport, GraphCounts, UnfusedNode


def describe_fusion(report: FuseReport, verbose: bool) -> Document:
    rows = [
        _format_counts_row("as trained", report.as_trained),
        _format_counts_row("unused removed", report.unused_removed),
        _format_counts_row("fused", report.fused),
    ]
    return [
        Table(("", "Parameters", "Operators", "Convs", "BN", "GFLOPs"), rows),
        *describe_folds(report.folds, report.left, verbose),
    ]


def _format_counts_row(name: str, counts: GraphCounts) -> tuple[str, ...]:
    conv_count = sum(count for operator, count in counts.operators.items() if operator.startswith("conv"))
    return (
        name,
        f"{counts.parameters:,}",
        str(sum(counts.operators.values())),
        str(conv_count),
        str(counts.batch_norm_count),
        f"{counts.flops / 1e9:.3f}",
    )


def describe_folds(folds: list[Fold], unfused_nodes: list[UnfusedNode], verbose: bool) -> Document:
    """Count `folds` by rule and `unfused_nodes` by kind. With `verbose`, also list why each node is unfused."""
    rule_rows = [(rule, str(count)) for rule, count in Counter(fold.rule for fold in folds).most_common()]
    document: Document = [Table(("Folded", "Count"), rule_rows)] if rule_rows else ["Nothing to fold."]
    if not unfused_nodes:
        return document
    kind_counts = Counter(node.kind for node in unfused_nodes)
    kinds = " and ".join(format_count(count, kind) for kind, count in kind_counts.items())
    summary = f"Left as trained: {kinds}. That is harmless: the model's outputs are the same."
    if not verbose:
        return [*document, f"{summary} --verbose says why."]
    layers_by_reason = defaultdict(list)
    for node in unfused_nodes:
        layers_by_reason[node.kind, node.reason].append(node.layer)
    reason_rows = [
        (format_count(len(layers), kind), format_names(layers), reason)
        for (kind, reason), layers in layers_by_reason.items()
    ]
    return [*document, summary, Table(("Left", "Layers", "Why"), reason_rows, text_columns=(0, 1, 2))]
