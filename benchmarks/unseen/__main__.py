"""python -m benchmarks.unseen: prints the tables, and exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.unseen.scoring import Score, markdown, targets

HERE = Path(__file__).parent


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unseen", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these reports")
    harness.add_run_options(parser)
    parser.set_defaults(k=None, device="cpu")
    return parser.parse_args()


def benchmark(options: argparse.Namespace, out: Path) -> int:
    reports = {x["name"]: x for x in json.loads((HERE / "reports.json").read_bytes())}
    if unknown := [name for name in options.names if name not in reports]:
        print(f"No report is named {unknown[0]}. There are: {', '.join(reports)}.", file=sys.stderr)
        return 2
    harness.copy_program(HERE / "program", out / "suites")
    results = harness.run([out / "suites" / f"{name}.yaml" for name in options.names or reports], options, out)

    scores = []
    for suite in results.suites:
        report, cases = reports[suite.name], {case.name: case for case in suite.cases}
        scores.append(Score(suite.name, report["report"], report["causes"], cases["fault"], cases["fixed"]))
    text = markdown(scores, f"{harness.machine()} {len(results.cases)} cases in {results.seconds:.0f} s.")
    harness.publish(text, out / "unseen.md")
    return 0 if all(met for _, _, met in targets(scores)) else 1


if __name__ == "__main__":
    sys.exit(harness.main(benchmark, parse()))
