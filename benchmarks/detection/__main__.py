"""python -m benchmarks.detection: prints the tables, and exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.detection import catalogue, report
from benchmarks.detection.scoring import run_to_the_end, score
from benchmarks.detection.suites import write_suites
from convcheck.runner.machine import Placement

FIRST_SEED = 100
"""Seeds from this one up are held out, so tune nothing on them. Use seeds below 10 for development."""
QUICK_SEED = 0


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=int, nargs="+", metavar="N", help=f"default: from {FIRST_SEED}, as many as the targets need")
    add("--quick", action="store_true", help="a subset for CI, which fails on any miss, wrong cause or alarm")
    add("--other-python", type=Path, metavar="PATH", help="an interpreter with another torch release")
    harness.add_options(parser)
    return parser.parse_args()


def default_seeds() -> list[int]:
    healthy = sum(trial.kind.cause is None for trial in catalogue.trials(FIRST_SEED))
    return list(range(FIRST_SEED, FIRST_SEED + math.ceil(report.HEALTHY_RUNS / healthy)))


def benchmark(options: argparse.Namespace, out: Path) -> int:
    seeds = list(dict.fromkeys(options.seeds or ([QUICK_SEED] if options.quick else default_seeds())))
    # Do not resolve the path: a virtual environment's python is a symlink, and its target has other packages.
    other_python = options.other_python and options.other_python.absolute()
    trials = [trial for seed in seeds for trial in catalogue.trials(seed, other_torch=bool(other_python))]
    if options.quick:
        trials = [trial for trial in trials if trial.case in catalogue.QUICK.get(trial.model, ())]

    suites = write_suites(trials, out / "suites", other_python, options.device)
    results = harness.run(suites, options, out)
    scores = score(trials, results, out, run_to_the_end(results, Placement(options.device, jobs=options.jobs), out))
    if not scores:
        print("No case matches.", file=sys.stderr)
        return 2

    goals = report.targets(scores, flawless=options.quick, whole=not (options.quick or options.k or options.seeds))
    provenance = (
        f"{harness.machine()} "
        f"On {results.device}, with {results.count('skipped')} cases skipped. "
        f"Seeds: {', '.join(map(str, seeds))}. {len(scores)} cases in {results.seconds:.0f} s."
    )
    text = report.markdown(scores, goals, provenance)
    harness.publish(text, out / "detection.md")
    return 0 if all(goal.met for goal in goals) else 1


if __name__ == "__main__":
    sys.exit(harness.main(benchmark, parse()))
