"""Shared by the benchmarks that score verdicts: options, writing and running suites, and Markdown tables."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path

from ruamel.yaml import YAML

import convcheck
from convcheck.judge.progress import Progress


class Lines(Progress):
    def recording(self, suite: str, runs: int) -> None:
        print(f"{suite}: recording a baseline in {runs} runs", file=sys.stderr)

    def finished(self, suite: str, result: convcheck.CaseResult) -> None:
        print(f"{suite}::{result.name} {result.outcome} {result.cause or ''}".rstrip(), file=sys.stderr)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", metavar="EXPR", help="only the cases that match, as in `convcheck run`")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cases that it cannot run are left out")
    add_run_options(parser)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", type=int, metavar="N", help="runs at a time")
    add("--out", type=Path, metavar="DIR", help="keep the suites, traces and reports here")


def main(benchmark: Callable[[argparse.Namespace, Path], int], options: argparse.Namespace) -> int:
    try:
        if options.out:
            return benchmark(options, options.out.absolute())
        with tempfile.TemporaryDirectory(prefix="convcheck-benchmark-") as folder:
            return benchmark(options, Path(folder))
    except convcheck.ConvcheckError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def copy_program(program: Path, folder: Path) -> None:
    """Copy the program next to the suites, so that their folder alone reproduces any case."""
    shutil.copytree(program, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


def write_suite(
    folder: Path, name: str, steps: int, reference: str, cases: list[dict[str, object]], **keys: object
) -> Path:
    suite = {"name": name, "steps": steps, "preload": True, "timeout": 300, "reference": {"command": reference}}
    path = folder / f"{name}.yaml"
    yaml = YAML()
    yaml.width = 1000
    yaml.dump(suite | keys | {"cases": cases}, path)
    return path


def run(suites: list[Path], options: argparse.Namespace, out: Path) -> convcheck.Results:
    return convcheck.run(
        *suites, k=options.k, device=options.device, jobs=options.jobs, out=out, fresh_baseline=True, progress=Lines()
    )


def machine() -> str:
    return f"convcheck {convcheck.__version__}, torch {version('torch')}, {os.cpu_count()} {platform.machine()} cores."


def publish(text: str, path: Path) -> None:
    path.write_text(text + "\n", encoding="utf-8")
    print(text)


def verdict_cell(case: convcheck.CaseResult) -> str:
    if case.outcome == "failed":
        return f"fails: `{case.cause}`"
    if case.outcome != "passed":
        return cell(f"{case.outcome}: {case.reason}")
    causes = dict.fromkeys(f"`{warning.cause}`" for warning in case.warnings)
    return f"warns: {', '.join(causes)}" if causes else "passes"


def targets_table(targets: Iterable[tuple[str, str, bool]]) -> str:
    """Each target is what is wanted, what was measured, and whether that meets it."""
    rows = [(wanted, measured, "met" if met else "**missed**") for wanted, measured, met in targets]
    return table(("Target", "Measured", "Verdict"), rows)


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def table(header: tuple[str, ...], rows: list[tuple[object, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if rows else "None."
