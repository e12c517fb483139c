"""What a check reports: a finding, a suspect or a check that did not run. Also the formatting that messages share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

Severity = Literal["failure", "warning"]
NEEDS_REFERENCE = "the checks that need a reference"
"""What a case lists as not checked if it was not compared with a reference."""


class Located(Protocol):
    """An event or a place that was traced to a line. If that line is a library's, `caller` is the program's own."""

    @property
    def source(self) -> str | None: ...
    @property
    def caller(self) -> str | None: ...


@dataclass(frozen=True)
class Finding:
    cause: str
    step: int | float | None
    """An integer, unless it comes from a log that counts in fractions of an epoch."""
    where: str | None
    """The name of a module or a tensor."""
    message: str
    """The whole text: `seen`, `remedy` and any remarks, each on a line of its own."""
    severity: Severity = "failure"
    source: str | None = None
    """FILE:LINE, if the fault was traced to a line of the program."""
    remedy: str | None = None
    seen: str | None = None
    """What went wrong, and how far it is from normal."""
    expected: str | None = None
    """The value or the range that a healthy run would have."""
    unit: str = "step"
    """What `step` counts. A finished run's log may have only epochs, or only entries."""
    source_text: str | None = None
    """The text of the line that `source` names, if the file could be read."""
    accepted: str | None = None
    """The CAUSE@PLACE under `accept:` that matches the finding. Its severity is then "warning"."""
    in_fp32_too: bool = False
    """Whether a rerun of the case in fp32 had an inf or NaN too, so that no change of precision can remove it."""
    depends_on_dtype: bool = False
    """Whether the finding is that a module differs from its own fp32 copy, so that keeping it in fp32 may remove it."""

    def with_remarks(self, *remarks: str) -> Finding:
        return replace(self, message="\n".join([self.message, *remarks]))

    def also_seen(self, sentence: str) -> Finding:
        """Add a sentence to what was seen, before the remedy."""
        seen = f"{self.seen} {sentence}"
        return replace(self, seen=seen, message=seen + self.message.removeprefix(self.seen or ""))

    def at_call(self, what: str, call: Located | None) -> Finding:
        """Add the line of the call that the finding is about. `what` starts the sentence: "The optimizer was built"."""
        if call is None or self.seen is None:
            return self
        return replace(self.also_seen(f"{what} at {describe_line(call)}."), source=call.source)

    def with_text(self, change: Callable[[str], str]) -> Finding:
        """Apply a function to each text that convcheck wrote."""
        where, source, remedy, seen, expected = (
            part and change(part) for part in (self.where, self.source, self.remedy, self.seen, self.expected)
        )
        message = change(self.message)
        return replace(self, where=where, message=message, source=source, remedy=remedy, seen=seen, expected=expected)


def found(
    cause: str,
    step: float | None,
    where: str | None,
    seen: str,
    remedy: str | None,
    *,
    expected: str | None = None,
    source: str | None = None,
    severity: Severity = "failure",
) -> Finding:
    """Build a finding. Give a step, a place or a source line only if it was measured."""
    message = f"{seen}\n{remedy}" if remedy else seen
    return Finding(cause, step, where, message, severity, source, remedy, seen, expected)


@dataclass(frozen=True)
class Suspect:
    """A finding that is too mild to fail a case by itself, but is the likely cause if a signal leaves its band."""

    finding: Finding
    warn: bool = True
    """Whether to report the finding as a warning if it explains no failure. Otherwise it is dropped."""
    cannot_explain: tuple[str, ...] = ()
    """The band failures, by cause, that this fault could not have produced."""


@dataclass(frozen=True)
class Shared:
    """A fault that the reference has too, or might have if there is none. It becomes a warning."""

    finding: Finding


@dataclass(frozen=True)
class NotChecked:
    """A check that could not run. It never counts as passed."""

    check: str
    reason: str
    due: bool = False
    """Whether the check applies to this case and should have run. If so, it is a warning (an error with --strict)."""
    is_whole_loss: bool = False
    """Whether the training loss went unjudged at every step. A pass must then not claim that the loss tracked fp32."""


Verdicts = Iterator[Finding | Suspect | Shared | NotChecked]


def more(count: int, noun: str, verb: str = "affected") -> str:
    """Count the rest of a list whose first item has been named: " 3 more tensors are affected."."""
    if count < 1:
        return ""
    return f" 1 more {noun} is {verb}." if count == 1 else f" {count} more {noun}s are {verb}."


def some(items: Sequence[object], most: int = 6) -> str:
    """List the first items and count the rest: "a, b and 4 more"."""
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


def percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.0995 else f"{100 * share:.2g}%"


def estimate_text(mean: float, error: float | None) -> str:
    """Format a mean with its standard error."""
    return f"{mean:.2g}" + (f" ± {error:.1g}" if error else "")


def step_text(step: float) -> str:
    return f"{step:.0f}" if step == int(step) else f"{step:.3g}" if step < 1 else f"{round(step, 2):.12g}"


def describe_line(place: Located) -> str | None:
    """Return "train.py:12", or for a line of a library "timm/rope.py:3 (called from train.py:12)"."""
    if place.source is None:
        return None
    line = place.source.rpartition("-packages/")[2]
    return f"{line} (called from {place.caller})" if place.caller else line


def module_text(name: str, module_class: str | None = None) -> str:
    """Name a module: `head` or `module 0 (Linear)`. A bare number, as a Sequential gives, would read as a quantity."""
    text = f"module {name}" if name[:1].isdigit() else name
    return f"{text} ({module_class})" if module_class else text


def scale_text(scale: float) -> str:
    exponent = math.log2(scale) if 0 < scale < math.inf else 0.5
    return f"2^{exponent:.0f}" if exponent.is_integer() and not 0 <= exponent <= 10 else f"{scale:g}"
