"""The events of a trace. The observer builds them, and the reader validates them.

A new field needs a default, so that stored traces and baselines still open.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from convcheck.trace.flow_events import Flow
from convcheck.trace.search import Survey, Trial
from convcheck.trace.shadow_events import ShadowEvent

Setting = bool | float | list[float] | str | None

FORCED_AMP = "forced_amp"
"""A key in a step's notes, set when convcheck and not the program switched mixed precision on."""
FORCED_FROM_STEP = "forced_from_step"
"""The first step with that mixed precision, if it is not step 1."""
COMPILE_OFF = "compile_off"
"""A key in a step's notes, set when the program calls torch.compile and convcheck has switched that off."""
FP32_MODULES = "fp32 modules"
"""The probe whose `Measurement` names the modules and lines that a mixed-precision program runs in fp32."""
UNDONE_CASTS = "undone casts"
"""The `Measurement` that names the lines whose casts to half precision `convcheck fix` has turned into fp32."""
NONDETERMINISTIC = "nondeterministic_operators"
"""A key in a step's notes, which lists the operators that ran although torch has no deterministic kernel for them."""
BY_HAND = "by hand"
"""The `optimizer_class` of a program that updates its weights itself, with no torch optimizer."""
DIRECTION_STEPS = 3
"""Directions are measured at this many of the first applied steps. The third is the first with real momentum."""
MOST_SKIPPED_BATCHES = 16
"""A program that skips this many batches in a row for an inf or NaN loss has stopped training."""
WEIGHT_CHANGE_STEPS = 16
"""Weight changes are summed over this many applied steps, enough to detect updates of 0.1 rounding intervals."""


@dataclass(kw_only=True)
class Start:
    """A process began training. A resumed run has several."""

    kind: Literal["start"] = "start"
    format: int
    rank: int
    world: int
    step: int
    data_group: int | None = None
    """Ranks in one group train on the same batch. None means that the rank is alone in its group."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """Where the program called one of torch's functions, as FILE:LINE."""

    source: str
    caller: str | None = None
    """The user's own line, if `source` is in a library."""


@dataclass(kw_only=True)
class Tensor:
    """A parameter of the model, or a tensor that the optimizer holds."""

    shape: list[int]
    dtype: str
    tied: list[str] = field(default_factory=list)
    gradient: bool = False
    """Whether the model's parameter had a gradient when the optimizer first stepped."""
    start: list[float] = field(default_factory=list)
    """A sketch (see sketches.py) of the initial values, or of the master weights if there are any."""
    in_model: bool = True
    group: int | None = None
    """The index of its parameter group, or None if the optimizer does not hold it."""
    held_gradient: bool = False
    """Whether the optimizer's own tensor, which may be a master copy, had a gradient at that time."""
    master: bool = False
    master_is_rounded: bool = False
    """Whether the master weights hold only values that the parameter's dtype can represent."""
    start_holds: str | None = None
    """For a trained tensor, the coarsest dtype that holds its starting values exactly."""
    placement: Literal["replicated", "sharded"] = "replicated"
    """Whether the model holds the whole tensor on every rank, or one shard on each."""
    part: str | None = None
    """A name for the shard that this rank measured, or None if it measured the whole tensor."""
    quantised: str | None = None
    """The tensor's class or dtype, if it stores at most one byte per value."""


@dataclass(kw_only=True)
class Model:
    """An optimizer and the model that it trains, recorded at its first step and again whenever it is rebuilt."""

    kind: Literal["model"] = "model"
    optimizer: int
    optimizer_class: str
    step: int
    rebuilt: bool = False
    environment: dict[str, str]
    tensors: dict[str, Tensor]
    buffers: dict[str, str]
    """The dtype of each buffer."""
    model_parallel: list[int] = field(default_factory=list)
    """The ranks that compute one model with this one, as under tensor parallelism, and so may share its batch."""
    built: Call | None = None
    """Where the optimizer was constructed."""
    module_classes: dict[str, str] = field(default_factory=dict)
    """The class of each module whose own name is only a number, as in a Sequential."""


@dataclass(kw_only=True)
class Scaler:
    """The settings and the state of a GradScaler."""

    growth: float
    backoff: float
    interval: int
    clean_steps: int


