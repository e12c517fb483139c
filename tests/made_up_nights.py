"""Made-up records of nightly runs."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from convcheck.history.records import Entry, Record

GREEN = Entry("suite", "case", "passed", None, 0.3, 0.1, 2**30, "aaa", environment={"torch": "2.11", "driver": "570"})
RED = replace(GREEN, outcome="failed", cause="curve", band_used=4.0, commit="bbb")
OTHER, BOTH = replace(GREEN, case="other"), ["case", "other"]
SKIPPED = Entry("suite", "case", "skipped", reason="It needs a GPU.")


def recorded(*entries):
    return [Record(datetime(2026, 3, 1, tzinfo=UTC) + timedelta(days=at), [x]) for at, x in enumerate(entries)]
