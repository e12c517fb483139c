"""What no single night can show."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator

from convcheck.history.course import Course, Night, has_exact_commit, what_changed
from convcheck.history.records import Entry

_FLIP_NIGHTS, _FLIPS = 14, 3
"""A break and its fix are two flips."""
_NIGHTS = 30
_FEWEST_FOR_CREEP, _CREEP = 6, 0.15
_FEWEST_FOR_SPREAD, _SIGMAS = 5, 5
_LEAST_OF_TIME, _LEAST_OF_MEMORY = 0.1, 0.05
"""A few nights can lie closer together than a machine's timing and its allocator really do."""


def warnings_on(course: Course) -> list[str]:
    return [
        *_flips([night for night in course.nights if night.entry.outcome in ("passed", "failed")][-_FLIP_NIGHTS:]),
        *_creep(course.ran),
        *_out_of_spread(course.ran, "Step time", lambda x: x.step_seconds, seconds_text, _LEAST_OF_TIME),
        *_out_of_spread(course.ran, "Peak memory", lambda x: x.memory, memory_text, _LEAST_OF_MEMORY),
    ]


def seconds_text(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def memory_text(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"


def _flips(nights: list[Night]) -> Iterator[str]:
    flips = [(then, now) for then, now in itertools.pairwise(nights) if then.is_green != now.is_green]
    unmended = [
        now
        for then, now in flips
        if now.is_green and has_exact_commit(now.entry) and not what_changed(then.entry, now.entry)
    ]
    if len(flips) >= _FLIPS:
        yield f"It flips between green and red: {len(flips)} times in its last {len(nights)} nights."
    elif unmended:
        yield f"It flips between green and red: it turned green on {unmended[-1].when}, with no recorded change."


def _creep(nights: list[Night]) -> Iterator[str]:
    if not nights or not nights[-1].is_green:
        return
    latest = nights[-1].entry
    # A new baseline draws new bands.
    alike = [
        x
        for x in nights
        if x.is_green and (x.entry.baseline, x.entry.definition) == (latest.baseline, latest.definition)
    ]
    used = [x.entry.band_used for x in alike[-_NIGHTS:] if x.entry.band_used is not None and not x.entry.cause]
    if len(used) >= _FEWEST_FOR_CREEP:
        early, late = used[: max(len(used) // 3, 3)], used[-3:]
        then, now = statistics.median(early), statistics.median(late)
        if min(late) > max(early) and now - then >= _CREEP:
            yield f"Band use creeps up: from {then:.0%} to {now:.0%} over {len(used)} nights. The alarm is at 100%."


def _out_of_spread(
    nights: list[Night], name: str, of: Callable[[Entry], float | None], text: Callable[[float], str], least: float
) -> Iterator[str]:
    # A red run may have been stopped early, or skipped its steps.
    if not nights or not nights[-1].is_green or not (value := of(latest := nights[-1].entry)):
        return
    alike = [x.entry for x in nights[:-1] if x.is_green]
    alike = [x for x in alike if (x.hardware, x.definition) == (latest.hardware, latest.definition)]
    past = [figure for figure in map(of, alike[-_NIGHTS:]) if figure]
    if len(past) < _FEWEST_FOR_SPREAD:
        return
    # Against the older half too, since a slow creep widens the spread as fast as it moves.
    for own in (past, past[: max(len(past) // 2, _FEWEST_FOR_SPREAD)]):
        usual = statistics.median(own)
        reach = max(_SIGMAS * 1.4826 * statistics.median(abs(x - usual) for x in own), least * usual)
        if abs(value - usual) > reach:
            yield (
                f"{name} has left its past spread: {text(value)}, against {text(max(usual - reach, 0))} to "
                f"{text(usual + reach)} by {len(own)} earlier nights on the same hardware."
            )
            return
