"""Follows each case through the nights: since when it fails, what changed then, and whether it is flaky or drifting."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from convcheck.history.records import Entry, Record
from convcheck.trace.environment import changes
from convcheck.trace.signals import MAD_TO_SIGMA

_FLAKY_NIGHTS, _FLAKY_FLIPS = 14, 3
"""A flip is a change between pass and fail. A regression and its fix make two, so a third in 14 nights is flaky."""
_MAX_NIGHTS = 30
"""Older nights are left out of a trend."""
_MIN_NIGHTS_FOR_CREEP = 6
_MIN_CREEP = 0.15
"""The smallest rise in `band_used` that counts as a trend: 15 percentage points."""
_MIN_NIGHTS_FOR_RANGE = 5
_SIGMAS = 5
"""Step time or memory is unusual if it is this many standard deviations from the median of the earlier nights."""
_MIN_TIME_CHANGE, _MIN_MEMORY_CHANGE = 0.1, 0.05
"""Smaller relative changes are ignored, because a few nights can underestimate the noise of timing and allocators."""


@dataclass(frozen=True)
class Night:
    """One case's result in one run."""

    started: datetime
    entry: Entry

    @property
    def is_green(self) -> bool:
        return self.entry.outcome == "passed"

    @property
    def is_red(self) -> bool:
        return self.entry.outcome in ("failed", "error")

    @property
    def when(self) -> str:
        return f"{self.started.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


@dataclass(frozen=True)
class CaseHistory:
    suite: str
    case: str
    nights: list[Night]
    """Oldest first."""
    suite_runs: list[datetime]
    """The times at which the suite ran, with or without this case."""
    is_removed: bool = False
    """Whether a later run found that the suite no longer has this case. Being deselected by -k does not count."""

    @property
    def ran(self) -> list[Night]:
        """The nights on which the case was not skipped."""
        return [night for night in self.nights if night.entry.outcome != "skipped"]

    @property
    def red_since(self) -> str | None:
        """A message on when the case began to fail and what changed then. None if it passed the last time it ran."""
        ran = self.ran
        if not ran or ran[-1].is_green:
            return None
        last_green = max((index for index, night in enumerate(ran) if night.is_green), default=-1)
        first, count = ran[last_green + 1], len(ran) - last_green - 1
        since = f"Red since {first.when} ({count} {'night' if count == 1 else 'nights'})."
        if last_green < 0:
            return f"{since} The case has never passed in this history."
        green = ran[last_green]
        if changed := list_changes(green.entry, first.entry):
            return f"{since} Changed since the last green night, {green.when}: {'; '.join(changed)}."
        caveat = "" if _has_exact_commit(first.entry) else " The code may have changed without a commit."
        return f"{since} No change was recorded since the last green night, {green.when}.{caveat}"


def collect_case_histories(records: list[Record]) -> list[CaseHistory]:
    nights: dict[tuple[str, str], list[Night]] = {}
    runs: dict[str, list[datetime]] = {}
    removed: set[tuple[str, str]] = set()
    for record in records:
        removed |= {(suite, case) for suite, case in nights if case not in record.suites.get(suite, [case])}
        for suite in {entry.suite for entry in record.cases}:
            runs.setdefault(suite, []).append(record.started)
        for entry in record.cases:
            nights.setdefault((entry.suite, entry.case), []).append(Night(record.started, entry))
            removed.discard((entry.suite, entry.case))
    return [CaseHistory(*key, own, runs[key[0]], key in removed) for key, own in nights.items()]


def list_changes(old: Entry, new: Entry) -> list[str]:
    found = [f"commit {old.commit} -> {new.commit}"] if old.commit != new.commit else []
    found += [f"{x.name} {x.then} -> {x.now}" for x in changes(old.environment, new.environment)]
    if (old_version := old.environment.get("convcheck")) != (new_version := new.environment.get("convcheck")):
        found.append(f"convcheck {old_version} -> {new_version}")
    if old.definition != new.definition:
        found.append("the case's definition")
    if old.baseline != new.baseline and old.baseline and new.baseline:
        found.append(f"the baseline, which was refreshed at {new.baseline}")
    return found


