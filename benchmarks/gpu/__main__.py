"""`python -m benchmarks.gpu [PART...]`, from the source tree. Exits 1 if a part fails or misses a target."""

from __future__ import annotations

import argparse
import sys
import time
import traceback
from pathlib import Path

from benchmarks.gpu import parts, results
from benchmarks.gpu.parts import Outcome, Setting
from convcheck.core.errors import UsageError
from convcheck.runner.hardware import detect

PARTS = {
    "rn50_short": parts.rn50_short,
    "tests": parts.tests,
    "suites": parts.suites,
    "incidents": parts.incidents,
    "xla": parts.xla,
    "refresh": parts.refresh,
    "detection": parts.detection,
    "overhead": parts.overhead,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; the default is all, in that order")
    add("--results", type=Path, default=Path("gpu-results.md"), metavar="FILE", help="a part replaces its own section")
    add("--out", type=Path, default=Path("convcheck-out/gpu"), metavar="DIR", help="for reports, traces and logs")
    add("--minutes", type=float, default=8, metavar="N", help="after which a part is stopped, and fails")
    add("--small", action="store_true", help="a few small cases of each part, to rehearse on the stand-in")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    return options


def main() -> int:
    options = parse()
    try:
        machine = results.describe(detect("cuda"))
        results.sections(options.results)
    except UsageError as error:
        print(error, file=sys.stderr)
        return 2
    failed = False
    for name in options.parts or PARTS:
        print(f"{name} ...", flush=True)
        began, folder = time.monotonic(), options.out.absolute() / name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            outcome = PARTS[name](Setting(folder, began + 60 * options.minutes, options.small))
        except Exception:  # the remaining parts should still run
            outcome = Outcome("failed", [f"It broke: {traceback.format_exc().splitlines()[-1]}"])
        size = ", small" if options.small else ""
        summary = f"**{outcome.verdict}** in {time.monotonic() - began:.0f} s{size}. {machine}"
        section = "\n".join([summary, "", *outcome.lines]).strip()
        results.record(options.results, name, section, list(PARTS))
        print(f"{section}\n", flush=True)
        failed |= outcome.verdict == "failed"
    print(f"Wrote {options.results}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
