"""Whether data-parallel ranks draw the same noise for different samples."""

from __future__ import annotations

import itertools
import math

from convcheck.core.findings import Finding, found, more
from convcheck.trace.events import Step
from convcheck.trace.flaw_events import Draw, Draws
from convcheck.trace.reader import Trace

_FEWEST_STEPS = 2
"""What is drawn alike at only one step is set-up, such as a lazy module's weights."""
_REMEDY = "Once the model is built, seed each data-parallel rank differently, as with torch.manual_seed(seed + rank)."


def duplicate_noise(ranks: list[Trace]) -> Finding | None:
    for ours, theirs in itertools.combinations(ranks, 2):
        if ours.data_group == theirs.data_group:
            continue
        by_step = {x.step: shared for x in ours.probed(Draws) if (shared := _shared(x, ours, theirs))}
        if len(by_step) < _FEWEST_STEPS:
            continue
        step = min(by_step)
        draw = max(by_step[step], key=lambda x: math.prod(x.shape))
        seen = (
            f"Ranks {ours.rank} and {theirs.rank} train on different samples, and draw the same {draw.distribution} "
            f"numbers for them, of shape {draw.shape}"
        )
        seen += f", at {draw.source}" if draw.source else ""
        seen += f", called from {draw.caller}." if draw.caller else "."
        seen += more(len(by_step[step]) - 1, "draw", "shared")
        return found("duplicate-noise", step, f"rank {theirs.rank}", seen, _REMEDY, source=draw.source)
    return None


def _shared(drawn: Draws, ours: Trace, theirs: Trace) -> list[Draw]:
    records = [next((x for x in trace.steps if x.step == drawn.step), None) for trace in (ours, theirs)]
    if records[0] is None or records[1] is None:
        return []
    own = _own_rows(records[0], records[1])
    others = {_identity(x) for each in theirs.probed(Draws) if each.step == drawn.step for x in each.draws}
    backwards = max(records[0].backwards, 1)
    per_sample = [x for x in drawn.draws if _is_per_sample(x, own, backwards)]
    # A line that draws in other shapes too goes over weights, one of which may have as many rows as the batch.
    other_lines = {(x.source, x.caller) for x in drawn.draws if x not in per_sample}
    return [
        x
        for x in per_sample
        if _identity(x) in others
        and (x.source, x.caller) not in other_lines
        and not _is_split(x, drawn.inputs, ours.world)
    ]


def _identity(draw: Draw) -> tuple[object, ...]:
    return draw.distribution, tuple(draw.shape), draw.state


def _own_rows(ours: Step, theirs: Step) -> set[int]:
    """The rows of the inputs that differ between the two ranks."""
    return {inputs.rows for key, inputs in ours.data.items() if inputs != theirs.data.get(key)}


def _is_per_sample(draw: Draw, rows: set[int], backwards: int) -> bool:
    """Whether it is drawn for this rank's batch. A draw for the global batch is larger, and is then split."""
    if draw.distribution == "integer" and not draw.is_input:  # it may be indices, each rank's into its own shard
        return False
    if draw.in_dataset:
        return draw.count in rows
    return draw.shape[0] * backwards in rows and draw.count % backwards == 0


def _is_split(draw: Draw, inputs: list[list[int]], world: int) -> bool:
    """Whether it is for the global batch of a model whose batch is not its first dimension."""
    return any(
        draw.shape[:at] == shape[:at] and draw.shape[at] == shape[at] * world and draw.shape not in inputs
        for shape in inputs
        for at in range(1, min(len(shape), len(draw.shape)))
    )
