"""The trace events of the shadow step (see `observe/shadow/step.py`), and of the probe of stored dtypes.

The `kind` strings and the field names are stored in traces and baselines, and must not change.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from convcheck.trace.run_plan import SHADOW_OVER_MATMULS

Phase = Literal["set-up", "forward", "backward", "optimizer", "after the step", "evaluation"]
Sink = Literal["operand", "loss", "gradient", "update", "integer", "choice", "read"]
"""A use of a value at which its error starts to matter: as a matmul's operand, as the loss, as a parameter's gradient,
in a weight update, as a whole number, in a choice such as a top-k or a clip, or by being read into Python."""


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where in the program an operator ran."""

    operator: str
    phase: Phase
    module: str | None = None
    source: str | None = None
    """FILE:LINE. For an operator in backward, this is the line of the matching forward operator."""
    caller: str | None = None
    """The user's own line, if `source` is in a library."""
    module_class: str | None = None
    model: str | None = None
    """The model that the module belongs to, if the program has several."""


@dataclass(kw_only=True)
class Deviation:
    """The error of a value against its fp32 shadow, measured at a sink. Errors are relative to the shadow's norm."""

    kind: Literal["deviation"] = "deviation"
    step: int
    phase: Phase
    sink: Sink
    subject: str | None = None
    """The operator that uses the value, or the name of the parameter that it belongs to."""
    dtype: str
    error: float
    """Infinite if only the shadow is finite. For whole numbers and choices, the share of them that differ."""
    explained: float
    """The error that rounding the results of matmuls causes in the same value. Mixed precision cannot avoid it."""
    rounded: Place
    """The operator that rounded to `dtype`."""
    magnified: Place | None = None
    """A later operator that made the error much larger."""
    peak: float = 0.0
    """The error of that operator's output."""
    is_sample: bool = False
    """Whether the value that was rounded is a random sample."""
    unrounded_use: Place | None = None
    """An operator that uses that sample as it was before it was rounded."""
    was_non_finite: bool = False
    """Whether `rounded` gave an inf or a NaN. A later operator can make that finite again, as dividing by it does."""

    @property
    def is_explained(self) -> bool:
        """Whether the rounding of matmul results, which mixed precision cannot avoid, accounts for the error."""
        error, explained = self.error, self.explained
        if self.sink == "choice" and math.isfinite(error):  # a share cannot exceed 1, so compare the odds
            return error * (1 - explained) <= SHADOW_OVER_MATMULS * explained * (1 - error)
        return error <= SHADOW_OVER_MATMULS * explained


@dataclass(kw_only=True)
class LostChange:
    """How much of one operator's changes to a persistent half-precision tensor was lost to rounding, over all steps."""

    kind: Literal["lost change"] = "lost change"
    step: int
    """The first step in which the operator changed the tensor."""
    tensor: str | None
    role: Literal["weights", "state", "other"]
    dtype: str
    place: Place
    lost: float
    """The share of the exact changes, by norm, that went to elements whose stored value did not change."""
    share: float
    """This operator's share of all exact changes to the tensor, by norm."""

    @property
    def parameter(self) -> str | None:
        """The name of the tensor or, for optimizer state such as "exp_avg of head.bias", that of its parameter."""
        return self.tensor and self.tensor.rpartition(" of ")[2]


@dataclass(kw_only=True)
class Shadowed:
    """The shadow step checked this step's operators outside matmuls (see observe/shadow/local_lane.py)."""

    kind: Literal["shadowed"] = "shadowed"
    step: int
    operators: int
    raised: list[str] = field(default_factory=list)
    """The operators that could not be run in fp32."""


@dataclass(kw_only=True)
class RoundingCost:
    """What the rounding at one source line of one module adds to a step's loss."""

    place: Place
    dtype: str
    gap: float
    floor: float
    """The part of `gap` that comes from the curvature of the loss. The rest has a random sign."""
    has_matmul: bool


@dataclass(kw_only=True)
class LossInFp32:
    """A step's loss, and the loss that fp32 computes from the same weights and batch. Both include the loss scale."""

    kind: Literal["loss in fp32"] = "loss in fp32"
    step: int
    optimizer: int
    loss: float
    in_fp32: float
    floor: float | None
    """The sum of the floors of all source lines, of which `costs` lists the largest. None if it was not measured."""
    costs: list[RoundingCost]
    is_cross_entropy: bool = False
    """Whether the forward pass ran the operators of a cross-entropy loss."""
    restarts: list[str] = field(default_factory=list)
    """The operators after which the fp32 computation restarted from the real values, omitting earlier rounding."""
    evicted: bool = False
    """Whether the fp32 computation also restarted for lack of memory."""


@dataclass(kw_only=True)
class Evaluation:
    """Older traces store this event, which marks a step after which the program evaluated. Nothing reads it."""

    kind: Literal["evaluation"] = "evaluation"
    step: int


@dataclass(kw_only=True)
class StoredDtype:
    """How precisely a persistent tensor is stored."""

    dtype: str
    holds: str
    """The coarsest dtype that represents all of its values exactly."""


@dataclass(kw_only=True)
class PersistentDtypes:
    """The dtypes of the tensors that persist from step to step, apart from the weights."""

    kind: Literal["lasting"] = "lasting"
    step: int
    optimizer: int
    state: dict[str, StoredDtype]
    """The optimizer's state, by its own keys such as `exp_avg_sq`."""
    constants: dict[str, StoredDtype]
    """Buffers, and tensors that are plain attributes of modules."""
    half_copies: bool | None = None
    """Older baselines store this, and keep it when they are rewritten. Nothing reads it."""


@dataclass(kw_only=True)
class Fp8Operand:
    matmul: Place
    dtype: str
    cast: Place | None
    """None if the cast to fp8 was not observed, in which case nothing was measured."""
    underflow: float
    """The share of the operand's norm that is lost below the format's smallest normal number."""
    saturation: float
    """The share of the operand's norm that is lost above the format's largest number."""
    bypassed: list[str] = field(default_factory=list)
    """The layers inside the matmul's module that are never called, as when it passes their weights to a function."""


@dataclass(kw_only=True)
class Fp8:
    """A step's fp8 matmuls, with only the operand that loses most for each module, phase and dtype."""

    kind: Literal["fp8"] = "fp8"
    step: int
    operands: list[Fp8Operand]


@dataclass(kw_only=True)
class Peak:
    place: Place
    size: float


@dataclass(kw_only=True)
class Peaks:
    """The operators that produced the largest fp16 values of a step. Gradients include the loss scale."""

    kind: Literal["peaks"] = "peaks"
    step: int
    activations: list[Peak]
    gradients: list[Peak]


ShadowEvent = Deviation | LostChange | Shadowed | LossInFp32 | Evaluation | PersistentDtypes | Fp8 | Peaks
