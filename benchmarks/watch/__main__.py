"""Exits 1 if the drift is named late or wrongly, or a healthy job is not silent."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks import harness
from convcheck.core.results import CaseResult
from convcheck.report.results_json import read_results

PROGRAM = Path(__file__).with_name("jobs.py")
HEALTHY = ("language", "images", "memorising", "denoising", "adversarial", "policy")
DRIFTING = ("language", "3000", "--drift", "0.08")
SMOOTHING, RISE = 100, 0.02
"""The loss shows the drift when its mean over this many steps is this share above the lowest such mean so far."""
Row = tuple[str, str, bool]


def watch(out: Path, every: int | None, *words: str) -> tuple[list[str], CaseResult]:
    """Return the lines of stdout and stderr, in the order in which a user sees them, and the result."""
    flags = ["--out", str(out), *(["--every", str(every)] if every else [])]
    command = [sys.executable, "-m", "convcheck", "watch", *flags, "--", sys.executable, str(PROGRAM), *words]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True)
    return done.stdout.splitlines(), read_results(out).cases[0]


def judge_drift(folder: Path, every: int | None) -> Row:
    lines, case = watch(folder / f"drift-{every or 'default'}", every, *DRIFTING)
    losses = [float(x.split()[-1]) for x in lines if x.startswith("step ")]
    means = np.convolve(losses, np.full(SMOOTHING, 1 / SMOOTHING), "valid")
    shown = SMOOTHING + np.flatnonzero(means > (1 + RISE) * np.minimum.accumulate(means))
    # Only the job's own lines come before the first finding, one for each step.
    printed = next(at for at, x in enumerate(lines) if x.startswith("convcheck:"))
    places = [(x.cause, x.where, (x.source_text or "").endswith("# the logits")) for x in case.findings]
    named = ", ".join(f"`{x.cause}` in `{x.where}`" for x in case.findings) or "nothing"
    in_loss = f"the loss shows it at step {shown[0]:,}" if shown.size else "the loss never shows it"
    is_met = places == [("precision-loss", "head", True)] and bool(shown.size) and printed < shown[0]
    interval = f"with `--every {every}`" if every else "at the default interval"
    target = f"Drifting logits are named before the loss shows them, {interval}"
    return target, f"{named}, printed at step {printed:,}; {in_loss}", is_met


def judge_healthy(folder: Path, every: int, name: str, steps: int) -> Row:
    lines, case = watch(folder / name, every, name, str(steps))
    said = [x for x in lines if not x.startswith("step ")]
    measured = f"{harness.verdict_cell(case)}, with {sum(x.count for x in case.samples)} samples"
    is_silent = len(said) == 1 and case.outcome == "passed" and not case.findings and case.loss_gap is not None
    return f"`{name}` is silent for {steps:,} steps", measured, is_silent


def benchmark(options: argparse.Namespace, folder: Path) -> int:
    rows = [judge_drift(folder, every) for every in (options.every, None) if "drift" in options.jobs]
    rows += [judge_healthy(folder, options.every, x, options.steps) for x in options.jobs if x != "drift"]
    print(f"{harness.machine()} A sample every {options.every} steps.\n\n{harness.targets_table(rows)}")
    return 0 if all(is_met for *_, is_met in rows) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.watch", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=["drift", *HEALTHY], help="the default is all")
    parser.add_argument("--steps", type=int, default=5000, metavar="N", help="of each healthy job")
    parser.add_argument("--every", type=int, default=50, metavar="N")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the reports here")
    sys.exit(harness.main(benchmark, parser.parse_args()))
