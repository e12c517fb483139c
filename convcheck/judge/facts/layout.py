"""Ways of splitting a model over ranks that leave no record of where each piece belongs."""

from __future__ import annotations

import math

from convcheck.trace.reader import Trace

_READABLE = "convcheck can judge DDP, FSDP2, tensor parallelism on DTensors, and ZeRO."


def unreadable_layout(ranks: list[Trace], reference: Trace | None = None) -> str | None:
    described = [trace for trace in ranks if trace.models and trace.records]
    why = _by_layers(described) or (reference and _by_hand(described, reference)) if len(described) > 1 else None
    return f"convcheck cannot judge it: {why}.\n{_READABLE}" if why else None


def _by_layers(ranks: list[Trace]) -> str | None:
    first = ranks[0]
    for other in ranks[1:]:
        if apart := sorted(first.models[0].tensors.keys() ^ other.models[0].tensors.keys()):
            return f"only one of ranks {first.rank} and {other.rank} has {apart[0]}, as under pipeline parallelism"
        if (first.records[0].loss is None) != (other.records[0].loss is None) and other.records[0].backwards:
            return f"only one of ranks {first.rank} and {other.rank} has a loss, as under pipeline parallelism"
    return None


def _by_hand(ranks: list[Trace], reference: Trace) -> str | None:
    """A model that is simply smaller has the same values on every rank."""
    theirs = reference.tensors
    for name, tensor in ranks[0].models[0].tensors.items():
        if name not in theirs or tensor.part or math.prod(tensor.shape) >= math.prod(theirs[name][1].shape):
            continue
        if any(trace.models[0].tensors[name].start != tensor.start for trace in ranks):
            shapes = f"of shape {tensor.shape} in place of {theirs[name][1].shape}"
            return f"its ranks hold different pieces of {name}, {shapes}, as plain tensors that do not say which"
    return None
