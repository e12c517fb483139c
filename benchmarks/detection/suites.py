"""Writes trials as suites. Nothing in a suite says which outcome is expected."""

from __future__ import annotations

import shlex
from pathlib import Path

from benchmarks.detection.catalogue import OTHER_TORCH, TWO_PROCESSES, Trial
from benchmarks.harness import copy_program, write_suite

STEPS = 30
PROGRAM = Path(__file__).parent / "program"


def write_suites(trials: list[Trial], folder: Path, other_python: Path | None, device: str) -> list[Path]:
    copy_program(PROGRAM, folder)
    paths = []
    for name in dict.fromkeys(trial.suite for trial in trials):
        members = [trial for trial in trials if trial.suite == name]
        cases = [_case(trial, other_python, device) for trial in members]
        paths.append(write_suite(folder, name, STEPS, f"python {_reference(members[0], device)}", cases))
    return paths


def _reference(trial: Trial, device: str) -> str:
    return f"train.py {trial.model} --seed {trial.seed} --steps {STEPS} --device {device}"


def _case(trial: Trial, other_python: Path | None, device: str) -> dict[str, object]:
    variant = trial.variant
    python = shlex.quote(str(other_python)) if variant.name == OTHER_TORCH else "python"
    flags = ["--scratch", "{scratch}", "--precision", trial.precision, *variant.flags.split()]
    command = " ".join([python, _reference(trial, device), *flags])
    if variant.name == TWO_PROCESSES:
        command = f"sh -c '{command} --half first && {command} --half second'"
    ranks = int(flags[flags.index("--ranks") + 1]) if "--ranks" in flags and device == "cuda" else None
    return {
        "name": trial.case,
        **({"gpus": ranks} if ranks else {}),
        "precision": trial.precision,
        "command": command,
        **variant.keys,
    }
