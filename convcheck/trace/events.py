"""The events of a trace. The observer builds them, and the reader validates them.

A new field needs a default, so that stored traces and baselines still open.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from convcheck.trace.flaw_events import FlawEvent
from convcheck.trace.shadow_events import ShadowEvent

Setting = bool | float | list[float] | str | None

FORCED_AMP = "forced_amp"
"""The note of a run whose mixed precision is convcheck's doing."""
BY_HAND = "by hand"
"""Stands for the class of the optimizer, in a program that writes to its weights itself."""
DIRECTION_STEPS = 3
"""An optimizer's first applied steps, at which directions are measured. The third is the first with real momentum."""
TRAVEL_STEPS = 16
"""Those at which travel is measured: enough for an update of a tenth of the weights' spacing to show."""


@dataclass(kw_only=True)
class Start:
    kind: Literal["start"] = "start"
    format: int
    rank: int
    world: int
    step: int
    data_group: int | None = None
    """Ranks of one group train on the same batch. None stands for a group of its own."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """Where the program called one of torch's functions, as FILE:LINE."""

    source: str
    caller: str | None = None
    """The user's own line, where `source` is a library's."""


@dataclass(kw_only=True)
class Tensor:
    shape: list[int]
    dtype: str
    tied: list[str] = field(default_factory=list)
    gradient: bool = False
    """Whether the model's parameter had a gradient when the optimizer first stepped."""
    start: list[float] = field(default_factory=list)
    in_model: bool = True
    group: int | None = None
    """None for a tensor that the optimizer does not hold."""
    held_gradient: bool = False
    master: bool = False
    master_is_rounded: bool = False
    start_holds: str | None = None
    """For a trained tensor, the coarsest dtype that holds its starting values exactly."""
    placement: Literal["replicated", "sharded"] = "replicated"
    """Whether every rank's model holds all of it, or each a part."""
    part: str | None = None
    """Names the elements that this rank has measured, if not all. Ranks with the same name have the same elements."""
    quantised: str | None = None
    """Its class or its dtype, if it has at most a byte for each value."""


@dataclass(kw_only=True)
class Model:
    kind: Literal["model"] = "model"
    optimizer: int
    optimizer_class: str
    step: int
    rebuilt: bool = False
    environment: dict[str, str]
    tensors: dict[str, Tensor]
    buffers: dict[str, str]
    model_parallel: list[int] = field(default_factory=list)
    """The ranks that compute one model with this one, as under tensor parallelism, and so may share its batch."""
    built: Call | None = None
    """Where the optimizer was constructed."""
    module_classes: dict[str, str] = field(default_factory=dict)
    """The class of each module whose own name is only a number, as in a Sequential."""


@dataclass(kw_only=True)
class Scaler:
    growth: float
    backoff: float
    interval: int
    clean_steps: int


@dataclass(kw_only=True)
class Clip:
    kind: str
    limit: float
    norm: float | None = None
    scaled: bool = False
    call: Call | None = None


@dataclass(kw_only=True)
class Inputs:
    rows: int
    sketch: list[float]
    exact: bool = True
    """False in a baseline whose twins were given other values, as with a carried state or sampled actions."""


@dataclass(kw_only=True)
class OptimizerState:
    """What an optimizer remembers as it begins a step."""

    tensors: int
    """How many have any state."""
    sizes: dict[str, float] = field(default_factory=dict)
    """For the smallest of them, the norm of each part of its state."""


@dataclass(kw_only=True)
class Step:
    kind: Literal["step"] = "step"
    step: int
    optimizer: int = 0
    skipped: bool = False
    backwards: int = 0
    cleared_backwards: int | None = None
    """How many of them came before a zero_grad of this optimizer's tensors. None where that was not recorded."""
    loss: float | None = None
    loss_factor: float | None = None
    scale: float | None = None
    scaler: Scaler | None = None
    """None where there is no scaler, or a hand-written one."""
    groups: list[dict[str, Setting]] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)
    compute: dict[str, float] = field(default_factory=dict)
    """Multiply-adds of one rank, by dtype."""
    elements: dict[str, float] = field(default_factory=dict)
    """By dtype, of the tensors that were computed. Counted only where no matmul is."""
    data: dict[str, Inputs] = field(default_factory=dict)
    targets: dict[str, Inputs] = field(default_factory=dict)
    """What torch's standard losses were given as the truth."""
    recomputed: list[str] = field(default_factory=list)
    """Modules that updated their running statistics once more, in backward."""
    sporadic: list[str] = field(default_factory=list)
    """In a baseline, tensors that get a gradient at this step in only some of the reference and its twins."""
    eval_modules: list[str] = field(default_factory=list)
    in_autocast: bool = False
    gradients: dict[str, float] = field(default_factory=dict)
    addends: dict[str, list[float]] = field(default_factory=dict)
    """For a gradient that the optimizer has yet to sum over ranks, this rank's term. `gradients` has its norm."""
    updates: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    buffers: dict[str, float] = field(default_factory=dict)
    gradient_directions: dict[str, list[float]] = field(default_factory=dict)
    """Fixed projections of each gradient, over its norm."""
    update_directions: dict[str, list[float]] = field(default_factory=dict)
    travel: dict[str, float] = field(default_factory=dict)
    """The sum of the absolute changes of each tensor's elements."""
    spacing: dict[str, float] = field(default_factory=dict)
    """At least the norm of the gaps from each tensor's elements to the next numbers of its dtype."""
    state: OptimizerState | None = None
    digests: dict[str, str] = field(default_factory=dict)
    notes: dict[str, int | str] = field(default_factory=dict)
    calls: dict[str, Call] = field(default_factory=dict)
    """Of the optimizer's `step`, the `zero_grad` that `cleared_backwards` counts to, and the scaler's last `update`."""


