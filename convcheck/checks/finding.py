"""What a check can say."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    cause: str
    step: int | None
    where: str | None
    message: str
    """What went wrong and how far from normal; then, on a line of its own, what to do."""
    severity: Literal["failure", "warning"] = "failure"


@dataclass(frozen=True)
class Suspect:
    """Too mild to fail a case, but the likely cause if a signal leaves its band. Else a warning, or nothing."""

    finding: Finding
    warn: bool = True


@dataclass(frozen=True)
class NotChecked:
    check: str
    reason: str
    due: bool = False
    """Whether it should have run. That is a warning, and an error under --strict. Otherwise it cannot apply."""


Verdicts = Iterator[Finding | Suspect | NotChecked]


def more(count: int, noun: str, verb: str = "affected") -> str:
    """For the rest of a list whose first item has been named."""
    return (
        "" if count < 1 else f" {count} more {noun} is {verb}." if count == 1 else f" {count} more {noun}s are {verb}."
    )


def some(items: Sequence[object], most: int = 6) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


def percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.0995 else f"{100 * share:.2g}%"


def scale_text(scale: float) -> str:
    exponent = math.log2(scale) if 0 < scale < math.inf else 0.5
    return f"2^{exponent:.0f}" if exponent.is_integer() and not 0 <= exponent <= 10 else f"{scale:g}"