@dataclass(kw_only=True)
class Clip:
    """One call of a gradient clipping function."""

    kind: str
    limit: float
    norm: float | None = None
    """The total norm before clipping."""
    scaled: bool = False
    """Whether the GradScaler had not yet unscaled the gradients."""
    call: Call | None = None


@dataclass(kw_only=True)
class Inputs:
    """One input or target tensor, summed over the step's micro-batches (see sketches.py)."""

    rows: int
    sketch: list[float]
    exact: bool = True
    """False in a baseline if the twins had different values, as with a carried state or sampled actions."""


@dataclass(kw_only=True)
class OptimizerState:
    """A summary of the optimizer's state at the start of a step."""

    tensors: int
    """The number of parameters that have any state."""
    sizes: dict[str, float] = field(default_factory=dict)
    """The norm of each state entry, for the smallest parameter that has state."""

    @property
    def step_count(self) -> float:
        """The number of updates so far, under the key that torch's optimizers and most others use."""
        return self.sizes.get("step", 0.0)


@dataclass(kw_only=True)
class Step:
    """One step of one optimizer. `gradients`, `updates`, `weights` and `buffers` hold each tensor's norm."""

    kind: Literal["step"] = "step"
    step: int
    optimizer: int = 0
    skipped: bool = False
    backwards: int = 0
    cleared_backwards: int | None = None
    """The number of backward passes whose gradients zero_grad() cleared before this step. None if not recorded."""
    loss: float | None = None
    loss_factor: float | None = None
    """A constant by which the loss was multiplied just before backward(). It may be an unreported loss scale."""
    scale: float | None = None
    scaler: Scaler | None = None
    """None if there is no loss scaler, or only a hand-written one."""
    groups: list[dict[str, Setting]] = field(default_factory=list)
    estimates: list[str] = field(default_factory=list)
    """The keys of `groups` that the optimizer itself wrote in this step, as Prodigy does its `d`."""
    gradient_factor: float | None = None
    """The last constant by which a hand-written update multiplied the gradients in place, such as its learning rate."""
    clips: list[Clip] = field(default_factory=list)
    compute: dict[str, float] = field(default_factory=dict)
    """Multiply-adds of one rank, by dtype."""
    elements: dict[str, float] = field(default_factory=dict)
    """The number of elements computed, by dtype. Counted only if the step has no matmul."""
    data: dict[str, Inputs] = field(default_factory=dict)
    targets: dict[str, Inputs] = field(default_factory=dict)
    """The targets that were passed to torch's standard loss functions."""
    recomputed: list[str] = field(default_factory=list)
    """The modules that updated their running statistics again in the backward pass."""
    sporadic: list[str] = field(default_factory=list)
    """In a baseline, the tensors that got a gradient at this step in only some of the reference and its twins."""
    eval_modules: list[str] = field(default_factory=list)
    """The modules in eval mode that are known to depend on their mode, such as Dropout and BatchNorm."""
    other_eval_modules: list[str] = field(default_factory=list)
    """The modules in eval mode that may ignore their mode. Most modules of a program's own classes do."""
    in_autocast: bool = False
    gradients: dict[str, float] = field(default_factory=dict)
    addends: dict[str, list[float]] = field(default_factory=dict)
    """Projections of this rank's local gradients, where the optimizer has yet to sum them over the ranks."""
    updates: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    buffers: dict[str, float] = field(default_factory=dict)
    gradient_directions: dict[str, list[float]] = field(default_factory=dict)
    """Fixed projections of each gradient, divided by its norm."""
    update_directions: dict[str, list[float]] = field(default_factory=dict)
    travel: dict[str, float] = field(default_factory=dict)
    """The sum of the absolute changes of each tensor's elements."""
    spacing: dict[str, float] = field(default_factory=dict)
    """An upper bound on the norm of the distances from each tensor's elements to the next representable numbers."""
    state: OptimizerState | None = None
    digests: dict[str, str] = field(default_factory=dict)
    notes: dict[str, int | str] = field(default_factory=dict)
    calls: dict[str, Call] = field(default_factory=dict)
    """The source lines of optimizer.step(), the zero_grad() behind `cleared_backwards`, and scaler.update()."""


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
    """The loss scale of the preceding step, which a hand-written scaler reported after that step."""

    kind: Literal["scale"] = "scale"
    scale: float


@dataclass(kw_only=True)
class Metrics:
    """Values that the program passed to `convcheck.log`."""

    kind: Literal["metrics"] = "metrics"
    step: int
    values: dict[str, float]