def _has_exact_commit(entry: Entry) -> bool:
    return entry.commit != "unknown" and not entry.commit.endswith("-dirty")


def find_trend_warnings(history: CaseHistory) -> list[str]:
    warnings = list(_check_flakiness(history.nights))
    # A failing run may have stopped early or skipped steps, so its measurements cannot be compared.
    if history.ran and history.ran[-1].is_green:
        green = [night.entry for night in history.ran if night.is_green]
        warnings += _check_band_creep(green)
        warnings += _check_usual_range(green, "Step time", lambda x: x.step_seconds, seconds_text, _MIN_TIME_CHANGE)
        warnings += _check_usual_range(green, "Peak memory", lambda x: x.memory, memory_text, _MIN_MEMORY_CHANGE)
    return warnings


def seconds_text(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def memory_text(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"


def _check_flakiness(nights: list[Night]) -> Iterator[str]:
    nights = [night for night in nights if night.entry.outcome in ("passed", "failed")][-_FLAKY_NIGHTS:]
    flips = [(old, new) for old, new in itertools.pairwise(nights) if old.is_green != new.is_green]
    unexplained = [
        new
        for old, new in flips
        if new.is_green and _has_exact_commit(new.entry) and not list_changes(old.entry, new.entry)
    ]
    if len(flips) >= _FLAKY_FLIPS:
        yield f"The case is flaky: it flipped between passing and failing {len(flips)} times in {len(nights)} nights."
    elif unexplained:
        yield f"The case is flaky: it passed again on {unexplained[-1].when}, with no recorded change."


def _check_band_creep(green: list[Entry]) -> Iterator[str]:
    latest = green[-1]
    # A new baseline has new bands, so only nights with the same baseline are compared.
    comparable = [x for x in green if (x.baseline, x.definition) == (latest.baseline, latest.definition)]
    used = [x.band_used for x in comparable[-_MAX_NIGHTS:] if x.band_used is not None and not x.cause]
    if len(used) >= _MIN_NIGHTS_FOR_CREEP:
        early, late = used[: max(len(used) // 3, 3)], used[-3:]
        before, now = statistics.median(early), statistics.median(late)
        if min(late) > max(early) and now - before >= _MIN_CREEP:
            yield (
                f"The case is creeping towards failure: its largest deviation has grown from {before:.0%} to {now:.0%} "
                f"of the range that rounding explains, over {len(used)} nights. The limit is 100%."
            )


def _check_usual_range(
    green: list[Entry],
    name: str,
    measure: Callable[[Entry], float | None],
    as_text: Callable[[float], str],
    min_change: float,
) -> Iterator[str]:
    *earlier, latest = green
    comparable = [x for x in earlier if (x.hardware, x.definition) == (latest.hardware, latest.definition)]
    past = [figure for figure in map(measure, comparable[-_MAX_NIGHTS:]) if figure]
    if not (value := measure(latest)) or len(past) < _MIN_NIGHTS_FOR_RANGE:
        return
    # The older half is tested too, because a slow drift widens the range as fast as the value moves.
    for sample in (past, past[: max(len(past) // 2, _MIN_NIGHTS_FOR_RANGE)]):
        usual = statistics.median(sample)
        reach = max(_SIGMAS * MAD_TO_SIGMA * statistics.median(abs(x - usual) for x in sample), min_change * usual)
        if abs(value - usual) > reach:
            yield (
                f"{name} is {as_text(value)}, outside its usual range of {as_text(max(usual - reach, 0))} to "
                f"{as_text(usual + reach)} (from {len(sample)} earlier nights on the same hardware)."
            )
            return