PER_TENSOR = (
    "gradients",
    "addends",
    "updates",
    "weights",
    "gradient_directions",
    "update_directions",
    "travel",
    "spacing",
)
"""The fields of a step that have an entry for each trained tensor."""


@dataclass(kw_only=True)
class Scale:
    kind: Literal["scale"] = "scale"
    scale: float


@dataclass(kw_only=True)
class Metrics:
    kind: Literal["metrics"] = "metrics"
    step: int
    values: dict[str, float]


@dataclass(kw_only=True)
class Random:
    kind: Literal["random"] = "random"
    drew: bool


@dataclass(kw_only=True)
class Backward:
    kind: Literal["backward"] = "backward"


@dataclass(kw_only=True)
class Stop:
    kind: Literal["stop"] = "stop"
    reason: Literal["done", "lost", "no-optimizer", "captured", "unreadable"]
    detail: str | None = None
    """What could not be read."""
    unjudged: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Refusal:
    kind: Literal["refusal"] = "refusal"
    cause: str
    message: str


@dataclass(kw_only=True)
class Headroom:
    kind: Literal["headroom"] = "headroom"
    step: int
    overflows: bool
    highest: int | None
    """The highest and lowest safe scales, as powers of two times the scale in use."""
    lowest: int | None
    tensors: dict[str, tuple[float, float]]
    """The share of each gradient that is lost, and the share that rounding alone changes."""


@dataclass(kw_only=True)
class Compared:
    name: str
    type: str
    compiled: bool
    output: float
    gradient: float = 0.0
    stale: float = 0.0
    slope: float = 0.0


@dataclass(kw_only=True)
class Modules:
    kind: Literal["modules"] = "modules"
    step: int
    modules: list[Compared]
    coarse_share: float | None = None
    """Only in stored files. Nothing reads it."""
    raised: dict[str, str] = field(default_factory=dict)
    """The modules whose fp32 copy raised an exception, with its type."""


@dataclass(kw_only=True)
class Updates:
    kind: Literal["updates"] = "updates"
    step: int
    lost: dict[str, float]


@dataclass(kw_only=True)
class Masters:
    kind: Literal["masters"] = "masters"
    step: int
    apart: dict[str, float]
    """How far each half-precision parameter is from its master, relative to its size."""


@dataclass(kw_only=True)
class Origin:
    kind: Literal["origin"] = "origin"
    step: int
    phase: Literal["forward", "backward", "optimizer"]
    module: str | None
    operator: str
    value: str
    dtype: str
    from_finite: bool
    overflow: bool
    source: str | None = None
    caller: str | None = None
    """The user's own line, where `source` is a library's."""


@dataclass(kw_only=True)
class Opaque:
    """An autograd function that seems to multiply matrices, yet ran no kernel that the observer knows."""

    kind: Literal["opaque"] = "opaque"
    name: str
    dtypes: list[str]
    reshapes: bool
    """Whether an input has another shape than its outputs, as in a linear layer and unlike in attention."""


@dataclass(kw_only=True)
class Unprobed:
    kind: Literal["unprobed"] = "unprobed"
    probe: str
    step: int
    reason: str
    rerun: bool
    due: bool = True
    """False where it cannot apply to such a program."""


@dataclass(kw_only=True)
class HeldOut:
    """A loss on one batch of an evaluation, which the program computed or logged after that step."""

    kind: Literal["held-out"] = "held-out"
    step: int
    name: str
    total: float
    count: float
    samples: list[float]
    """Sums that tell these samples from others."""


ProbeEvent = Headroom | HeldOut | Modules | Updates | Masters | Origin | Opaque | Unprobed | FlawEvent | ShadowEvent
Event = Start | Model | Step | Scale | Metrics | Random | Backward | Stop | Refusal | ProbeEvent