@dataclass(kw_only=True)
class Random:
    """Whether training drew random numbers, as dropout does."""

    kind: Literal["random"] = "random"
    drew: bool


@dataclass(kw_only=True)
class Backward:
    """A backward pass began. This distinguishes a rank that hangs from the ranks that wait for it."""

    kind: Literal["backward"] = "backward"


@dataclass(kw_only=True)
class Stop:
    """The observer stopped the program."""

    kind: Literal["stop"] = "stop"
    reason: Literal["done", "lost", "no-optimizer", "captured", "unreadable"]
    detail: str | None = None
    """With the reason "unreadable", what the observer could not read."""
    unjudged: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Refusal:
    """The program refused to train as it was set up."""

    kind: Literal["refusal"] = "refusal"
    cause: str
    message: str


@dataclass(kw_only=True)
class Headroom:
    """The result of repeating one backward pass at other loss scales."""

    kind: Literal["headroom"] = "headroom"
    step: int
    overflows: bool
    highest: int | None
    """The highest and lowest safe loss scales, as exponents of two relative to the scale in use."""
    lowest: int | None
    tensors: dict[str, tuple[float, float]]
    """For each gradient: the share lost to underflow, and the share that rounding alone changes."""


@dataclass(kw_only=True)
class Compared:
    """The relative errors of one module against its fp32 copy. `slope` is its error against finite differences."""

    name: str
    type: str
    compiled: bool
    output: float
    gradient: float = 0.0
    stale: float = 0.0
    slope: float = 0.0
    model: str | None = None
    """The model that the module belongs to, if the program has several."""


@dataclass(kw_only=True)
class Modules:
    kind: Literal["modules"] = "modules"
    step: int
    modules: list[Compared]
    coarse_share: float | None = None
    """Older baselines store this, and keep it when they are rewritten. Nothing reads it."""
    raised: dict[str, str] = field(default_factory=dict)
    """The modules whose fp32 copy raised an exception, with its type."""
    has_postponed: bool = False
    """Whether a further event for this step is due when the run ends, with the program's own modules."""


@dataclass(kw_only=True)
class Updates:
    """Older traces and baselines store this event, and keep it when they are rewritten. Nothing reads it."""

    kind: Literal["updates"] = "updates"
    step: int
    lost: dict[str, float]


@dataclass(kw_only=True)
class Masters:
    kind: Literal["masters"] = "masters"
    step: int
    apart: dict[str, float]
    """The relative distance of each half-precision parameter from its fp32 master weights."""


@dataclass(kw_only=True)
class Origin:
    """The first operator that produced an inf or a NaN."""

    kind: Literal["origin"] = "origin"
    step: int
    phase: Literal["forward", "backward", "optimizer", "evaluation"]
    module: str | None
    operator: str
    value: str
    dtype: str
    from_finite: bool
    overflow: bool
    source: str | None = None
    caller: str | None = None
    """The user's own line, if `source` is in a library."""
    module_class: str | None = None
    model: str | None = None
    """The model that the module belongs to, if the program has several."""
    backward_of: str | None = None
    """If `operator` ran in the derivative of one of torch's operators, that forward operator."""
    constant: float | None = None
    """A number among the operator's arguments that `dtype` cannot hold."""

    def without_lines(self, lines: list[str]) -> Origin:
        """The lines that are running while a forward pass is repeated are not those that first called the model."""
        source, caller = (None if x in lines else x for x in (self.source, self.caller))
        return replace(self, source=source, caller=caller)


@dataclass(kw_only=True)
class SkippedLoss:
    """The program tested a value of its forward pass that was inf or NaN, and no backward pass followed."""

    kind: Literal["skipped-loss"] = "skipped-loss"
    step: int
    first_step: int
    count: int
    """The number of such batches since `first_step`."""
    in_a_row: int
    """Their number since the last backward pass."""
    ends_run: bool
    """Whether the program ended before another batch began."""
    absorbed: bool = False
    """Set under `watch` if the loss did have a backward pass, but its step was skipped or left the weights finite."""
    test: Call | None = None
    origin: Origin | None = None


@dataclass(kw_only=True)
class Opaque:
    """An autograd function that seems to multiply matrices, yet ran no kernel that the observer recognises."""

    kind: Literal["opaque"] = "opaque"
    name: str
    dtypes: list[str]
    reshapes: bool
    """Whether an input's shape differs from the outputs', as in a linear layer but not in attention."""


