"""The flags of train.py, and each model's recipe."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    rate: float
    weight_decay: float
    clip: float | None


RECIPES = {
    "convnet_bn": Recipe("adamw", rate=5e-3, weight_decay=0.05, clip=None),
    "convnet_gn": Recipe("sgd", rate=0.1, weight_decay=5e-4, clip=1.0),
    "transformer": Recipe("adamw", rate=5e-3, weight_decay=0.05, clip=0.5),
    "recurrent": Recipe("adamw", rate=3e-3, weight_decay=0.05, clip=1.0),
    "experts": Recipe("sgd", rate=0.5, weight_decay=5e-4, clip=None),
}
# What a launch script for a far larger batch would pass. It diverges in every precision.
LEFTOVER_RECIPE = Recipe("sgd", rate=25.6, weight_decay=5e-4, clip=None)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("model", choices=RECIPES)
    add("--seed", type=int, default=0)
    add("--steps", type=int, default=30)
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--scratch", type=Path, help="an empty folder, for the checkpoint and the ranks' rendezvous")

    add("--precision", choices=("fp32", "fp16", "bf16"), default="fp32")
    add("--level", choices=("O1", "O2", "O3"), default="O1", help="autocast, master weights, or half alone")
    add("--scaler", choices=("torch", "hand", "static", "none"), default="torch", help="used in fp16 only")
    add("--log2-scale", type=int, default=16)
    add("--growth-interval", type=int, default=2000)

    add("--ranks", type=int, default=1)
    add("--reduce", choices=("ddp", "ddp-first", "hand"), default="ddp", help="ddp-first wraps before all other set-up")
    add("--rank-seeds", action="store_true", help="each rank draws its own weights, and DDP broadcasts rank 0's")
    add("--micro-batches", type=int, default=1)

    add("--optimizer-kernel", choices=("loop", "foreach", "fused"), default="loop")
    add("--attention", choices=("fused", "hand"), default="fused")
    add("--channels-last", action="store_true")
    add("--checkpointing", choices=("reentrant", "non-reentrant"))
    add("--compile", metavar="BACKEND")
    add("--threads", type=int)
    add("--extra-evaluation", action="store_true")
    add("--metric-module", action="store_true")
    add("--average", choices=("fp32", "half"), help="keep a moving average of the weights")
    add("--rounding", choices=("stochastic", "kahan"), help="how the recurrent model updates bf16 weights")
    add("--inject-side-loss", action="store_true", help="the experts' side loss starts its own backward")

    add("--resume", action="store_true", help="half-way, save, build everything anew and load")
    add("--half", choices=("first", "second"), help="train only that half, so that another process can resume")
    add("--fault", default="", help="a mistake to make on purpose; catalogue.py lists them")
    return parser.parse_args()
