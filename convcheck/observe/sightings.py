"""What the hooks report besides the tracker's events. These say what a step holds, and never where it ends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer


@dataclass(frozen=True)
class OptimizerBuilt:
    optimizer: Optimizer


@dataclass(frozen=True)
class OptimizerUsed:
    optimizer: Optimizer


@dataclass(frozen=True)
class ScalerUsed:
    scaler: Any


@dataclass(frozen=True)
class LossScaled:
    pass


@dataclass(frozen=True)
class ZeroGradCalled:
    owner: Optimizer | nn.Module


@dataclass(frozen=True)
class GradientsUnscaled:
    pass


@dataclass(frozen=True)
class GradientsClipped:
    kind: str
    limit: float
    norm: Any
    """Still a tensor. None for clipping by value."""


@dataclass(frozen=True)
class CaptureBegins:
    graph: Any


@dataclass(frozen=True)
class CaptureEnds:
    pass


@dataclass(frozen=True)
class GraphReplayed:
    graph: Any


Sighting = (
    OptimizerBuilt
    | OptimizerUsed
    | ScalerUsed
    | LossScaled
    | ZeroGradCalled
    | GradientsUnscaled
    | GradientsClipped
    | CaptureBegins
    | CaptureEnds
    | GraphReplayed
)
