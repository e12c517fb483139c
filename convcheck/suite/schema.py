"""The keys of a suite file, as pydantic models. `SuiteFile` is the top level.

Each key's docstring is its description in the JSON Schema, which editors show, and in docs/reference/suites.md.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from convcheck.core.causes import CAUSES, INTENDABLE
from convcheck.core.formats import FORMATS, MAX_LOSS_GAP, PRECISIONS, main_format
from convcheck.suite.values import (
    OFF_WORDS,
    Acceptances,
    Amount,
    Arguments,
    Command,
    Count,
    Environment,
    Flag,
    Name,
    Paths,
    Places,
    Positive,
    Preload,
    Seconds,
    Section,
    Share,
    ShareOfLoss,
    Text,
    Whole,
    one_of,
    parse_list,
    parse_number,
    parse_off,
    quoted,
)

MAX_STEPS = 100_000
MAX_CASES = 1000
NO_REFERENCE = "none"

LEVELS = ("O0", "O1", "O2", "O3")
SET_UP_STEPS = ("device", "optimizer", "precision", "scheduler", "ddp", "shard", "compile", "load", "half")
RESUMED_STATE = ("scaler", "master_weights", "optimizer", "scheduler", "data_position")


def _parse_loss_scale(value: Any) -> Any:
    text = str(value).strip().lower()
    if text == "dynamic":
        return text
    scale = 1.0 if text in OFF_WORDS else parse_number(value)
    if isinstance(scale, (int, float)) and 0 < scale < 2**127:
        return float(scale)
    raise ValueError(f"{quoted(value)} is not a loss scale. Use dynamic, none, or a positive number such as 128.")


def _parse_back_end(value: Any) -> Any:
    if isinstance(value, (list, dict)):
        raise ValueError("takes one back end, such as inductor or xla. For several cases, use a `matrix:`.")
    text = str(value).strip().lower()
    return None if text in ("", "0", *OFF_WORDS) else "inductor" if text in ("true", "yes", "on", "1") else text


def _some_of(*words: str) -> tuple[Any, ...]:
    items = {"type": "string", "examples": list(words)}
    return BeforeValidator(parse_list), WithJsonSchema({"type": ["array", "string"], "items": items})


Precision = Annotated[
    str, *one_of(*PRECISIONS, **{spelling: name for name in PRECISIONS for spelling in FORMATS[name].spellings})
]
LossScale = Annotated[
    float | Literal["dynamic"],
    BeforeValidator(_parse_loss_scale),
    WithJsonSchema({"type": ["number", "string", "boolean"], "examples": ["dynamic", "none", 128]}),
]


OPTIMIZERS = ("sgd", "adam", "adamw")
DECAYS = ("none", "cosine", "linear", "step")
DATA = ("digits", "generated", "text", "folder")


def _name_or_factory(value: object) -> object:
    """Convert a built-in name to lower case. A `module:function` is case-sensitive."""
    return value.strip().lower() if isinstance(value, str) and ":" not in value else value


_OR_OFF = BeforeValidator(parse_off), WithJsonSchema({"type": ["number", "string", "boolean", "null"]})


class Recipe(Section):
    """What the built-in trainer trains, on which data, and how."""

    can_be_switched_off = ("residual_gain", "clip_norm")

    model: Annotated[Name, BeforeValidator(_name_or_factory)] = "convnet"
    """`convnet`, `transformer`, the name of a torchvision classifier, or a factory: `module:function` or
    `file.py:function`."""
    model_args: Arguments = Field(default_factory=dict)
    """Keyword arguments for the model."""
    residual_gain: Annotated[Amount | None, *_OR_OFF] = None
    """The starting weight of the last BatchNorm in each block of a ResNet."""
    data: Annotated[Name, BeforeValidator(_name_or_factory)] | None = None
    """`digits` (the default), `generated`, `text` (the transformer's default), `folder`, or a factory that returns a
    map-style dataset, or a pair of them for training and evaluation."""
    data_args: Arguments = Field(default_factory=dict)
    """Keyword arguments for a data factory."""
    folder: Text | None = None
    """An ImageFolder, or a folder with `train/` and `val/`. Like a factory, it is found from `cwd`."""
    image_size: Count = 32
    """The side of an image, in pixels."""
    classes: Count | None = None
    """The model's number of outputs. The default is the data's. A built-in model on a data factory requires it."""
    samples: Count = 4096
    """The number of training samples in `generated` and `text`."""
    sequence_length: Annotated[Count, Field(ge=4)] = 32
    """The number of tokens in the longest sentence."""
    batch_size: Count = 32
    """The global batch of one step."""
    micro_batch: Count | None = None
    """The samples in one forward pass. It must divide `batch_size`, which is its default."""
    loss: Annotated[str, *one_of("cross_entropy", "mse")] = "cross_entropy"
    """The loss function."""
    loss_weight: Positive = 1.0
    """Multiplies the loss."""
    label_smoothing: Share = 0.0
    """For `cross_entropy`."""
    optimizer: Annotated[str, *one_of(*OPTIMIZERS)] = "sgd"
    """The optimizer."""
    lr: Amount | None = None
    """The peak learning rate. The default is 0.05 for SGD and 0.001 for Adam."""
    momentum: Share = 0.9
    """For SGD."""
    betas: Annotated[
        tuple[Share, Share], BeforeValidator(parse_list), WithJsonSchema({"type": ["array", "string"]})
    ] = (
        0.9,
        0.999,
    )
    """For Adam and AdamW."""
    eps: Amount = 1e-8
    """For Adam and AdamW."""
    weight_decay: Amount = 0.0
    """Applies to every parameter."""
    warmup_steps: Annotated[Whole, Field(ge=0)] = 0
    """The number of steps of linear warm-up."""
    decay: Annotated[str, *one_of(*DECAYS, constant="none", **dict.fromkeys(OFF_WORDS, "none"))] = "none"
    """How the learning rate falls after the warm-up. `step` divides it by 10 after each third."""
    clip_norm: Annotated[Positive | None, *_OR_OFF] = None
    """Clip the gradients to this total norm."""
    eval_every: Annotated[Whole, Field(ge=0)] = 10
    """The steps between held-out evaluations. There is also one after the last step. 0 means none."""
    eval_samples: Count = 128
    """The number of samples in one evaluation."""
    seed: Annotated[Whole, Field(ge=0, le=2**32)] = 0
    """The seed of the weights, the data order and dropout."""

    def resolved(self) -> Recipe:
        """Fill in the defaults that depend on other keys, so that writing a default out changes nothing."""
        data = self.data or ("folder" if self.folder else "text" if self.model == "transformer" else "digits")
        defaults = {
            "data": data,
            "classes": self.classes or {"digits": 10, "generated": 10, "text": 64}.get(data),
            "micro_batch": self.micro_batch or self.batch_size,
            "lr": (0.05 if self.optimizer == "sgd" else 1e-3) if self.lr is None else self.lr,
        }
        return self.model_copy(update=defaults)


class Plant(Section):
    """Faults that are injected on purpose, to test that a suite catches them. The checks are not told of them."""

    learning_rate: Amount | None = None
    """Multiplies the applied learning rate, while the optimizer still reports the original one."""
    gradient: Amount | None = None
    """Multiplies every gradient."""
    rank_gradient: Amount | None = None
    """Multiplies the last rank's gradients after they are averaged. It needs several ranks."""
    freeze: Name | None = None
    """A tensor or module whose updates are undone."""
    lose_state_at: Count | None = None
    """The step before which the optimizer's state is dropped."""
    forget: Annotated[str, *one_of(*RESUMED_STATE)] | None = None
    """What the built-in trainer does not restore at `resume_at`."""
    miscompile: Name | None = None
    """An ATen operator that the built-in trainer's `compile: xla` gets wrong in half precision."""
    fp8_scale: Positive | None = None
    """Multiplies the scale of each of the built-in trainer's casts to fp8."""


class Process(Section):
    """How a process is run. A suite's values are the defaults of its reference and its cases."""

    env: Environment = Field(default_factory=dict)
    """Environment variables. Those of a reference or a case add to the suite's."""
    cwd: Text | None = None
    """The working folder, relative to the suite file. The default is that file's folder."""
    timeout: Seconds | None = None
    """The time limit for one run. The default is 30 minutes."""
    writable: Paths = Field(default_factory=list)
    """Paths whose changes are kept, relative to the working folder. They add to the suite's."""
    spans_nodes: Flag | None = None
    """Whether the command starts ranks on other machines. The default is inferred from its launcher."""


class Reference(Process):
    """Your own program, which every case is compared with."""

    command: Command
    """The training command. It may use any precision."""
    force_fp32: Flag = False
    """Switch mixed precision off from outside, for a program that has no fp32 flag."""
    compare_in_fp32: Flag | None = None
    """Whether each case must also match the reference when both are forced into fp32. The default is true, unless the
    reference trains in fp32. Set it there to catch changes that are smaller than the case's rounding."""
    gpus: Annotated[Count, Field(le=1024)] | None = None
    """The number of GPUs for the command. The default is as many as its launcher starts processes, or 1."""


class Options(Section):
    """The options of the built-in trainer. A case with a `command` can set only `precision` and `plant`."""

    precision: Precision = "fp32"
    """The precision that the case must train in. It fails if convcheck observes another."""
    level: Annotated[str, *one_of(*LEVELS)] | None = None
    """The precision level, as in apex. The default is O0 in fp32 and tf32, O2 with `shard`, and otherwise O1."""
    loss_scale: LossScale | None = None
    """`dynamic`, `none`, or a static scale. The default is `dynamic` for fp16 at O1 and O2, and otherwise `none`."""
    initial_scale: Positive = 2.0**16
    """The value at which a dynamic loss scale starts."""
    growth_interval: Count = 2000
    """The number of steps without an overflow after which a dynamic loss scale doubles."""
    ranks: Annotated[Count, Field(le=1024)] = 1
    """The number of processes, under DDP unless `shard` is set. It must divide the number of micro-batches."""
    shard: Annotated[str, *one_of("fsdp2")] | None = None
    """Shard each block, and the rest of the model, with `fully_shard`."""
    order: Annotated[list[Annotated[str, *one_of(*SET_UP_STEPS)]], *_some_of(*SET_UP_STEPS)] | None = None
    """The order of the set-up steps. The default is `device, optimizer, precision, scheduler`, with `shard` after
    `device`, and with `ddp` and `compile` at the end, where the case needs them."""
    apex_rules: Flag = False
    """Fail the case on an `order` that apex refuses."""
    compile: Annotated[
        str | None, BeforeValidator(_parse_back_end), WithJsonSchema({"type": ["string", "boolean", "integer"]})
    ] = None
    """`xla`, or a back end of `torch.compile`. `true` means `inductor`."""
    resume_at: Count | None = None
    """Save a checkpoint after this step, and continue from it in a new process."""
    channels_last: Flag = False
    """Use the channels-last memory format for the model and the images."""
    optimizer_kernel: Annotated[str, *one_of("loop", "foreach", "fused")] | None = None
    """The optimizer's implementation. By default, torch chooses."""
    plant: Plant = Plant()
    """Faults to inject, to test that the suite catches them."""

    @property
    def is_half(self) -> bool:
        """True for fp8 too, where everything except the matmuls runs in bf16."""
        return main_format(self.precision).is_half

    @property
    def resolved_level(self) -> str:
        if self.level or not self.is_half:
            return self.level or "O0"
        return "O2" if self.shard else "O1"

    @property
    def resolved_scale(self) -> float | str:
        default = "dynamic" if FORMATS[self.precision].needs_scale and self.resolved_level != "O3" else 1.0
        return self.loss_scale or default

    @property
    def resolved_order(self) -> list[str]:
        usual = ["device", "optimizer", "precision", "scheduler"]
        if self.shard:
            usual.insert(1, "shard")
        elif self.ranks > 1:
            usual.append("ddp")
        if self.compile:
            usual.append("compile")
        return self.order or usual


class Case(Options, Process):
    """One way of training, which is compared with the reference."""

    name: Name
    """The name of the case, which must be unique in the suite. It is optional beside a `matrix`."""
    command: Command | None = None
    """The training command. A suite with `reference` requires it, unless the case has `force_amp`."""
    force_amp: Flag = False
    """Apply `precision`, bf16 or fp16, from outside to an fp32 command. The default command is the reference's."""
    recipe: Recipe | None = None
    """Keys that replace those of the suite's recipe. `model_args` and `data_args` are replaced whole."""
    expect: Annotated[str, *one_of(*CAUSES)] | None = None
    """The cause with which the case must fail. It passes only if this is its first failure, and it does not crash."""
    intended: Annotated[list[Annotated[str, *one_of(*INTENDABLE)]], *_some_of(*INTENDABLE)] = Field(
        default_factory=list
    )
    """The causes of deliberate differences from the reference, which then do not fail the case."""
    same_as: Name | None = None
    """Another case, whose final weights this one must equal bit for bit."""
    repeat: Flag = False
    """Run the case twice even if it passes, and require bit-identical results."""
    seeds: Annotated[Count, Field(le=100)] = 1
    """Run with this many seeds, added to the program's own. Only the first is compared with the reference."""
    half_kernels: Annotated[str, *one_of("accumulate-fp32", "native")] = "accumulate-fp32"
    """How a CPU runs half-precision matmuls: with sums in fp32, as tensor cores do, or with its own kernels."""
    gpus: Annotated[Count, Field(le=1024)] | None = None
    """The number of GPUs for the command. The default is as many as its launcher starts processes, or 1."""
    max_loss_gap: ShareOfLoss | None = None
    """Overrides the suite's `max_loss_gap`."""
    keep_fp32: Places = Field(default_factory=list)
    """Places that convcheck runs in fp32, besides the suite's."""
    accept: Acceptances = Field(default_factory=list)
    """Known findings, as `CAUSE@PLACE`, besides the suite's."""


class SuiteFile(Process):
    name: Name | None = None
    """The suite's name in reports. The default is the file's name without its suffix."""
    description: Text | None = None
    """Free text."""
    steps: Annotated[Count, Field(ge=2, le=MAX_STEPS)]
    """The program is stopped after this many steps of its first optimizer, skipped ones included."""
    baseline: Text | None = None
    """The baseline file, relative to the suite file. The default is `baselines/NAME.json`."""
    recipe: Recipe | None = None
    """What the built-in trainer trains. Leave it empty for all the defaults."""
    reference: Reference | None = None
    """The run of your own program that the cases are compared with. With `none`, the suite needs no baseline, and its
    cases get only the checks that need no reference."""
    cases: list[Any] = Field(default_factory=list)
    """The list of cases. A suite needs at least one, from this list or from `matrix`."""
    matrix: dict[str, Any] | None = None
    needs_gpu: Flag = False
    """Skip the suite on a CPU."""
    deterministic: Flag = True
    """`false` lets attention use CUDA kernels that are not deterministic. `repeat`, `resume_at` and `same_as` then
    compare runs within the bands, and not bit for bit."""
    preload: Preload = False
    """`true`, or a list of modules. Runs are forked from a process that has imported torch and those modules."""
    must_learn: Flag = True
    """Set it to `false` for a loss that is not meant to fall, such as a GAN's."""
    max_loss_gap: ShareOfLoss = MAX_LOSS_GAP
    """How much higher a case's loss may be than in fp32 at the same weights and batch, such as 0.02 or 2%."""
    keep_fp32: Places = Field(default_factory=list)
    """Places that convcheck runs in fp32 in every case: `NAME`, `FILE:LINE` or `FILE:FIRST-LAST`."""
    accept: Acceptances = Field(default_factory=list)
    """Known findings of every case, as `CAUSE@PLACE`. They are listed, and fail nothing."""


class Training(Section):
    """The argument of the built-in trainer, which it receives as JSON."""

    steps: int
    recipe: Recipe
    options: Options
    device: str = "cpu"
    resume: bool = False
    """Whether this process continues from the checkpoint that `resume_at` left."""


def json_schema() -> dict[str, Any]:
    """Build the JSON Schema for editors. It accepts every valid suite, but `convcheck validate` is stricter."""
    schema, case = SuiteFile.model_json_schema(), Case.model_json_schema()
    known = schema["$defs"] | case.pop("$defs")
    for section in (schema, case, *known.values()):
        for key, one in section["properties"].items():
            if key not in section.get("required", ()):
                section["properties"][key] = _or_empty(one)
    schema["properties"]["reference"]["anyOf"].append({"const": NO_REFERENCE})
    axes = {key: _or_list(one) for key, one in case["properties"].items()}
    matrix = {
        "description": "Lists of values for the keys of a case. There is one case for each combination.",
        "type": ["object", "null"],
        "properties": axes | {"exclude": {"type": ["array", "null"], "items": {"type": "object"}}},
        "additionalProperties": False,
    }
    case["properties"]["matrix"] = schema["properties"]["matrix"] = {"$ref": "#/$defs/Matrix"}
    case["anyOf"] = [{"required": case.pop("required")}, {"required": ["matrix"]}]
    schema["properties"]["cases"] = {"type": ["array", "null"], "items": {"$ref": "#/$defs/Case"}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "convcheck suite",
        "description": "One reference, one baseline, and the cases that are judged against it.",
        "patternProperties": {r"^(x-|\.|\$)": {}},
        "$defs": known | {"Case": case, "Matrix": matrix},
    }


def _or_empty(one: dict[str, Any]) -> dict[str, Any]:
    """Allow null, since a key without a value has its default."""
    notes = {key: one[key] for key in ("description", "default") if key in one}
    kinds = one.get("anyOf") or [{key: value for key, value in one.items() if key not in (*notes, "title")}]
    return notes | {"anyOf": [*(kind for kind in kinds if kind != {"type": "null"}), {"type": "null"}]}


def _or_list(one: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [one, {"type": "array", "items": one}]}
