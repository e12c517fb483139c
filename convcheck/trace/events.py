"""The events of a trace, as they are validated when it is read."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, Field

Setting = bool | float | list[float]


class Start(BaseModel):
    kind: Literal["start"] = "start"
    format: int
    rank: int
    world: int
    step: int


class Tensor(BaseModel):
    shape: list[int]
    dtype: str
    tied: list[str] = []
    gradient: bool = False
    """Whether the model's parameter had a gradient when the optimizer first stepped."""
    start: list[float] = []
    in_model: bool = True
    group: int | None = None
    """None for a tensor that the optimizer does not hold."""
    held_gradient: bool = False
    master: bool = False
    master_is_rounded: bool = False


class Model(BaseModel):
    kind: Literal["model"] = "model"
    optimizer: int
    optimizer_class: str
    step: int
    rebuilt: bool = False
    environment: dict[str, str]
    tensors: dict[str, Tensor]
    buffers: dict[str, str]


class Scaler(BaseModel):
    growth: float
    backoff: float
    interval: int
    clean_steps: int


class Clip(BaseModel):
    kind: str
    limit: float
    norm: float | None = None
    scaled: bool = False


class Inputs(BaseModel):
    rows: int
    sketch: list[float]


class Step(BaseModel):
    kind: Literal["step"] = "step"
    step: int = Field(ge=0)
    optimizer: int = 0
    skipped: bool = False
    backwards: int = 0
    loss: float | None = None
    loss_factor: float | None = None
    scale: float | None = None
    scaler: Scaler | None = None
    """None where there is no scaler, or a hand-written one."""
    groups: list[dict[str, Setting]] = []
    clips: list[Clip] = []
    compute: dict[str, float] = {}
    elements: dict[str, float] = {}
    """By dtype, of the tensors that were computed. Counted only where no matmul is."""
    data: dict[str, Inputs] = {}
    eval_modules: list[str] = []
    in_autocast: bool = False
    gradients: dict[str, float] = {}
    updates: dict[str, float] = {}
    weights: dict[str, float] = {}
    buffers: dict[str, float] = {}
    digests: dict[str, str] = {}
    notes: dict[str, int | str] = {}


class Scale(BaseModel):
    kind: Literal["scale"]
    scale: float


class Metrics(BaseModel):
    kind: Literal["metrics"]
    step: int = Field(ge=0)
    values: dict[str, float]


class Random(BaseModel):
    kind: Literal["random"]
    drew: bool


class Backward(BaseModel):
    kind: Literal["backward"]


class Stop(BaseModel):
    kind: Literal["stop"]
    reason: Literal["done", "lost", "no-optimizer", "captured"]
    unjudged: list[str] = []


class Refusal(BaseModel):
    kind: Literal["refusal"]
    cause: str
    message: str


class Headroom(BaseModel):
    kind: Literal["headroom"]
    step: int
    overflows: bool
    highest: int | None
    """The highest and lowest safe scales, as powers of two times the scale in use."""
    lowest: int | None
    tensors: dict[str, tuple[float, float]]
    """The share of each gradient that is lost, and the share that rounding alone changes."""


class Replayed(BaseModel):
    name: str
    type: str
    compiled: bool
    output: float
    gradient: float = 0.0
    stale: float = 0.0
    slope: float = 0.0


class Modules(BaseModel):
    kind: Literal["modules"]
    step: int
    modules: list[Replayed]
    coarse_share: float
    raised: dict[str, str] = {}
    """The modules whose replay raised an exception, with its type."""


class Updates(BaseModel):
    kind: Literal["updates"]
    step: int
    lost: dict[str, float]


class Masters(BaseModel):
    kind: Literal["masters"]
    step: int
    apart: dict[str, float]
    """How far each half-precision parameter is from its master, relative to its size."""


class Origin(BaseModel):
    kind: Literal["origin"]
    step: int
    phase: Literal["forward", "backward", "optimizer"]
    module: str | None
    operator: str
    value: str
    dtype: str
    from_finite: bool
    overflow: bool


class Opaque(BaseModel):
    """An autograd function that seems to multiply matrices, yet ran no kernel that the observer knows."""

    kind: Literal["opaque"]
    name: str
    dtypes: list[str]
    reshapes: bool
    """Whether an input has another shape than its outputs, as in a linear layer and unlike in attention."""


class Unprobed(BaseModel):
    kind: Literal["unprobed"]
    probe: str
    step: int
    reason: str
    rerun: bool


Probe = Headroom | Modules | Updates | Masters | Origin | Opaque | Unprobed
Event = Annotated[
    Start | Model | Step | Scale | Metrics | Random | Backward | Stop | Refusal | Probe, Field(discriminator="kind")
]
