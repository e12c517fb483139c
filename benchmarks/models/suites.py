"""Writes a suite for each model: its fp32 run is the reference, and bf16 and fp16 are the cases."""

from __future__ import annotations

from pathlib import Path

from benchmarks.harness import copy_program, write_suite
from benchmarks.models.catalogue import MODELS, Model

STEPS = 12
PRECISIONS = ("bf16", "fp16")
PROGRAM = Path(__file__).parent / "program"


def write_suites(folder: Path, device: str) -> dict[str, Path]:
    copy_program(PROGRAM, folder)
    return {model.name: _write(model, folder, device) for model in MODELS}


def _write(model: Model, folder: Path, device: str) -> Path:
    reference = f"python train.py {model.module}:{model.name} --steps {STEPS} --device {device}"
    # A bare word in -k matches only case names, so each case's name includes the model's.
    cases = [
        {"name": f"{model.name}_{x}", "precision": x, "command": f"{reference} --precision {x}"} for x in PRECISIONS
    ]
    return write_suite(folder, model.name, STEPS, reference, cases)