@dataclass(kw_only=True)
class KeptPlaces:
    """What `keep_fp32:` has done so far. It is written again whenever that changes."""

    kind: Literal["kept places"] = "kept places"
    replaced: list[str] = field(default_factory=list)
    """The dtypes in which the places would have run."""
    not_kept: dict[str, str] = field(default_factory=dict)
    """The places that match nothing or cannot be kept, each with a message that says why."""
    not_reached: dict[str, str] = field(default_factory=dict)
    """The places that have not run yet, each with a message."""
    mixed_calls: list[str] = field(default_factory=list)
    """The calls outside the places that needed a cast to accept their fp32 results, each as an instruction."""


@dataclass(kw_only=True)
class Measurement:
    """Named numbers that a probe wrote with `Probe.record`, so that a simple probe needs no event of its own."""

    kind: Literal["measurement"] = "measurement"
    probe: str
    step: int
    values: dict[str, float]


@dataclass(kw_only=True)
class Unprobed:
    """A probe did not run. With `rerun`, it asks to run in a disposable rerun instead."""

    kind: Literal["unprobed"] = "unprobed"
    probe: str
    step: int
    reason: str
    rerun: bool
    due: bool = True
    """False if the probe does not apply to this kind of program."""


@dataclass(kw_only=True)
class HeldOut:
    """A loss on one batch of an evaluation, which the program computed or logged after that step."""

    kind: Literal["held-out"] = "held-out"
    step: int
    name: str
    total: float
    count: float
    samples: list[float]
    """Checksums that identify the evaluated samples."""


@dataclass(kw_only=True)
class Uncleared:
    """A backward pass added to gradients that were left over, and the optimizer then used the sum."""

    kind: Literal["uncleared"] = "uncleared"
    step: int
    tensors: list[str]
    left_by: Literal["last step", "other optimizer"]
    source: str | None = None
    """The line of that backward() call."""
    caller: str | None = None
    """The user's own line, if `source` is in a library."""


@dataclass(kw_only=True)
class DoubleSoftmax:
    """A loss that applies its own softmax or sigmoid was given probabilities."""

    kind: Literal["double-softmax"] = "double-softmax"
    step: int
    function: Literal["softmax", "sigmoid"]
    source: str | None = None
    """The line of the first softmax or sigmoid."""
    caller: str | None = None


@dataclass(kw_only=True)
class RepeatedShuffle:
    """A shuffle gave the same order twice, with training in between. It may not be the training data's shuffle."""

    kind: Literal["repeated-shuffle"] = "repeated-shuffle"
    step: int
    first_step: int
    """The step that followed the first shuffle. `step` followed the second."""
    size: int
    sampler: str | None = None
    """The Sampler's class, if both shuffles came from Samplers over the same dataset."""
    has_set_epoch: bool = False
    source: str | None = None
    caller: str | None = None


@dataclass(kw_only=True)
class Draw:
    """The random tensors of one distribution and one shape that one line drew during a step."""

    distribution: str
    shape: list[int]
    count: int
    state: str
    """A digest of the generator's state before the first of these tensors was drawn."""
    in_dataset: bool = False
    is_input: bool = False
    """Whether the drawn tensor itself was passed to a module."""
    source: str | None = None
    caller: str | None = None


@dataclass(kw_only=True)
class Draws:
    """One rank's random draws during a step, other than those of dropout."""

    kind: Literal["draws"] = "draws"
    step: int
    draws: list[Draw]
    inputs: list[list[int]]
    """The shapes of the model's inputs."""


@dataclass(kw_only=True)
class Flaws:
    """In a baseline, the lints that the reference itself has."""

    kind: Literal["flaws"] = "flaws"
    causes: list[str]


FlawEvent = Uncleared | DoubleSoftmax | RepeatedShuffle | Draws | Flaws
"""The events behind the lints in judge/checks/lints.py."""
ProbeEvent = (
    Headroom
    | HeldOut
    | Modules
    | Updates
    | Masters
    | Origin
    | SkippedLoss
    | Opaque
    | Measurement
    | Unprobed
    | FlawEvent
    | ShadowEvent
    | Flow
    | KeptPlaces
    | Survey
    | Trial
)
Event = Start | Model | Step | Scale | Metrics | Random | Backward | Stop | Refusal | ProbeEvent
