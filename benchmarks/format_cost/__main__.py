"""python -m benchmarks.format_cost: prints the tables, and exits 1 if a harmless program fails."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.format_cost import labels
from benchmarks.format_cost.labels import Program
from benchmarks.format_cost.plain_runs import PlainRuns
from benchmarks.format_cost.scoring import Score, markdown
from convcheck.api import first_look
from convcheck.api.check import CheckRequest, check_command
from convcheck.runner.machine import Placement

STEPS = 40
"""The length that `convcheck check` chooses for programs this small, fixed so that a busy machine cannot change it."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.format_cost", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these programs")
    parser.add_argument("--split", choices=("tuning", "held-out"), help="only this half of the programs")
    parser.add_argument("--label", action="store_true", help="make the long runs again, and rewrite labels.json")
    harness.add_run_options(parser)
    return parser.parse_args()


def judge(program: Program, plain: PlainRuns, jobs: int | None, out: Path) -> Score:
    command = [sys.executable, "-m", "benchmarks.format_cost.train", program.name, program.precision]
    if checkpoint := plain.checkpoint(program):
        command += ["--checkpoint", str(checkpoint)]
    request = CheckRequest(first_look.Program(command), steps=STEPS, placement=Placement("cpu", jobs))
    print(f"Checking {program.name}", file=sys.stderr)
    (result,) = check_command(request, out / program.name, harness.Lines()).results.cases
    # convcheck may stop a run early, so the peers' rules get their losses from separate, plain runs.
    return Score(program, result, *(plain.losses(program, x, steps=STEPS) for x in ("fp32", program.precision)))


def benchmark(options: argparse.Namespace, out: Path) -> int:
    programs = labels.load()
    if unknown := [name for name in options.names if name not in programs]:
        print(f"No program is named {unknown[0]}. There are: {', '.join(programs)}.", file=sys.stderr)
        return 2
    chosen = [programs[name] for name in options.names or programs if options.split in (None, programs[name].split)]
    plain = PlainRuns(out / "checkpoints")
    if options.label:
        labels.save(programs | {program.name: plain.labelled(program) for program in chosen})
        return 0

    started = time.monotonic()
    scores = [judge(program, plain, options.jobs, out) for program in chosen]
    text = markdown(scores, f"{harness.machine()} {len(scores)} programs in {time.monotonic() - started:.0f} s.")
    harness.publish(text, out / "format_cost.md")
    return 1 if any(score.failed and not score.program.harmed for score in scores) else 0


if __name__ == "__main__":
    sys.exit(harness.main(benchmark, parse()))
