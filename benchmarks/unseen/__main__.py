"""python -m benchmarks.unseen: prints the tables, and exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.unseen.reports import PROGRAM, load
from benchmarks.unseen.scoring import Score, markdown, targets


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unseen", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these reports, from either set")
    parser.add_argument("--regression", action="store_true", help="the earlier reports, which the checks have met")
    harness.add_run_options(parser)
    parser.set_defaults(k=None, device="cpu", out=Path("convcheck-out", "unseen"))
    return parser.parse_args()


def benchmark(options: argparse.Namespace, out: Path) -> int:
    reports = load()
    names = options.names or [name for name, report in reports.items() if report.regression == options.regression]
    if unknown := [name for name in names if name not in reports]:
        print(f"No report is named {unknown[0]}. There are: {', '.join(reports)}.", file=sys.stderr)
        return 2
    harness.copy_program(PROGRAM, out / "suites")
    results = harness.run([reports[name].write_suite(out / "suites") for name in names], options, out)

    scores = []
    for suite in results.suites:
        cases = {case.name: case for case in suite.cases}
        scores.append(Score(reports[suite.name], cases["fault"], cases["fixed"]))
    text = markdown(scores, f"{harness.machine()} {len(results.cases)} cases in {results.seconds:.0f} s.")
    harness.publish(text, out / "unseen.md")
    print(f"Each message is in {out / 'summary.md'} and {out / 'report.html'}.", file=sys.stderr)
    return 0 if all(met for _, _, met in targets(scores)) else 1


if __name__ == "__main__":
    sys.exit(harness.main(benchmark, parse()))
