"""Trains the programs in this process, with no observer and no judge."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.format_cost.labels import Program
from benchmarks.format_cost.train import build, pretrain, train
from convcheck.observe.numerics.kernels import Kernels

SEEDS = (0, 1, 2)


class PlainRuns:
    def __init__(self, folder: Path) -> None:
        torch.set_num_threads(1)
        # Half-precision matmuls then accumulate in fp32, as a GPU's do.
        self._kernels = Kernels(native_half=False, twin=None, forbid_tf32=False)
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def checkpoint(self, program: Program) -> Path | None:
        if not program.from_checkpoint:
            return None
        path = self._folder / f"{program.name}.pt"
        if not path.exists():
            pretrain(program.name, path)
        return path

    def losses(self, program: Program, precision: str, seed: int = 0, steps: int | None = None) -> list[float]:
        return list(islice(train(build(program.name, seed, self.checkpoint(program)), precision), steps))

    def labelled(self, program: Program) -> Program:
        fp32, mixed = ([self.losses(program, x, seed) for seed in SEEDS] for x in ("fp32", program.precision))
        return replace(
            program,
            first_loss=_mean([losses[0] for losses in fp32]),
            final_fp32=[_mean(losses[-len(losses) // 10 :]) for losses in fp32],
            final_mixed=[_mean(losses[-len(losses) // 10 :]) for losses in mixed],
        )


def _mean(losses: list[float]) -> float:
    return float(f"{fmean(losses):.5g}")
