"""Where a run's values are inf or NaN, and which operator made the first."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Origin, Step
from convcheck.trace.reader import Trace


@dataclass(frozen=True)
class NonFinite:
    step: int
    kind: Literal["loss", "gradient", "update", "buffer", "metric"]
    name: str | None
    skipped: bool

    @property
    def in_training(self) -> bool:
        return self.kind in ("loss", "gradient", "update")

    def __str__(self) -> str:
        if self.name is None:
            return f"The {self.kind}"
        return f"The metric {self.name}" if self.kind == "metric" else f"The {self.kind} of {self.name}"


def _in_record(record: Step) -> Iterator[NonFinite]:
    def names(table: dict[str, float]) -> list[str]:
        return [name for name, value in table.items() if not math.isfinite(value)]

    if record.loss is not None and not math.isfinite(record.loss):
        yield NonFinite(record.step, "loss", None, record.skipped)
    if not record.skipped:
        # Backward runs from the last layer to the first, so the last such gradient is the nearest to the cause.
        yield from (NonFinite(record.step, "gradient", name, False) for name in names(record.gradients)[-1:])
        yield from (NonFinite(record.step, "update", name, False) for name in names(record.updates)[:1])
    yield from (NonFinite(record.step, "buffer", name, record.skipped) for name in names(record.buffers)[:1])


def non_finite(ranks: list[Trace]) -> list[NonFinite]:
    """Lists a run's infs and NaNs, in the order in which they happened."""
    values = [x for trace in ranks for record in trace.records for x in _in_record(record)]
    for trace in ranks:
        for name, logged in trace.metrics.items():
            values += [NonFinite(step, "metric", name, False) for step, x in logged.items() if not math.isfinite(x)]
    return sorted(values, key=lambda x: x.step)


def origin_of(evidence: Evidence) -> tuple[Origin | None, str]:
    """Returns the operator that first made an inf or NaN, if a rerun traced it, and a sentence about it."""
    traced = [(origin, trace) for trace in evidence.probe_reruns for origin in trace.probed(Origin)]
    if not traced:
        return None, ""
    # Other ranks inherit the value through the all-reduce.
    origin, trace = min(traced, key=lambda pair: (not pair[0].from_finite, pair[0].phase != "forward"))
    if origin.phase == "optimizer":
        place = f" on {origin.module}" if origin.module else ""
    else:
        place = f" in {origin.module}" if origin.module else " outside any module"
    rank = f" on rank {trace.rank}" if trace.world > 1 else ""
    value = f"{origin.value} ({origin.dtype})"
    did = f"first made {value} from finite inputs" if origin.from_finite else f"passed on {value} that it was given"
    line = f", at {origin.source}" if origin.source else ""
    if origin.caller:
        line += f", called from {origin.caller}"
    return origin, f" {origin.operator}{place} {did}, in the {origin.phase} of step {origin.step}{rank}{line}."
