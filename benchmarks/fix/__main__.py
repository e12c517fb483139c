"""python -m benchmarks.fix: prints the tables, and exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import math
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks import harness
from benchmarks.fix.programs import Program, list_programs
from benchmarks.format_cost.plain_runs import PlainRuns
from convcheck.core.results import CaseResult, Fix
from convcheck.judge import record
from convcheck.judge.fix.remedy import fix_case
from convcheck.judge.jobs import UNPROBED, Jobs
from convcheck.judge.verdict import judge
from convcheck.report.text import describe_case
from convcheck.runner.job import Run
from convcheck.runner.machine import Machine, Placement, open_machine
from convcheck.suite.load import load
from convcheck.suite.schema import Case
from convcheck.trace.run_plan import ProbePlan, RunPlan

MOST_PLACES, MOST_PLAIN_RUNS, LEAST_SHARE = 3, 10, 0.9
SHARE_OF_LOSS, SHARE_OF_FALL = 0.05, 0.01
"""Without a label's tolerance, a long run may end above fp32's by this share of its final loss, or of its fall."""
HEADER = (
    "Program",
    "Outcome",
    "Remedy",
    "Arithmetic",
    "Final loss: fixed, fp32",
    "Trials",
    "Search, CPU s",
    "Plain runs: with imports, without",
    "Right",
)


@dataclass(frozen=True)
class Score:
    program: Program
    result: CaseResult
    proof: CaseResult | None
    """The check that passed with the remedy."""
    search_seconds: float
    """The CPU time of everything but the first check and that proof."""
    plain_seconds: tuple[float, float]
    """The CPU time of a plain run, with its imports and without."""
    final: float = math.nan
    """The mean loss in the last tenth of a long run with the remedy. If none was searched for, all of it is in fp32."""
    final_fp32: float = math.nan
    tolerance: float = 0.0

    @property
    def fix(self) -> Fix:
        return self.result.fix or Fix("not found")

    @property
    def is_right(self) -> bool:
        ends_as_fp32 = self.final <= self.final_fp32 + self.tolerance
        if self.fix.outcome == "not precision":
            return not ends_as_fp32 and not math.isnan(self.final_fp32)
        if self.fix.outcome == "no gain":
            return ends_as_fp32
        return self.fix.outcome == "proven" and ends_as_fp32 and len(self.fix.places) <= MOST_PLACES

    @property
    def costs(self) -> list[float]:
        return [self.search_seconds / x for x in self.plain_seconds]

    def row(self) -> tuple[object, ...]:
        fix = self.fix
        remedy = ", ".join([*(f"`{x.place}`" for x in fix.places), *(x.partition(":")[0] for x in fix.settings)])
        losses = "" if math.isnan(self.final_fp32) else f"{self.final:.3g}, {self.final_fp32:.3g}"
        outcome = fix.outcome if self.result.fix else harness.verdict_cell(self.result)
        share, right = "".join(fix.ran_as[1:]), "yes" if self.is_right else "**no**"
        seconds, costs = f"{self.search_seconds:.1f}", ", ".join(f"{x:.1f}" for x in self.costs)
        return f"`{self.program.name}`", outcome, remedy, share, losses, fix.trials, seconds, costs, right


def measure_cpu_seconds() -> float:
    """Return the CPU time of this process and all its descendants, alive or not. Other load does not change it."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def time_plain_run(program: Program) -> tuple[float, float]:
    """Time the checked steps without convcheck. The fp32 command is used, because it cannot stop on a NaN."""
    words = shlex.split(program.reference.replace("STEPS", str(program.steps)))
    command = [sys.executable, str(Path(__file__).with_name("plain_run.py")), *words]
    printed = subprocess.run(command, cwd=program.folder, check=True, capture_output=True).stdout.split()
    return float(printed[-2]), float(printed[-1])


