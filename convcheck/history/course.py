"""One case over the nights: since when it is red, and what changed then."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime

from convcheck.history.records import Entry, Record
from convcheck.trace.environment import changes


@dataclass(frozen=True)
class Night:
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
class Course:
    suite: str
    case: str
    nights: list[Night]
    """The oldest first."""
    runs: list[datetime]
    """When its suite ran, with or without it."""
    has_left: bool = False
    """Whether a later run found it gone from its suite. A run that only did not select it does not count."""

    @property
    def ran(self) -> list[Night]:
        return [night for night in self.nights if night.entry.outcome != "skipped"]

    @property
    def red_since(self) -> str | None:
        """None unless the last night on which it ran is red."""
        ran = self.ran
        if not ran or ran[-1].is_green:
            return None
        last_green = max((at for at, night in enumerate(ran) if night.is_green), default=-1)
        first, count = ran[last_green + 1], len(ran) - last_green - 1
        line = f"Red since {first.when} ({count} {'night' if count == 1 else 'nights'})."
        if last_green < 0:
            return f"{line} The history has no green night of it."
        green = ran[last_green]
        if changed := what_changed(green.entry, first.entry):
            return f"{line} Changed since the last green night, {green.when}: {'; '.join(changed)}."
        caveat = "" if has_exact_commit(first.entry) else " The code may have, in uncommitted changes or outside git."
        return f"{line} Nothing that is recorded changed since the last green night, {green.when}.{caveat}"


def courses(records: list[Record]) -> list[Course]:
    found: dict[tuple[str, str], list[Night]] = {}
    runs: dict[str, list[datetime]] = {}
    gone: set[tuple[str, str]] = set()
    for record in records:
        gone |= {(suite, case) for suite, case in found if suite in record.suites and case not in record.suites[suite]}
        for suite in {entry.suite for entry in record.cases}:
            runs.setdefault(suite, []).append(record.started)
        for entry in record.cases:
            found.setdefault((entry.suite, entry.case), []).append(Night(record.started, entry))
            gone.discard((entry.suite, entry.case))
    return [Course(suite, case, nights, runs[suite], (suite, case) in gone) for (suite, case), nights in found.items()]


def has_exact_commit(entry: Entry) -> bool:
    return entry.commit != "unknown" and not entry.commit.endswith("-dirty")


def what_changed(then: Entry, now: Entry) -> list[str]:
    found = [f"commit {then.commit} -> {now.commit}"] if then.commit != now.commit else []
    found += [f"{x.name} {x.then} -> {x.now}" for x in changes(then.environment, now.environment)]
    if (old := then.environment.get("convcheck")) != (new := now.environment.get("convcheck")):
        found.append(f"convcheck {old} -> {new}")
    if then.definition != now.definition:
        found.append("the case's definition")
    if then.baseline != now.baseline and then.baseline and now.baseline:
        found.append(f"the baseline, recorded anew at {now.baseline}")
    return found
