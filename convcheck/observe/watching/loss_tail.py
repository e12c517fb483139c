"""Finds an inf or NaN that the last operators before the loss made, as `total / mask.sum()` does for an empty mask.

That code is usually outside the model, so it cannot be run again. Its autograd nodes are still there, and the job's own
backward pass shows which of them first returns an inf or NaN. A node has no source line, so the line is that of the
node with the same name and position in the last sample.
"""

from __future__ import annotations

import functools
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch

from convcheck.observe.graph import SiteMap, nodes_of
from convcheck.observe.measure import find_non_finite
from convcheck.observe.tensors import dtype_name, is_float
from convcheck.observe.wrapping import Probing
from convcheck.trace.events import Origin
from convcheck.trace.shadow_events import Place

Position = tuple[int, str]
"""How many nodes before the loss a node was created, and its name."""
_MAX_NODES = 64


def locate_tail(loss: Any, sites: SiteMap) -> dict[Position, Place]:
    """Call this in a sample, before the backward pass."""
    known = {position: sites.forward_site(node) for position, node in _find_tail(loss).items()}
    return {position: sites.to_place(site) for position, site in known.items() if site}


class TailSearch:
    """Hooks the nodes of a loss that is not finite. The hooks only read, and go away with the graph."""

    def __init__(self, loss: Any, places: dict[Position, Place], step: int) -> None:
        self.origin: Origin | None = None
        self._step, self._has_ended = step, False
        for position, node in _find_tail(loss).items():
            if position in places:
                # Unlike `_saved_*`, these do not make activation checkpointing recompute anything.
                saved = [getattr(getattr(node, x), "data", None) for x in dir(node) if x.startswith("_raw_saved_")]
                has_finite_saved = not find_non_finite(_floats(saved))
                node.register_hook(functools.partial(self._inspect, places[position], has_finite_saved))

    def _inspect(self, place: Place, has_finite_saved: bool, returned: Any, received: Any) -> None:
        if self._has_ended:
            return
        with Probing(), suppress(RuntimeError):  # an error here would end the job's backward pass
            spoiled = next((x for x in _floats(returned) if find_non_finite([x])), None)
            self._has_ended = spoiled is not None
            if spoiled is not None and has_finite_saved and not find_non_finite(_floats(received)):
                self.origin = Origin(
                    **asdict(replace(place, phase="backward")),
                    step=self._step,
                    value="NaN" if spoiled.isnan().any() else "inf",
                    dtype=dtype_name(spoiled.dtype),
                    from_finite=True,
                    overflow=False,
                    backward_of=place.operator,
                )


def _find_tail(loss: Any) -> dict[Position, Any]:
    nodes = nodes_of([loss])
    positions = {(nodes[0]._sequence_nr() - node._sequence_nr(), node.name()): node for node in nodes}
    return {position: node for position, node in positions.items() if 0 <= position[0] < _MAX_NODES}


def _floats(values: Any) -> list[torch.Tensor]:
    return [x for x in values if is_float(x)]
