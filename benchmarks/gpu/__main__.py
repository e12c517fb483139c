"""Runs the parts that have no result yet, the most valuable first. Exits 1 if one has failed, and 3 if some remain."""

from __future__ import annotations

import argparse
import math
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.gpu.parts import PARTS, SECONDS_TO_STOP, Outcome, Setting
from benchmarks.gpu.results import Record, describe_setup
from convcheck.core.errors import Exit, UsageError
from convcheck.runner.hardware import detect

_SHORTEST_PART = 30
"""No further part is started with fewer seconds left."""


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"run these, whatever their results: {', '.join(PARTS)}")
    add("--budget", type=float, default=math.inf, metavar="MINUTES", help="the command ends within this time")
    add("--out", type=Path, default=Path("convcheck-out/gpu"), metavar="DIR", help="for the results and the log")
    add("--small", action="store_true", help="a few small cases of each part, to rehearse on the stand-in")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if not options.budget >= 1:
        parser.error("--budget must be at least 1 minute")
    return options


def run_part(name: str, record: Record, deadline: float, small: bool, is_first: bool) -> None:
    print(f"## {name}", flush=True)
    record.add(name, "cut off", 0, [f"The benchmark was killed during this part. Its output is in {record.log.name}."])
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        setting = Setting(Path(folder), record.log, deadline, small)
        try:
            outcome = PARTS[name](setting)
        except Exception:  # the remaining parts should still run
            outcome = Outcome("failed", ["```", traceback.format_exc().rstrip(), "```"])
        if outcome.verdict == "cut off" and is_first:  # trying again would keep the later parts from ever running
            outcome = Outcome("failed", [*outcome.lines, "", "This part had the whole budget, and did not finish."])
        record.add(name, outcome.verdict, time.monotonic() - began, outcome.lines)
        record.archive(name, setting.folder)
    print(f"{record.describe(name)}\n", flush=True)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    deadline = time.monotonic() + 60 * options.budget - SECONDS_TO_STOP - 5  # the last seconds are for the files
    try:
        record = Record(options.out.absolute(), describe_setup(detect("cuda")) + (", --small" if options.small else ""))
    except UsageError as error:
        print(error, file=sys.stderr)
        return Exit.USAGE
    chosen = options.parts or record.remaining()
    remaining = []
    for index, name in enumerate(chosen):
        has_time = index == 0 or deadline - time.monotonic() >= _SHORTEST_PART
        if has_time:
            run_part(name, record, deadline, options.small, is_first=index == 0)
        if not has_time or name in record.remaining():
            remaining.append(name)
    print(f"Wrote {record.page}." + (f" Still to run: {' '.join(remaining)}" if remaining else ""))
    return Exit.FAILED if record.has_failure() else Exit.UNJUDGED if remaining else Exit.PASSED


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
