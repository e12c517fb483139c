"""Combinations of keys that cannot work. Each rule yields the key at fault and a message."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from convcheck.core.formats import FORMATS
from convcheck.suite.schema import DATA, Case, Options, Recipe
from convcheck.suite.values import suggestion

Problems = Iterator[tuple[str, str]]


# For each key that a rule can report, the other keys that the rule reads.
_ALSO_READ = {
    "data": {"model", "folder"},
    "folder": {"data"},
    "classes": {"data", "model", "folder"},
    "data_args": {"data"},
    "residual_gain": {"model"},
    "micro_batch": {"batch_size"},
    "level": {"precision"},
    "force_amp": {"precision"},
    "command": {"force_amp"},
    "initial_scale": {"precision", "level", "loss_scale"},
    "growth_interval": {"precision", "level", "loss_scale"},
    "ranks": {"batch_size", "micro_batch", "recipe"},
    "plant": {"resume_at", "compile", "ranks", "precision"},
    "shard": {"level", "compile"},
    "order": {"precision", "level", "loss_scale", "compile", "shard", "warmup_steps", "decay"},
}


def drop_follow_on_errors(problems: Iterable[tuple[str, str]], bad_keys: set[str]) -> Problems:
    """Leave out the problems that may only follow from a key that has already been reported as bad."""
    return ((key, text) for key, text in problems if not bad_keys & {key, *_ALSO_READ.get(key, ())})


def recipe_problems(recipe: Recipe) -> Problems:
    data = str(recipe.data)
    if data not in DATA and ":" not in data:
        yield "data", f"`{data}` is not one of {', '.join(DATA)} or a module:function.{suggestion(data, DATA)}"
    if (data == "folder") != (recipe.folder is not None):
        yield "folder", "`data: folder` and `folder: PATH` must be set together."
    if ":" not in recipe.model and data in DATA and (recipe.model == "transformer") != (data == "text"):
        yield (
            "data",
            f"`model: {recipe.model}` cannot train on `data: {data}`. The transformer trains on text.",
        )
    if recipe.classes and recipe.classes < (least := {"digits": 10, "generated": 2, "text": 4}.get(data, 1)):
        yield "classes", f"`data: {data}` needs at least {least} classes."
    if ":" in data and ":" not in recipe.model and not recipe.classes:
        yield "classes", "with a data factory and a built-in model, the recipe needs `classes:`."
    if recipe.data_args and data in DATA:
        yield "data_args", f"`data: {data}` takes no `data_args`. Those are passed to a `module:function`."
    if recipe.residual_gain is not None and recipe.model in ("convnet", "transformer"):
        yield "residual_gain", f"`residual_gain` needs a ResNet, not `model: {recipe.model}`. Remove it."
    if recipe.micro_batch and recipe.batch_size % recipe.micro_batch:
        yield "micro_batch", f"`micro_batch: {recipe.micro_batch}` must divide `batch_size: {recipe.batch_size}`."


def plant_problems(case: Case, steps: int) -> Problems:
    if (step := case.plant.lose_state_at) and step > steps:
        yield "plant", f"`lose_state_at: {step}` must be at most `steps: {steps}`."


def command_case_problems(case: Case) -> Problems:
    if case.command is None and not case.force_amp:
        yield "command", "this suite has a `reference:`, so each case needs a `command:`, or `force_amp: true`."
    if case.force_amp and not FORMATS[case.precision].is_half:
        yield "force_amp", f"`force_amp` needs `precision: bf16` or `precision: fp16`, not {case.precision}."
    for key in sorted(case.model_fields_set & {*Options.model_fields, "recipe"} - {"precision", "plant"}):
        yield key, f"`{key}` is for the built-in trainer. With a `command:`, use your program's own flags instead."
    if case.plant.forget or case.plant.miscompile or case.plant.fp8_scale:
        yield "plant", "`forget`, `miscompile` and `fp8_scale` can be planted only in the built-in trainer."


def trainer_case_problems(case: Case, recipe: Recipe, steps: int) -> Problems:
    for key in ("command", "force_amp", "gpus", "spans_nodes"):
        if getattr(case, key):
            yield key, f"`{key}` needs a suite with `reference:`, but this one has `recipe:`."
    level = case.resolved_level
    if case.is_half == (level == "O0"):
        fix = "use O1, O2 or O3" if case.is_half else "use O0, or precision fp16 or bf16"
        yield "level", f"`level: {level}` cannot run in {case.precision}: {fix}."
    for key in ("initial_scale", "growth_interval"):
        if key in case.model_fields_set and case.resolved_scale != "dynamic":
            yield key, f"`{key}` needs `loss_scale: dynamic`."
    micro_batch = recipe.micro_batch or recipe.batch_size
    if recipe.batch_size % micro_batch == 0 and recipe.batch_size // micro_batch % case.ranks:
        batch = f"a batch of {recipe.batch_size} in micro-batches of {micro_batch}"
        yield "ranks", f"{case.ranks} ranks cannot split {batch}. Set a smaller `micro_batch` in the suite's recipe."
    if case.resume_at and case.resume_at >= steps:
        yield "resume_at", f"`resume_at: {case.resume_at}` must be less than `steps: {steps}`."
    if case.plant.forget and not case.resume_at:
        yield "plant", "`forget` needs `resume_at`."
    elif case.plant.forget == "master_weights" and (level != "O2" or case.shard):
        yield "plant", "only `level: O2` without `shard` has master weights to forget."
    elif case.plant.forget == "scaler" and case.resolved_scale != "dynamic":
        yield "plant", "only `loss_scale: dynamic` has a scaler's state to forget."
    if case.plant.rank_gradient is not None and case.ranks == 1:
        yield "plant", "`rank_gradient` needs `ranks: 2` or more."
    if case.plant.miscompile and case.compile != "xla":
        yield "plant", "`miscompile` needs `compile: xla`."
    if case.plant.fp8_scale and case.precision != "fp8":
        yield "plant", "`fp8_scale` needs `precision: fp8`."
    if case.shard and level == "O3":
        yield "shard", "FSDP2 keeps its shards in fp32, so it has no `level: O3`. Use O1 or O2."
    if case.compile == "xla" and (case.shard or case.precision == "fp8"):
        yield "compile", "the XLA back end supports neither `shard` nor fp8."
    yield from _order_problems(case, recipe)


def _order_problems(case: Case, recipe: Recipe) -> Problems:
    order = case.resolved_order
    needed = {
        "device": True,
        "optimizer": True,
        "precision": case.is_half or case.resolved_scale != 1,
        "scheduler": recipe.warmup_steps > 0 or recipe.decay != "none",
        "ddp": case.ranks > 1 and not case.shard,
        "shard": case.shard is not None,
        "compile": case.compile is not None,
    }
    if missing := [step for step, wanted in needed.items() if wanted and step not in order]:
        yield "order", f"`order` leaves out {', '.join(missing)}, which this case needs."
    elif "scheduler" in order and order.index("scheduler") < order.index("optimizer"):
        yield "order", "a scheduler is built from an optimizer, so `scheduler` must come after `optimizer`."
    if "compile" in order and not case.compile:
        yield (
            "order",
            "`order` has `compile`, but no back end is named. Add `compile: inductor` or `compile: xla`.",
        )
    if "half" in order and not case.is_half:
        yield "order", "`half` in `order` casts the model to the case's precision, which must be fp16 or bf16."
    if "shard" in order and not case.shard:
        yield "order", "`order` has `shard`, but the case does not set `shard`. Add `shard: fsdp2`."
    elif "shard" in order and "ddp" in order:
        yield "order", "FSDP2 averages gradients itself, so `shard` takes the place of `ddp`."
    if any(order.count(step) > 1 for step in ("ddp", "shard", "compile")):
        yield "order", "`ddp`, `shard` and `compile` may each appear only once in `order`."
