"""The observer's instructions for one run, which it reads from a file in the run's folder."""

from __future__ import annotations

import json
import signal
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from convcheck.trace.folder import RUN_PLAN
from convcheck.trace.search import SearchPlan, Trial

RUN_VARIABLE = "CONVCHECK_RUN"
SCRATCH_VARIABLE = "CONVCHECK_SCRATCH"
GPUS_VARIABLE = "CONVCHECK_GIVEN_GPUS"
"""The run's own value of CUDA_VISIBLE_DEVICES. It is not set for a run that spans several machines."""
STACKS_SIGNAL = signal.SIGURG
"""Sent at a time-out, so that each Python process logs its stacks. Other processes ignore this signal by default.

SIGUSR1 and SIGUSR2 are taken: on those, Lightning and submitit requeue the user's Slurm job.
"""

# A gradient underflows if it loses more than UNDERFLOW_LIMIT of itself, and this many times its rounding error.
UNDERFLOW_LIMIT = 0.01
UNDERFLOW_OVER_ROUNDING = 4.0
# A value has lost precision if its error against its fp32 shadow exceeds SHADOW_ROUNDOFFS unit roundoffs, and also
# SHADOW_OVER_MATMULS times the error that comes from rounding the results of matmuls.
SHADOW_ROUNDOFFS = 8
SHADOW_OVER_MATMULS = 4.0
# The loss gap is a mean over this many steps. Fewer give no useful standard error.
FEWEST_GAP_STEPS, MOST_GAP_STEPS = 3, 8


@dataclass(frozen=True)
class Fp8Module:
    name: str
    forward: str | None
    """The dtype of the operands in its forward pass, if that is fp8."""
    gradient: str | None


@dataclass(frozen=True)
class TwinId:
    """Makes the run a twin: an fp32 run with the rounding error of `format` added to its matmuls."""

    format: str
    index: int
    """Selects the rounding grid, so that each twin gets different errors."""
    on_grid: bool = False
    """Whether the weights are stored in the format itself, with master weights that start from those values."""
    fp8: list[Fp8Module] = field(default_factory=list)
    until: int | None = None
    """For an fp32 twin, the last step with rounding. Later steps run in plain fp32."""
    other_weights: bool = False
    """Whether the weights get large noise before their first use, to show which data depend on them."""
    other_draws: bool = False
    """Whether the random generators get new seeds when a model first runs, so that it samples other data."""
    recasts: bool = False
    """Whether half-precision copies of fp32 weights are made anew, so that a case's rerun does not share its errors."""
    exact: list[str] = field(default_factory=list)
    """The modules and the FILE:LINEs whose matmuls are not rounded, because the case runs them in fp32."""


@dataclass(frozen=True)
class Numerics:
    seed: int = 0
    """Added to every seed that the program sets."""
    tf32: Literal["on", "off", "never"] = "off"
    """The initial TF32 setting. With "never", the program cannot switch it back on."""
    native_half: bool = False
    deterministic: bool = True
    twin: TwinId | None = None


@dataclass(frozen=True)
class ShadowPlan:
    """Lets the observer choose the steps to shadow while the program trains (`observe/shadow/schedule.py`)."""

    last_step: int
    max_loss_gap: float
    """A gap that is far below this share of the loss is measured in fewer steps."""
    evaluations: bool = True
    may_end_early: bool = False
    """Whether to measure the loss gap along the way too, in case the program finishes before the last step."""


@dataclass(frozen=True)
class ProbePlan:
    steps: list[int] = field(default_factory=list)
    """The steps at which probes run, except those that have a field of their own below."""
    module_steps: list[int] = field(default_factory=list)
    """The steps at which modules are compared with copies of themselves."""
    origin_step: int | None = None
    """The step at which every operator is watched for the first inf or NaN."""
    traces_next_step: bool = False
    """Whether to watch every operator in the step after the first inf or NaN, for a run that is not repeated."""
    flow_step: int | None = None
    """The step at which every value is sketched, to find a first divergence. Parameters are sketched at all steps."""
    compile_modules: bool = False
    """In an eager rerun, single modules are compiled as the program would have compiled the whole."""
    shadow: ShadowPlan | None = None
    """Without it, the shadow step runs only at the steps in the three lists below."""
    shadow_steps: list[int] = field(default_factory=list)
    """The steps in which every value has an fp32 shadow. Persistent tensors are tracked up to the last of them."""
    shadow_evaluations: list[int] = field(default_factory=list)
    """The steps after which the evaluation is shadowed too."""
    gap_steps: list[int] = field(default_factory=list)
    """The steps whose loss the shadow step also computes in fp32 throughout."""
    survey: bool = False
    """Whether to list the modules that run and the lines that call them, for `convcheck fix`."""


