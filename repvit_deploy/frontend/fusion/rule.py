"""The interface of a rewrite rule.

A rule is called with a graph and one of its nodes. It returns None if the node does not match its pattern, and raises
`MatchFailure` if the node matches but a precondition does not hold; in both cases the graph is unchanged. Otherwise it
edits the graph and returns a `Fold` that records the edit.
"""

from collections.abc import Callable

from torch import fx

from repvit_deploy.frontend.graph.graph import Graph, get_layer_name
from repvit_deploy.storage.manifest import Fold

type Rule = Callable[[Graph, fx.Node], Fold | None]


class MatchFailure(Exception):
    """A precondition of a rule does not hold. The message is shown to the user as the reason."""


def require_condition(condition: object, reason: str) -> None:
    """Raise `MatchFailure` with `reason` unless `condition` is true."""
    if not condition:
        raise MatchFailure(reason)


def require_single_consumer(node: fx.Node) -> None:
    """Raise `MatchFailure` unless `node` has one consumer, so that a rewrite may change or remove its value."""
    require_condition(len(node.users) == 1, f"the output of {get_layer_name(node)} has another consumer")
