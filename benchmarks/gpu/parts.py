"""The parts of the GPU benchmark. Each runs commands in new processes, as a user would."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from benchmarks.harness import table
from convcheck.core.errors import Exit
from convcheck.core.results import Results
from convcheck.report import text
from convcheck.report.markdown import escaped
from convcheck.report.results_json import read_results

ROOT = Path(__file__).parents[2]
STEP_TARGET, MEMORY_TARGET = 1.05, 1.5
SECONDS_TO_STOP = 15
"""How long an interrupted command may take to write its reports."""
_MOST_NAMED = 8

Verdict = Literal["passed", "failed", "skipped", "cut off"]


@dataclass(frozen=True)
class Setting:
    folder: Path
    """A new, empty folder, so that no report of an earlier run can be read."""
    log: Path
    deadline: float
    small: bool


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    lines: list[str]


def run_python(setting: Setting, *arguments: object) -> tuple[int, list[str]]:
    """Run Python until the deadline, and return its exit code and output lines. The output goes straight to the log."""
    if (seconds := setting.deadline - time.monotonic()) <= 0:
        return Exit.INTERRUPTED, []
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))}
    command = [sys.executable, "-u", *map(str, arguments)]
    with setting.log.open("ab", buffering=0) as log:
        log.write(f"\n$ {shlex.join(command)}\n".encode())
        start = log.tell()
        with subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
            try:
                code = process.wait(seconds if math.isfinite(seconds) else None)
            except subprocess.TimeoutExpired:
                code = Exit.INTERRUPTED
                process.send_signal(signal.SIGINT)  # convcheck then ends its jobs, and reports what had finished
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(SECONDS_TO_STOP)
                process.kill()
    return code, setting.log.read_bytes()[start:].decode(errors="replace").splitlines()


def _verdict(code: int) -> Verdict:
    verdicts: dict[int, Verdict] = {Exit.PASSED: "passed", Exit.NOTHING_RAN: "skipped", Exit.INTERRUPTED: "cut off"}
    return verdicts.get(code, "failed")


def _last_lines(output: list[str]) -> list[str]:
    return [f"- {escaped(line[:300])}" for line in output if line.strip()][-_MOST_NAMED:]


def _convcheck(setting: Setting, command: str, *arguments: object) -> tuple[Outcome, Results | None]:
    code, output = run_python(
        setting, "-m", "convcheck", command, "--device", "cuda", "--out", setting.folder, *arguments
    )
    if code == Exit.USAGE or not (setting.folder / "results.json").exists():
        return Outcome(_verdict(code), _last_lines(output)), None
    results = read_results(setting.folder)
    return Outcome(_verdict(code), _describe(results)), results


def _describe(results: Results) -> list[str]:
    rows = [
        (f"`{suite.name}::{x.name}`", x.outcome, x.ran_as, text.band_used(x), f"{x.seconds:.0f}")
        for suite in results.suites
        for x in suite.cases
        if x.outcome != "skipped"
    ]
    wrong = [text.describe_case(suite.name, case) for suite in results.suites for case in text.needing_attention(suite)]
    remarks = [text.clipped(" ".join(x.split()), 400) for x in wrong[:_MOST_NAMED]]
    skipped = Counter(case.reason for case in results.cases if case.outcome == "skipped")
    remarks += [f"{count} skipped. {reason}" for reason, count in skipped.items()]
    remarks += dict.fromkeys(note for suite in results.suites for note in text.footnotes(suite))
    cases = [table(("Case", "Outcome", "Ran as", "Band used", "Seconds"), rows), ""] if rows else []
    return cases + [f"- {escaped(x)}" for x in remarks]


def _suites(*paths: object, small: str, cases: str = "") -> Callable[[Setting], Outcome]:
    """Return a part that runs these suites. `cases` and `small` are expressions for -k."""
    return lambda setting: _convcheck(setting, "run", *paths, "-k", small if setting.small else cases)[0]


def _checks(*programs: tuple[str, str | None]) -> Callable[[Setting], Outcome]:
    """Return a part that runs `check` on each script with its arguments. Each must fail with its cause, or pass."""

    def part(setting: Setting) -> Outcome:
        lines: list[str] = []
        verdict: Verdict = "passed"
        for index, (program, cause) in enumerate(programs):
            own, began = replace(setting, folder=setting.folder / str(index)), time.monotonic()
            options = ["--quick", "--steps", 8] if setting.small else []
            outcome, results = _convcheck(own, "check", *options, "--", sys.executable, *program.split())
            headline = f"`{program}` should {f'fail as `{cause}`' if cause else 'pass'}."
            lines += [f"{headline} The check took {time.monotonic() - began:.0f} s.", "", *outcome.lines, ""]
            if outcome.verdict == "cut off":
                return Outcome("cut off", lines)
            found = [(x.outcome, x.cause) for x in results.cases] if results else []
            if found != [("failed" if cause else "passed", cause)]:
                verdict = "failed"
        return Outcome(verdict, lines)

    return part


def overhead(setting: Setting) -> Outcome:
    size = ("resnet18", 32, 8, 4) if setting.small else ("resnet50", 224, 128, 40)
    head = "{} at {} pixels, batch {}".format(*size), "Bare", "Watched", "Ratio", "Target"
    rows: list[tuple[object, ...]] = []
    verdict: Verdict = "passed"
    for precision in ("fp16",) if setting.small else ("fp16", "bf16", "fp32"):
        figures = []
        for mode in ("bare", "watched"):
            code, output = run_python(setting, "-m", "benchmarks.gpu.timed_steps", mode, precision, *size)
            if code:
                return Outcome(_verdict(code), [table(head, rows), "", *_last_lines(output)])
            figures.append(json.loads(next(line for line in reversed(output) if line.startswith("{"))))
        for what, unit, target in (("step", "ms", STEP_TARGET), ("peak memory", "MiB", MEMORY_TARGET)):
            bare, watched = (x[what] for x in figures)
            ratio = watched / bare
            rows.append(
                (f"{precision} {what}", f"{bare:.1f} {unit}", f"{watched:.1f} {unit}", f"{ratio:.2f}", f"≤ {target:g}")
            )
            if ratio > target:
                verdict = "failed"
    return Outcome(verdict, [table(head, rows)])


def tests(setting: Setting) -> Outcome:
    if absent := [name for name in ("pytest", "hypothesis") if importlib.util.find_spec(name) is None]:
        return Outcome("skipped", [f"Run: python -m pip install {' '.join(absent)}"])
    options = ["-q", "-rfE", "-p", "no:cacheprovider", "-o", "addopts=--import-mode=importlib"]
    picked = "transfer" if setting.small else ""
    code, output = run_python(setting, "-m", "pytest", "tests/gpu", "-m", "gpu", *options, "-k", picked)
    return Outcome(_verdict(code), _last_lines(output))


def refresh(setting: Setting) -> Outcome:
    """Record a baseline on the GPU, in a copy of the suite, and judge a case against it."""
    name, case = ("smoke", "bf16") if setting.small else ("rn50_short", "fp16_O1_static128")
    for folder in ("suites", "baselines"):
        shutil.copytree(ROOT / folder, setting.folder / folder)
    suite, began = setting.folder / "suites" / f"{name}.yaml", time.monotonic()
    arguments = "baseline", "refresh", suite, "--yes", "--device", "cuda", "--out", setting.folder
    code, output = run_python(setting, "-m", "convcheck", *arguments)
    if code:
        return Outcome(_verdict(code), _last_lines(output))
    against_old = next((line for line in output if line.startswith("The new reference")), "")
    recorded = f"- {name} was recorded in {time.monotonic() - began:.0f} s. {escaped(against_old)}"
    judged = _convcheck(setting, "run", suite, "-k", case)[0]
    return Outcome(judged.verdict, [*judged.lines, recorded])


def detection(setting: Setting) -> Outcome:
    picked = ["-k", "clip_before_unscale"] if setting.small else []
    arguments = "--quick", "--device", "cuda", "--out", setting.folder
    code, output = run_python(setting, "-m", "benchmarks.detection", *arguments, *picked)
    rows = [line for line in output if line.startswith(("| Rule", "| convcheck"))]
    scores = [rows[0], "|---" * 4 + "|", rows[1], ""] if len(rows) == 2 else []
    return Outcome(_verdict(code), scores + (_last_lines(output) if code else []))


_RN50, _EXAMPLE = "suites/rn50_short.yaml", "examples/digits/train.py"
PARTS: dict[str, Callable[[Setting], Outcome]] = {
    # Compiling ResNet-50 with XLA could use up the budget, so that case comes later.
    "rn50_short": _suites(_RN50, cases="not xla", small="fp16_O1_static128"),
    "check": _checks(
        (f"{_EXAMPLE} --precision fp16", None), (f"{_EXAMPLE} --precision fp16 --forget-unscale", "clip-before-unscale")
    ),
    "trainer": _checks(("tests/programs/with_transformers.py {scratch} --bf16", None)),
    "overhead": overhead,
    "fp8": _suites("suites/fp8.yaml", small="fp8"),
    "tests": tests,
    "suites": _suites(*(f"suites/{x}.yaml" for x in ("smoke", "lm_short", "ddp", "init_order")), small="bf16_O1"),
    "incidents": _suites("suites/incidents", small="stale_optimizer or noise_in"),
    "xla": _suites("suites/xla", small="fp32"),
    "rn50_xla": _suites(_RN50, cases="xla", small="xla"),
    "refresh": refresh,
    "detection": detection,
}
