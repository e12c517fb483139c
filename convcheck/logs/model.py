"""The types of this package: a `Table` is a file as it was read, and a `Log` holds the curves that are judged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from convcheck.core.errors import UsageError
from convcheck.core.findings import Finding, Severity, found, step_text
from convcheck.trace.signals import Series

LINE = "line number"
"""The column that orders console output which has no usable step."""


class Unreadable(UsageError):
    """A log cannot be judged. The message says why."""


@dataclass(frozen=True)
class Column:
    """The cells of a column that are not empty, with their row numbers, in the order of the file."""

    rows: np.ndarray
    values: Series


@dataclass(frozen=True)
class Ending:
    """A sign, apart from the numbers, that the run did not end as planned."""

    kind: Literal["interrupted", "crashed", "non-finite"]
    seen: str


@dataclass(frozen=True)
class Table:
    """The columns of one run, by name. The step is a column like any other."""

    columns: dict[str, Callable[[], Column]]
    """A column raises `Unreadable` only when it is asked for, so one that is not judged may hold anything."""
    run: str = ""
    """The name of the run, if the file holds several."""
    notes: list[str] = field(default_factory=list)
    step_columns: list[str] = field(default_factory=list)
    """Columns that are known to count steps, whatever their names."""
    shares_steps: bool = False
    """Whether the step column is shared with other runs or series, and so may continue after this run's loss ends."""
    restarts: dict[str, dict[int, float]] = field(default_factory=dict)
    """The restarts that the file itself marks. For each column: the index of the next value, and the restart's step."""
    ending: Ending | None = None


@dataclass(frozen=True)
class Curve:
    """One logged quantity over the course of a run."""

    name: str
    steps: Series
    """Strictly increasing."""
    values: Series
    unit: str = "step"
    """What `steps` counts: "step", "epoch", "line" or "entry"."""
    nan_before_restart: float | None = None
    """The first step with an inf or NaN among the values that a restart has replaced."""
    replaced: int = 0
    """The number of steps whose values a restart has replaced."""
    attempts: tuple[Curve, ...] = ()
    """The curve as it stood just before each of the restarts that replaced the most."""

    def __len__(self) -> int:
        return len(self.steps)

    def select(self, index: slice | list[int] | np.ndarray) -> Curve:
        return Curve(self.name, self.steps[index], self.values[index], self.unit)

    def finite(self) -> Curve:
        is_finite = np.isfinite(self.values)
        return self if is_finite.all() else self.select(is_finite)

    def describe_step(self, step: float) -> str:
        """Return, for example, "step 700" or "epoch 1.5"."""
        return f"{self.unit} {step_text(step)}"

    def failure(self, cause: str, step: float, seen: str, remedy: str) -> Finding:
        return self._finding(cause, step, seen, remedy, "failure")

    def warning(self, cause: str, step: float, seen: str, remedy: str | None = None) -> Finding:
        return self._finding(cause, step, seen, remedy, "warning")

    def _finding(self, cause: str, step: float, seen: str, remedy: str | None, severity: Severity) -> Finding:
        step = int(step) if step == int(step) else float(step)
        return replace(found(cause, step, self.name, seen, remedy, severity=severity), unit=self.unit)


def as_warning(finding: Finding, remark: str) -> Finding:
    """Turn a failure into a warning. The remark, which says why, takes the place of the remedy."""
    return replace(finding, severity="warning", remedy=None, message=f"{finding.seen}\n{remark}")


@dataclass(frozen=True)
class Log:
    """The curves of one run. It has a training loss, a held-out loss, or both."""

    name: str
    loss: Curve | None
    held_out: Curve | None = None
    scale: Curve | None = None
    gradient: Curve | None = None
    notes: list[str] = field(default_factory=list)
    """How the file was interpreted, for the reports."""
    problem: str | None = None
    """Why a part of the run cannot be judged."""
    held_out_is_named: bool = False
    """Whether the user chose the held-out column. If so, it is taken to measure the same thing as the training loss."""
    peers: list[Log] = field(default_factory=list)
    """Further losses with their held-out losses, if there are several and no total. Each is judged."""
    terms: list[Curve] = field(default_factory=list)
    """All other losses, such as the terms of a total. They are only checked for inf and NaN."""
    ending: Ending | None = None

    @property
    def losses(self) -> list[Curve]:
        return [curve for log in (self, *self.peers) for curve in (log.loss, log.held_out) if curve]