@dataclass
class ReplayedStep:
    """What a replay forces on the reference at one step of one optimizer."""

    optimizer: int
    step: int
    skipped: bool = False
    groups: list[dict[str, Any]] = field(default_factory=list)
    """For each group, the settings to force."""
    clips: list[tuple[str, float]] | None = None
    """The kind and limit of each clipping, in place of the program's own."""
    frozen: list[str] = field(default_factory=list)
    overflows: bool = False
    """Whether the step's gradients are NaN, so that the program's own code finds an overflow there."""


@dataclass(frozen=True)
class Settings:
    """Changes to a program's own mixed-precision settings, which `convcheck fix` proves as remedies."""

    loss_scale: float | None = None
    """Dynamic loss scaling starts from this scale. It is added to a program that has none."""
    bf16_autocast: bool = False
    """The program's own autocast uses bf16, and its GradScaler is off."""
    no_casts: bool = False
    """The program's casts to half precision give fp32, so its weights stay in fp32. Autocast is not affected."""


@dataclass(frozen=True)
class Interventions:
    replay: list[ReplayedStep] = field(default_factory=list)
    eager: bool = False
    """torch.compile and activation checkpointing are off. Such a rerun is disposable, so every probe can run."""
    keep_checkpointing: bool = False
    """With `eager`, activation checkpointing stays on, because the program does not fit in memory without it."""
    force_fp32: bool = False
    """Autocast and GradScaler are off, and casts to half precision give fp32."""
    after_set_up: bool = False
    """With `force_fp32`, the program first builds its model as usual, and the model is then cast to fp32."""
    force_amp: str | None = None
    """The precision of an autocast around each outermost forward. fp16 has dynamic loss scaling too."""
    force_amp_if_fp32: str | None = None
    """Like `force_amp`, but from step 2 on, and only if step 1 had no low precision of its own."""
    amp_until_backward: bool = False
    """With `force_amp`, autocast stays on after a training forward, so that it covers the loss too."""
    keep_fp32: list[str] = field(default_factory=list)
    """The places that run in fp32."""
    search: SearchPlan | None = None
    """The trials of `convcheck fix`, which keep further places."""
    settings: Settings = field(default_factory=Settings)
    plant: dict[str, Any] = field(default_factory=dict)
    forked_twins: list[int] = field(default_factory=list)
    """In a twin, the indices of further twins to fork after the program's set-up, in this order."""


@dataclass(frozen=True)
class LengthPlan:
    """Lets the observer move the last step: later while a loss scale is still coming down, or earlier if slow."""

    may_shorten: bool
    may_force_fp16: bool = False
    """Whether later runs of an fp32 program get a loss scale, which needs more steps."""


@dataclass(frozen=True)
class RunPlan:
    steps: int
    numerics: Numerics = field(default_factory=Numerics)
    probes: ProbePlan = field(default_factory=ProbePlan)
    interventions: Interventions = field(default_factory=Interventions)
    measure_gpu_memory: bool = False
    """The scheduler uses the measurement to decide whether later runs can share the GPU."""
    length: LengthPlan | None = None

    def save(self, folder: Path) -> None:
        (folder / RUN_PLAN).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> RunPlan:
        saved = json.loads((folder / RUN_PLAN).read_text(encoding="utf-8"))
        numerics, interventions = saved["numerics"], saved["interventions"]
        if twin := numerics["twin"]:
            numerics["twin"] = TwinId(**twin | {"fp8": [Fp8Module(**module) for module in twin["fp8"]]})
        interventions["replay"] = [ReplayedStep(**step) for step in interventions["replay"]]
        interventions["settings"] = Settings(**interventions.get("settings", {}))
        if search := interventions.get("search"):
            interventions["search"] = SearchPlan(**search | {"known": [Trial(**x) for x in search["known"]]})
        if shadow := saved["probes"].get("shadow"):
            saved["probes"]["shadow"] = ShadowPlan(**shadow)
        parts = Numerics(**numerics), ProbePlan(**saved["probes"]), Interventions(**interventions)
        length = LengthPlan(**saved["length"]) if saved.get("length") else None
        return cls(saved["steps"], *parts, saved["measure_gpu_memory"], length)
