"""python -m benchmarks.fix: prints the tables, and exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import math
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from benchmarks import harness
from benchmarks.fix.programs import Program, list_programs
from benchmarks.format_cost.plain_runs import PlainRuns
from convcheck.api.fix import fix_suites
from convcheck.core.results import CaseResult, Fix
from convcheck.judge.jobs import UNPROBED, Jobs
from convcheck.runner.job import Run
from convcheck.runner.machine import Machine, Placement, open_machine
from convcheck.suite.load import load
from convcheck.trace.watch import ProbePlan, Watch

MOST_PLACES, MOST_PLAIN_RUNS, LEAST_SHARE = 3, 10, 0.9
SHARE_OF_LOSS, SHARE_OF_FALL = 0.05, 0.01
"""Without a label's tolerance, a long run may end above fp32's by this share of its final loss, or of its fall."""


@dataclass(frozen=True)
class Score:
    program: Program
    result: CaseResult
    plain_seconds: float
    final: float = math.nan
    """The mean loss in the last tenth of a long run with the fix."""
    final_fp32: float = math.nan
    tolerance: float = 0.0

    @property
    def fix(self) -> Fix:
        return self.result.fix or Fix("not found")

    @property
    def is_right(self) -> bool:
        if self.fix.outcome == "proven":
            return len(self.fix.places) <= MOST_PLACES and self.final <= self.final_fp32 + self.tolerance
        # Under "no gain", trials have shown that each place is needed, and a check has passed with them.
        return self.fix.outcome == "no gain"

    @property
    def cost(self) -> float:
        return self.fix.search_seconds / self.plain_seconds

    def row(self) -> tuple[object, ...]:
        fix = self.fix
        remedy = ", ".join([*(f"`{x.place}`" for x in fix.places), *(x.partition(":")[0] for x in fix.settings)])
        losses = "" if math.isnan(self.final_fp32) else f"{self.final:.3g}, {self.final_fp32:.3g}"
        outcome = fix.outcome if self.result.fix else harness.verdict_cell(self.result)
        share, right = "".join(fix.ran_as[1:]), "yes" if self.is_right else "**no**"
        return f"`{self.program.name}`", outcome, remedy, share, losses, fix.trials, f"{self.cost:.1f}", right


def time_plain_run(program: Program) -> float:
    """Time the checked steps without convcheck. The fp32 command is used, because it cannot stop on a NaN."""
    words = shlex.split(program.reference.replace("STEPS", str(program.steps)))
    started = time.monotonic()
    subprocess.run([sys.executable, *words], cwd=program.folder, check=True, capture_output=True)
    return time.monotonic() - started


def list_losses(run: Run) -> list[float]:
    return [math.nan if x.loss is None else x.loss for trace in run.ranks[:1] for x in trace.steps]


def confirm(score: Score, machine: Machine, out: Path) -> Score:
    """Train for long with the interventions of the proof."""
    program, tail = score.program, score.program.long_steps // 10
    suite = load(program.write_suite(out / "long", program.long_steps))
    jobs = Jobs(suite, machine, out / "long" / program.name)
    watch = replace(Watch.load(out / str(score.result.folder)), steps=suite.steps, probes=ProbePlan())
    losses = list_losses(machine.runs.get(replace(jobs.of(suite.cases[0]), watch=watch), jobs.folder / "fixed"))
    score = replace(score, final=fmean(losses[-tail:]) if len(losses) == suite.steps else math.nan)
    if program.label:
        return replace(score, final_fp32=program.label.final_fp32[0], tolerance=program.label.tolerance)
    in_fp32 = list_losses(jobs.rerun("reference", suite.reference, UNPROBED))
    final = fmean(in_fp32[-tail:])
    return replace(score, final_fp32=final, tolerance=max(SHARE_OF_LOSS * final, SHARE_OF_FALL * (in_fp32[0] - final)))


def benchmark(options: argparse.Namespace, out: Path) -> int:
    programs, placement = list_programs(out / "checkpoints"), Placement("cpu", options.jobs)
    if unknown := [name for name in options.names if name not in programs]:
        print(f"No program is named {unknown[0]}. There are: {', '.join(programs)}.", file=sys.stderr)
        return 2
    chosen = [programs[name] for name in options.names or programs]
    for label in (x.label for x in chosen if x.label):
        PlainRuns(out / "checkpoints").checkpoint(label)
    suites = [x.write_suite(out / "suites", x.steps) for x in chosen]
    results = fix_suites(suites, None, False, True, placement, out, harness.Lines())
    cases = {suite.name: suite.cases[0] for suite in results.suites}

    scores = [Score(x, cases[x.name], time_plain_run(x)) for x in chosen]
    with open_machine(placement) as machine:
        scores = [confirm(x, machine, out) if x.fix.outcome == "proven" else x for x in scores]
    right, cost = sum(x.is_right for x in scores), max(x.cost for x in scores)
    targets = [
        (
            f"{LEAST_SHARE:.0%} are fixed with at most {MOST_PLACES} places, or rightly called unfixable",
            f"{right} of {len(scores)}",
            right >= LEAST_SHARE * len(scores),
        ),
        (f"A search costs at most {MOST_PLAIN_RUNS} plain runs", f"at most {cost:.1f}", cost <= MOST_PLAIN_RUNS),
    ]
    header = ("Program", "Outcome", "Remedy", "Arithmetic", "Final loss: fixed, fp32", "Trials", "Plain runs", "Right")
    tables = [harness.machine(), harness.targets_table(targets), harness.table(header, [x.row() for x in scores])]
    harness.publish("\n\n".join(tables), out / "fix.md")
    return 0 if all(met for _, _, met in targets) else 1


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fix", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these programs")
    harness.add_run_options(parser)
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(harness.main(benchmark, parse()))
