"""A log as it was read, and the curves of it that are judged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from convcheck.core.errors import UsageError
from convcheck.core.findings import step_text
from convcheck.trace.signals import Series


class Unreadable(UsageError):
    """Says why a log cannot be judged."""


@dataclass(frozen=True)
class Column:
    """The cells that are filled, in the file's order."""

    rows: Series
    values: Series


@dataclass(frozen=True)
class Table:
    """One run's numbers by name. The step is a column like any other."""

    columns: dict[str, Callable[[], Column]]
    """Each is read when it is asked for, so that a column which is not judged can hold anything."""
    run: str = ""
    """Its name, in a file that holds several."""
    notes: list[str] = field(default_factory=list)
    counters: list[str] = field(default_factory=list)
    """Columns that count the steps, whatever their names."""
    shares_steps: bool = False
    """Whether its steps are also those of other runs, or of series that count in their own way."""


@dataclass(frozen=True)
class Curve:
    name: str
    steps: Series
    """Strictly increasing."""
    values: Series
    unit: str = "step"
    abandoned_nan: float | None = None
    """The first step at which it was not finite, in a part that a restart has replaced."""

    def __len__(self) -> int:
        return len(self.steps)

    def part(self, kept: object) -> Curve:
        return Curve(self.name, self.steps[kept], self.values[kept], self.unit)  # type: ignore[call-overload]

    def finite(self) -> Curve:
        return self.part(np.isfinite(self.values))

    def place(self, step: float) -> str:
        return f"{self.unit} {step_text(step)}"


@dataclass(frozen=True)
class Log:
    name: str
    loss: Curve | None
    held_out: Curve | None = None
    scale: Curve | None = None
    gradient: Curve | None = None
    notes: list[str] = field(default_factory=list)
    unread: str | None = None
    """Why a part of the run cannot be judged."""
    is_paired: bool = False
    """Whether the user named the held-out loss, and so vouches that it is the training loss's counterpart."""

    @property
    def losses(self) -> list[Curve]:
        return [curve for curve in (self.loss, self.held_out) if curve]
