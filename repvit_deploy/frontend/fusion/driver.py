"""Apply rewrite rules until a fixed point, and record the folds and the nodes that remain unfused."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import fx

from repvit_deploy.core.errors import CheckFailed, summarize_error
from repvit_deploy.frontend.fusion.rule import MatchFailure, Rule
from repvit_deploy.frontend.graph.counts import get_operator_name
from repvit_deploy.frontend.graph.graph import Graph, get_layer_name, is_erased
from repvit_deploy.frontend.graph.matchers import match_sum
from repvit_deploy.storage.manifest import Fold, UnfusedNode

type Phase = Sequence[Rule]
type _FailureReasons = dict[fx.Node, dict[Rule, str]]  # the latest `MatchFailure` of each rule at each node

_MAX_SWEEPS = 100


@dataclass
class RewriteResult:
    graph: Graph
    folds: list[Fold] = field(default_factory=list)
    unfused_nodes: list[UnfusedNode] = field(default_factory=list)

    def apply_phases(self, phases: Sequence[Phase]) -> "RewriteResult":
        """Rewrite a copy with further `phases`, which must remove no batch norm or add listed in `unfused_nodes`."""
        result = rewrite_graph(self.graph, phases)
        return RewriteResult(result.graph, self.folds + result.folds, self.unfused_nodes)


def rewrite_graph(graph: Graph, phases: Sequence[Phase], max_folds: int | None = None) -> RewriteResult:
    """Rewrite a copy of `graph`, running each of `phases` to its fixed point in turn. Stop after `max_folds` folds."""
    result = RewriteResult(graph.copy())
    failure_reasons: _FailureReasons = defaultdict(dict)
    for phase in phases:
        for _ in range(_MAX_SWEEPS):
            previous_fold_count = len(result.folds)
            for rule in phase:
                for node in result.graph.nodes:
                    if len(result.folds) == max_folds:
                        return result
                    if node.op == "call_function" and not is_erased(node):
                        _apply_rule(rule, node, result, failure_reasons)
            if len(result.folds) == previous_fold_count:
                break
    result.unfused_nodes = _list_unfused_nodes(result.graph, failure_reasons)
    return result


def _apply_rule(rule: Rule, node: fx.Node, result: RewriteResult, failure_reasons: _FailureReasons) -> None:
    failure_reasons[node].pop(rule, None)
    layer_name = get_layer_name(node)  # read first, because the rule may erase the node
    try:
        fold = rule(result.graph, node)
    except MatchFailure as failure:
        failure_reasons[node][rule] = str(failure)
        return
    except (RuntimeError, ValueError) as error:
        rule_name = getattr(rule, "func", rule).__name__  # `func` unwraps a functools.partial
        raise CheckFailed(
            f"The rule {rule_name} produced an invalid graph at {layer_name}: {summarize_error(error)}"
        ) from error
    if fold is not None:
        result.folds.append(fold)


def _list_unfused_nodes(graph: Graph, failure_reasons: _FailureReasons) -> list[UnfusedNode]:
    """List the adds and batch norms of `graph` that a rule matched but could not fold."""
    unfused_nodes = []
    for node in graph.nodes:
        if not failure_reasons[node]:
            continue
        reason = "; ".join(dict.fromkeys(failure_reasons[node].values()))
        if match_sum(node):
            unfused_nodes.append(UnfusedNode(kind="add", layer=get_layer_name(node), reason=reason))
        elif get_operator_name(node) == "batch_norm":
            unfused_nodes.append(UnfusedNode(kind="BN", layer=get_layer_name(node), reason=reason))
    return unfused_nodes


def find_first_divergent_fold(
    graph: Graph, phases: Sequence[Phase], is_equivalent: Callable[[Graph], bool]
) -> Fold | None:
    """Bisect a rewrite that failed verification for the first fold after which `is_equivalent` is False.

    Return None if it is already False for the unmodified `graph`.
    """
    if not is_equivalent(graph):
        return None
    folds = rewrite_graph(graph, phases).folds

    def is_divergent(fold_index: int) -> bool:
        return not is_equivalent(rewrite_graph(graph, phases, max_folds=fold_index + 1).graph)

    # The complete rewrite is known to diverge, so the last fold is not tested.
    return folds[bisect_left(range(len(folds) - 1), True, key=is_divergent)]
