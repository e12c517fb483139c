"""The autograd graph behind a loss."""

from __future__ import annotations

from typing import Any


def nodes_of(roots: list[Any]) -> list[Any]:
    """In an order that is the same in every run."""
    nodes: dict[Any, None] = {}
    waiting = [getattr(root, "grad_fn", None) for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting.extend(child for child, _ in node.next_functions)
    return list(nodes)