def run_fix(program: Program, machine: Machine, out: Path) -> Score:
    """Fix the program against a fresh baseline. As under `convcheck fix -- COMMAND`, twins are made when needed."""
    jobs = Jobs(load(program.write_suite(out / "suites", program.steps)), machine, out / "runs" / program.name)
    baseline = record.record(jobs, formats=[], must_learn=False)
    checks: list[tuple[CaseResult, float]] = []

    def check(jobs: Jobs, case: Case) -> CaseResult:
        started = measure_cpu_seconds()
        checks.append((judge(jobs, baseline, case), measure_cpu_seconds() - started))
        return checks[-1][0]

    started = measure_cpu_seconds()
    result = fix_case(jobs, jobs.suite.cases[0], check, times_steps=False)
    seconds = measure_cpu_seconds() - started - checks[0][1]
    proof = None
    if result.fix and result.fix.outcome in ("proven", "no gain"):
        kept = [x.place for x in result.fix.places]
        passes = [(x, seconds) for x, seconds in checks if x.outcome == "passed" and x.keep_fp32 == kept]
        proof, proof_seconds = passes[-1]
        seconds -= proof_seconds
    return Score(program, result, proof, seconds, time_plain_run(program))


def list_losses(run: Run) -> list[float]:
    return [math.nan if x.loss is None else x.loss for trace in run.ranks[:1] for x in trace.steps]


def confirm(score: Score, machine: Machine, out: Path) -> Score:
    """Train for long with the interventions of the proof. If precision was not blamed, force the case into fp32."""
    program, tail = score.program, score.program.long_steps // 10
    suite = load(program.write_suite(out / "long", program.long_steps))
    jobs = Jobs(suite, machine, out / "long" / program.name)
    if score.proof:
        run_plan = replace(RunPlan.load(Path(str(score.proof.folder))), steps=suite.steps, probes=ProbePlan())
        run = machine.runs.get(replace(jobs.of(suite.cases[0]), run_plan=run_plan), jobs.folder / "fixed")
    elif score.fix.outcome == "not precision":
        run = jobs.rerun("fp32", suite.cases[0], replace(UNPROBED, force_fp32=True))
    else:
        return score
    losses = list_losses(run)
    if len(losses) < suite.steps and all(map(math.isfinite, losses)):  # a crash confirms nothing
        return score
    score = replace(score, final=fmean(losses[-tail:]) if len(losses) == suite.steps else math.nan)
    if program.label:
        return replace(score, final_fp32=program.label.final_fp32[0], tolerance=program.label.tolerance)
    in_fp32 = list_losses(jobs.rerun("reference", suite.reference, UNPROBED))
    final = fmean(in_fp32[-tail:])
    return replace(score, final_fp32=final, tolerance=max(SHARE_OF_LOSS * final, SHARE_OF_FALL * (in_fp32[0] - final)))


def list_targets(scores: list[Score]) -> list[tuple[str, str, bool]]:
    right = sum(x.is_right for x in scores)
    wanted = f"{LEAST_SHARE:.0%} are fixed with at most {MOST_PLACES} places, or rightly called unfixable"
    cost = max(x.costs[0] for x in scores)
    return [
        (wanted, f"{right} of {len(scores)}", right >= LEAST_SHARE * len(scores)),
        (f"A search costs at most {MOST_PLAIN_RUNS} plain launches", f"at most {cost:.1f}", cost <= MOST_PLAIN_RUNS),
    ]


def benchmark(options: argparse.Namespace, out: Path) -> int:
    programs, scores = list_programs(out / "checkpoints"), []
    if unknown := [name for name in options.names if name not in programs]:
        print(f"No program is named {unknown[0]}. There are: {', '.join(programs)}.", file=sys.stderr)
        return 2
    with open_machine(Placement("cpu", options.jobs)) as machine:
        for program in (programs[name] for name in options.names or programs):
            if program.label:
                PlainRuns(out / "checkpoints").checkpoint(program.label)
            scores.append(score := confirm(run_fix(program, machine, out), machine, out))
            print(*score.row(), sep=" | ", file=sys.stderr)
            if not score.is_right:
                print(describe_case(program.name, score.result), file=sys.stderr)
    targets = list_targets(scores)
    tables = [harness.machine(), harness.targets_table(targets), harness.table(HEADER, [x.row() for x in scores])]
    harness.publish("\n\n".join(tables), out / "fix.md")
    return 0 if all(met for _, _, met in targets) else 1


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fix", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these programs")
    harness.add_run_options(parser)
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(harness.main(benchmark, parse()))
