"""The events from which the first divergence of two runs is found. Only a rerun that looks for it writes them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from convcheck.trace.shadow_events import Place

Role = Literal["weights", "input", "output", "loss", "gradient", "update"]
"""What a landmark is, in the order of a step."""
PER_PARAMETER = ("weights", "gradient", "update")
Stage = Literal["forward", "backward", "recomputation", "after backward", "update"]


@dataclass(kw_only=True)
class Sketch:
    """A tensor in a few numbers."""

    elements: int
    projections: list[float]
    """Linear in the tensor, so the distance between two tensors' projections estimates that between the tensors."""
    sums: list[float]
    """The sums of the elements, of their magnitudes and of their squares, which ignore how a batch is split."""


@dataclass(kw_only=True)
class Landmark:
    """A value that both runs know by the same name, such as a module's output or a parameter's gradient."""

    role: Role
    name: str
    sketch: Sketch | None
    """None for a loss, whose value is in the step's record."""
    producer: int | None = None
    """The index of the `Result` that last wrote to the tensor."""
    micro_batch: int = 0
    part: str | None = None
    """The name of this rank's shard, if it measured only a part of a parameter."""
    spacing: float = 0.0
    """For an update, the size of the projections of one rounding of the weights."""


@dataclass(kw_only=True)
class Result:
    """One output tensor of one operator."""

    place: Place
    stage: Stage
    sketch: Sketch | None
    """None for a collective, whose result arrives later."""
    inputs: list[int]
    """The indices of the results that the operator read. They count from the first `Flow` of the run."""
    micro_batch: int = 0
    is_coarse: bool = False
    """Whether the tensor is in a format that is coarser than fp32."""
    tracked: int | None = None
    """In a forward pass, the number of inputs to which autograd will pass a gradient."""
    function: str | None = None
    """The class of the custom autograd function whose `backward` ran the operator."""


@dataclass(kw_only=True)
class Flow:
    """The values that led to one update, in the order in which they were computed."""

    kind: Literal["flow"] = "flow"
    step: int
    landmarks: list[Landmark]
    results: list[Result] = field(default_factory=list)
