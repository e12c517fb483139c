"""python -m benchmarks.releases: prints the table, and exits 1 if a verdict is wrong or does not say where."""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import harness
from convcheck import CaseResult
from convcheck.api.check import CheckRequest, check_command
from convcheck.api.first_look import Program
from convcheck.runner.machine import Placement
from convcheck.sandbox.policy import cache_home

PINNED = ("accelerate==1.2.1", "huggingface_hub==0.27.1")


@dataclass(frozen=True)
class Release:
    version: str
    tokenizers: str
    bug: str | None = None


REFERENCE = Release("4.48.1", "0.21.0")
CASES = (
    Release("4.45.2", "0.20.3", "Each micro-batch has equal weight, however many tokens it has"),
    Release("4.48.0", "0.21.0", "The micro-batches' mean losses are added up"),
    Release("4.48.3", "0.21.0"),
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.releases", description=__doc__)
    versions = [x.version for x in CASES]
    parser.add_argument("--only", nargs="+", choices=versions, default=versions, help="only these releases")
    cache = Path(cache_home(os.environ), "convcheck-releases")
    parser.add_argument("--cache", type=Path, default=cache, metavar="DIR", help="where the releases are installed")
    harness.add_run_options(parser)
    return parser.parse_args()


def install(release: Release, cache: Path) -> Path:
    """Install a release into a folder of its own, unless it is there. It uses this environment's torch."""
    folder = cache.absolute() / release.version
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        packages = [f"transformers=={release.version}", f"tokenizers=={release.tokenizers}", *PINNED]
        with tempfile.TemporaryDirectory(dir=cache) as partial:  # so that a failed install is not kept
            target = Path(partial, "packages")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
            if subprocess.run([*pip, *packages]).returncode:
                sys.exit(f"pip could not install {' '.join(packages)}.")
            target.rename(folder)
    return folder


def check(release: Release, options: argparse.Namespace, out: Path) -> CaseResult:
    reference, command = (
        ["env", f"PYTHONPATH={install(x, options.cache)}", "python", "train.py"] for x in (REFERENCE, release)
    )
    request = CheckRequest(Program(command, reference=reference), steps=20, placement=Placement("cpu", options.jobs))
    with contextlib.chdir(out / "program"):
        (result,) = check_command(request, out / release.version, harness.Lines()).results.cases
    return result


def is_right(release: Release, result: CaseResult) -> bool:
    if release.bug is None:
        return result.outcome == "passed" and not result.warnings
    return result.outcome == "failed" and result.failures[0].source is not None


def describe(release: Release, result: CaseResult) -> tuple[object, ...]:
    first = result.failures[0] if result.failures else None
    where = f"step {first.step}, `{str(first.source).rpartition(f'{release.version}/')[2]}`" if first else ""
    band_used = "" if result.band_used is None else f"{result.band_used:,.0%}"
    return release.version, release.bug or "None", harness.verdict_cell(result), where, band_used


def benchmark(options: argparse.Namespace, out: Path) -> int:
    harness.copy_program(Path(__file__).parent / "program", out / "program")
    results = {x: check(x, options, out) for x in CASES if x.version in options.only}
    rows = [describe(release, result) for release, result in results.items()]
    table = harness.table(("transformers", "Its bug", "Verdict", "Where", "Band used"), rows)
    harness.publish(f"{harness.machine()} The reference is {REFERENCE.version}.\n\n{table}", out / "releases.md")
    return 0 if all(is_right(release, result) for release, result in results.items()) else 1


if __name__ == "__main__":
    sys.exit(harness.main(benchmark, parse()))
