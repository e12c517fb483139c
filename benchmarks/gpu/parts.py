"""The parts of the GPU benchmark. Each runs commands in new processes, as a user would."""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from convcheck.core.results import Results
from convcheck.report import text
from convcheck.report.markdown import escaped
from convcheck.report.results_json import read_results

ROOT = Path(__file__).parents[2]
STEP_TARGET, MEMORY_TARGET = 1.05, 1.5
_MOST_NAMED = 8


@dataclass(frozen=True)
class Setting:
    folder: Path
    deadline: float
    small: bool


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["passed", "failed", "skipped"]
    lines: list[str] = field(default_factory=list)


def _python(setting: Setting, *arguments: object) -> tuple[int, list[str]]:
    """Run Python, and return its exit code and output lines. The output is also appended to the part's log.txt."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))}
    log = setting.folder / "log.txt"
    with log.open("ab") as stream:
        start = stream.tell()
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(
            command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream
        ) as process:
            try:
                process.wait(max(setting.deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT)  # convcheck then ends its jobs, and reports what had finished
                try:
                    process.wait(30)
                finally:
                    process.kill()
                return 130, ["It was stopped at the part's time limit."]
    return process.returncode, log.read_bytes()[start:].decode(errors="replace").splitlines() or [""]


def _run(setting: Setting, *arguments: object, small: str, each: bool = False) -> Outcome:
    picked = ["-k", small] if setting.small else []
    code, said = _python(
        setting, "-m", "convcheck", "run", *arguments, *picked, "--device", "cuda", "--out", setting.folder
    )
    if code == 2 or not (setting.folder / "results.json").exists():
        return Outcome("failed", [escaped(line) for line in said[-3:]])
    results = read_results(setting.folder)
    lines = [*_table(results, each), *_remarks(results)]
    if code == 130:
        lines.append(f"- {said[-1]}")
    return Outcome({0: "passed", 5: "skipped"}.get(code, "failed"), lines)  # type: ignore[arg-type]


def _table(results: Results, each: bool) -> list[str]:
    if each:
        rows = [(x.name, x.outcome, x.ran_as, text.band_used(x), f"{x.seconds:.0f}") for x in results.cases]
        head = ("Case", "Outcome", "Ran as", "Band used", "Seconds")
    else:
        head, rows = ("Suite", "Passed", "Failed or error", "Skipped", "Most of a band used"), []
        for suite in results.suites:
            count = Counter(case.outcome for case in suite.cases)
            used = [x.band_used for x in suite.cases if x.band_used is not None and not x.expect]
            counts = (count["passed"], count["failed"] + count["error"], count["skipped"])
            rows.append((suite.name, *map(str, counts), text.format_band_share(max(used)) if used else ""))  # type: ignore[arg-type]
    return [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)] + [""]


def _remarks(results: Results) -> list[str]:
    wrong = [(suite, case) for suite in results.suites for case in text.needing_attention(suite)]
    lines = [
        text.clipped(" ".join(text.describe_case(suite.name, case).split()), 400) for suite, case in wrong[:_MOST_NAMED]
    ]
    skipped = Counter(case.reason for case in results.cases if case.outcome == "skipped")
    lines += [f"{count} skipped. {reason}" for reason, count in skipped.items()]
    lines += dict.fromkeys(note for suite in results.suites for note in text.footnotes(suite))
    return [f"- {escaped(line)}" for line in lines]


def rn50_short(setting: Setting) -> Outcome:
    return _run(setting, "suites/rn50_short.yaml", small="fp16_O1_static128", each=True)


def tests(setting: Setting) -> Outcome:
    if absent := [name for name in ("pytest", "hypothesis") if importlib.util.find_spec(name) is None]:
        return Outcome("skipped", [f"Run: python -m pip install {' '.join(absent)}"])
    picked = ["-k", "transfer"] if setting.small else []
    options = ["-q", "-rfE", "-p", "no:cacheprovider", "-o", "addopts=--import-mode=importlib"]
    code, said = _python(setting, "-m", "pytest", "tests/gpu", "-m", "gpu", *options, *picked)
    wrong = [line for line in said if line.startswith(("FAILED", "ERROR"))]
    return Outcome(
        "failed" if code else "passed", [f"- {escaped(line[:300])}" for line in [said[-1], *wrong[:_MOST_NAMED]]]
    )


def suites(setting: Setting) -> Outcome:
    names = [f"suites/{name}.yaml" for name in ("smoke", "lm_short", "ddp", "init_order")]
    return _run(setting, *names, small="bf16_O1 or bf16_ranks2")


def incidents(setting: Setting) -> Outcome:
    return _run(setting, "suites/incidents", small="stale_optimizer or noise_in")


def xla(setting: Setting) -> Outcome:
    return _run(setting, "suites/xla", small="fp32")


def refresh(setting: Setting) -> Outcome:
    """Record a baseline on the GPU, in a copy of the suite, and judge a case against it."""
    name, case = ("smoke", "bf16") if setting.small else ("rn50_short", "fp16_O1_static128")
    suite = setting.folder / "suites" / f"{name}.yaml"
    suite.parent.mkdir(exist_ok=True)
    suite.write_bytes((ROOT / "suites" / suite.name).read_bytes())
    baseline = setting.folder / "baselines" / f"{name}.json"
    baseline.parent.mkdir(exist_ok=True)
    baseline.write_bytes((ROOT / "baselines" / baseline.name).read_bytes())
    began = time.monotonic()
    arguments = "baseline", "refresh", suite, "--yes", "--device", "cuda", "--out", setting.folder
    code, said = _python(setting, "-m", "convcheck", *arguments)
    if code:
        return Outcome("failed", [f"- {escaped(line)}" for line in said[-_MOST_NAMED:]])
    against_old = next((line for line in said if line.startswith("The new reference")), "")
    recorded = f"- {name} was recorded in {time.monotonic() - began:.0f} s. {escaped(against_old)}"
    judged = _run(Setting(setting.folder, setting.deadline, small=True), suite, small=case, each=True)
    return Outcome(judged.verdict, [*judged.lines, recorded])


def detection(setting: Setting) -> Outcome:
    picked = ["-k", "clip_before_unscale"] if setting.small else []
    arguments = "--quick", "--device", "cuda", "--out", setting.folder
    code, said = _python(setting, "-m", "benchmarks.detection", *arguments, *picked)
    rows = [line for line in said if line.startswith(("| Rule", "| convcheck"))]
    table = [rows[0], "|---" * 4 + "|", rows[1], ""] if len(rows) == 2 else []
    return Outcome("failed" if code else "passed", [*table, *(escaped(x) for x in said[-3:] if code and x)])


def overhead(setting: Setting) -> Outcome:
    size = "resnet18 32 8 4" if setting.small else "resnet50 224 128 40"
    lines = [
        "| {} at {} pixels, batch {} | Bare | Watched | Ratio | Target | |".format(*size.split()),
        "|---" * 6 + "|",
    ]
    missed = False
    for precision in ("fp16",) if setting.small else ("fp16", "bf16", "fp32"):
        got = {}
        for mode in ("bare", "watched"):
            code, said = _python(setting, "-m", "benchmarks.gpu.timed_steps", mode, precision, *size.split())
            if code:
                return Outcome("failed", [*lines, "", f"The {mode} run in {precision} ended: {escaped(said[-1])}"])
            got[mode] = json.loads(said[-1])
        for what, unit, target in (("step", "ms", STEP_TARGET), ("peak memory", "MiB", MEMORY_TARGET)):
            bare, watched = got["bare"][what], got["watched"][what]
            missed |= watched / bare > target
            verdict = "met" if watched / bare <= target else "missed"
            figures = f"{bare:.1f} {unit} | {watched:.1f} {unit} | {watched / bare:.2f}"
            lines.append(f"| {precision} {what} | {figures} | ≤ {target:g} | {verdict} |")
    return Outcome("failed" if missed else "passed", lines)
