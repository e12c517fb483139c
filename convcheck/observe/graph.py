"""The autograd graph behind a loss."""

from __future__ import annotations

from typing import Any


def nodes_of(roots: list[Any]) -> set[Any]:
    nodes: set[Any] = set()
    waiting = [getattr(root, "grad_fn", None) for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting.extend(child for child, _ in node.next_functions)
    return nodes
