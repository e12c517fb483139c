"""The events of the shadow step, and of the probes that plan it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["set-up", "forward", "backward", "optimizer", "after the step", "evaluation"]
Sink = Literal["operand", "loss", "gradient", "update", "integer", "choice", "read"]
"""Where an error starts to matter: a matmul's operand, the loss, a parameter's gradient, an operand of its update,
a whole number, an argmax or the like, or a value that the program reads."""


@dataclass(frozen=True, kw_only=True)
class Place:
    operator: str
    phase: Phase
    module: str | None = None
    source: str | None = None
    """In backward, the line of the forward that it belongs to."""
    caller: str | None = None
    """The user's own line, where `source` is a library's."""


@dataclass(kw_only=True)
class Deviation:
    """How far a value was from its fp32 shadow where it came to matter. Errors are relative to the shadow's norm."""

    kind: Literal["deviation"] = "deviation"
    step: int
    phase: Phase
    sink: Sink
    subject: str | None = None
    """The operator, or the tensor, at the sink."""
    dtype: str
    error: float
    """Infinite where the value is not finite and its shadow is. For integers, the share that differs."""
    explained: float
    """What the rounding of matmuls' results, which mixed precision cannot avoid, does to the same value."""
    rounded: Place
    magnified: Place | None = None
    peak: float = 0.0
    """The error where it was magnified."""


@dataclass(kw_only=True)
class LostChange:
    """What one operator's changes to a lasting half-precision tensor have come to, over all steps so far."""

    kind: Literal["lost change"] = "lost change"
    step: int
    """The first at which the operator changed it."""
    tensor: str | None
    role: Literal["weights", "state", "other"]
    dtype: str
    place: Place
    lost: float
    """The share of the exact changes, by norm, that fell on elements which did not move."""
    share: float
    """This operator's share of all exact changes to the tensor, by norm."""


@dataclass(kw_only=True)
class Shadowed:
    kind: Literal["shadowed"] = "shadowed"
    step: int
    operators: int
    raised: list[str] = field(default_factory=list)
    """The operators that could not be run in fp32."""


@dataclass(kw_only=True)
class RoundingCost:
    """What the rounding at one line of one module adds to a step's loss."""

    place: Place
    dtype: str
    gap: float
    floor: float
    """The part of `gap` that comes from the loss's curvature. The rest has a random sign."""
    has_matmul: bool


@dataclass(kw_only=True)
class LossInFp32:
    """A step's loss, and the loss of the fp32 lane at the same weights and batch. All figures have the loss scale."""

    kind: Literal["loss in fp32"] = "loss in fp32"
    step: int
    optimizer: int
    loss: float
    in_fp32: float
    floor: float
    """The sum over all places. `costs` has only the largest."""
    costs: list[RoundingCost]
    is_cross_entropy: bool = False
    """Whether the forward pass had the operators of one."""
    restarts: list[str] = field(default_factory=list)
    """The operators after which the lane started afresh from the real values, so that earlier rounding is left out."""
    evicted: bool = False
    """Whether it also did so for lack of memory."""


@dataclass(kw_only=True)
class Evaluation:
    """Between two steps, a model ran in a way in which it had not run between earlier ones."""

    kind: Literal["evaluation"] = "evaluation"
    step: int


@dataclass(kw_only=True)
class Kept:
    dtype: str
    holds: str
    """The coarsest dtype that holds all of its values exactly."""


@dataclass(kw_only=True)
class Lasting:
    """How precisely the tensors that outlive a step are kept, apart from weights."""

    kind: Literal["lasting"] = "lasting"
    step: int
    optimizer: int
    state: dict[str, Kept]
    """By the optimizer's own keys, such as exp_avg_sq."""
    constants: dict[str, Kept]
    """Buffers, persistent or not, and tensors that are plain attributes of modules."""
    half_copies: bool
    """Whether a half-precision tensor has the shape of a trained one, and is not a copy of a master."""


@dataclass(kw_only=True)
class Fp8Operand:
    matmul: Place
    dtype: str
    cast: Place | None
    """None where its cast to fp8 was not seen, and so nothing was measured."""
    underflow: float
    """The share of its norm that is lost below the format's normal range."""
    saturation: float


@dataclass(kw_only=True)
class Fp8:
    """A step's fp8 matmuls: for each module, direction and dtype, the operand that loses most."""

    kind: Literal["fp8"] = "fp8"
    step: int
    operands: list[Fp8Operand]


@dataclass(kw_only=True)
class Peak:
    place: Place
    size: float


@dataclass(kw_only=True)
class Peaks:
    """The operators of a step that produced the largest fp16 values. Gradients still carry the loss scale."""

    kind: Literal["peaks"] = "peaks"
    step: int
    activations: list[Peak]
    gradients: list[Peak]


ShadowEvent = Deviation | LostChange | Shadowed | LossInFp32 | Evaluation | Lasting | Fp8 | Peaks
