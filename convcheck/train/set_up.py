"""Prepares the model for training: device, optimizer, precision, scheduler, DDP or FSDP2, and compiler.

The steps run in the order that the case gives, even a wrong one, since showing its consequences is the point.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import distributed, nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from convcheck.core.formats import HALF_DTYPES
from convcheck.suite.schema import Options, Recipe, Training
from convcheck.suite.values import suggestion
from convcheck.train import float8, xla
from convcheck.train.factories import RecipeError
from convcheck.train.precision import DTYPES, LEVELS, Level, build_scaler

APEX_ORDER = "device, optimizer, precision, scheduler, ddp"

_KERNELS: dict[str | None, dict[str, bool]] = {
    None: {},
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}


class OrderRefused(Exception):
    """apex would not accept this order of set-up steps."""


class SetUp:
    """The parts that the training step uses. Each word of a case's `order:` runs the method `_WORD_step`."""

    def __init__(self, training: Training, model: nn.Module, device: torch.device) -> None:
        self._training, self._options, self._device = training, training.options, device
        self.bare = model
        """The model without its wrappers."""
        self.model = model
        """The model as it is called: wrapped by DDP and the compiler."""
        self._fsdp_casts = bool(self._options.shard) and self._options.resolved_level == "O2"
        level = Level if self._fsdp_casts else LEVELS[self._options.resolved_level]
        self.level = level(DTYPES[self._options.precision])
        self.scaler = build_scaler(self._options, device.type)
        self.scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
        self._optimizer: torch.optim.Optimizer | None = None
        self._ddp: DistributedDataParallel | None = None
        done: list[str] = []
        for step in self._options.resolved_order:
            if self._options.apex_rules and (objection := _find_apex_objection(step, done)):
                raise OrderRefused(f"apex refuses the order {', '.join(self._options.resolved_order)}: {objection}.")
            getattr(self, f"_{step}_step")()
            done.append(step)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        assert self._optimizer is not None  # suite validation requires an `optimizer` step in every order
        return self._optimizer

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """Postpone the gradient all-reduce while more micro-batches are to come."""
        if self._options.shard:
            self.bare.set_requires_gradient_sync(not more_to_come)  # type: ignore[operator]
        return self._ddp.no_sync() if self._ddp and more_to_come else nullcontext()

    def _device_step(self) -> None:
        layout = torch.channels_last if self._options.channels_last else torch.preserve_format
        self.model.to(self._device, memory_format=layout)  # type: ignore[call-overload]

    def _optimizer_step(self) -> None:
        self._optimizer = _build_optimizer(self._training.recipe, self.model, self._options.optimizer_kernel)

    def _precision_step(self) -> None:
        self.level.initialize(self.model, self._optimizer)
        if self._options.precision == "fp8":
            float8.convert(self.model, self._options.plant.fp8_scale)

    def _scheduler_step(self) -> None:
        self.scheduler = _build_scheduler(self._training.recipe, self._training.steps, self.optimizer)

    def _ddp_step(self) -> None:
        self.model = self._ddp = DistributedDataParallel(self.model)

    def _shard_step(self) -> None:
        """At O2, FSDP2 casts the weights that it gathers, and the fp32 shards serve as master weights."""
        _shard(self.bare, self._device, self.level.dtype if self._fsdp_casts else None)

    def _compile_step(self) -> None:
        self.model = _compile(self.model, self._options, self._device)

    def _load_step(self) -> None:
        """Replace the parameters with new ones of the same values, as loading with `assign=True` does."""
        self.bare.load_state_dict({name: x.clone() for name, x in self.bare.state_dict().items()}, assign=True)

    def _half_step(self) -> None:
        self.model.to(self.level.dtype)


def _find_apex_objection(step: str, done: list[str]) -> str | None:
    if step == "optimizer" and "precision" in done:
        return "the optimizer must be built before precision set-up (amp.initialize), which has to patch it"
    if step != "precision":
        return None
    objections = {
        "precision set-up (amp.initialize) may run only once": "precision" in done,
        "the model is already wrapped in DDP, which must come after precision set-up (amp.initialize)": "ddp" in done,
        "the model is already in half precision; precision set-up (amp.initialize) does the casting": "half" in done,
        "the model must be on its device before precision set-up (amp.initialize)": "device" not in done,
    }
    return next((objection for objection, applies in objections.items() if applies), None)


def _build_optimizer(recipe: Recipe, model: nn.Module, kernel: str | None) -> optim.Optimizer:
    shared: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, **_KERNELS[kernel]}
    if recipe.optimizer == "sgd":
        return optim.SGD(model.parameters(), momentum=recipe.momentum, **shared)
    kind = optim.AdamW if recipe.optimizer == "adamw" else optim.Adam
    return kind(model.parameters(), betas=recipe.betas, eps=recipe.eps, **shared)


def _build_scheduler(recipe: Recipe, steps: int, optimizer: optim.Optimizer) -> optim.lr_scheduler.LRScheduler:
    def factor(done: int) -> float:
        if done < recipe.warmup_steps:
            return (done + 1) / recipe.warmup_steps
        progress = (done - recipe.warmup_steps) / max(steps - recipe.warmup_steps, 1)
        decays = {
            "none": 1.0,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "step": 0.1 ** int(progress * 3),
        }
        # The C library's cosine differs in its last bit between machines.
        return round(decays[recipe.decay], 12)

    return optim.lr_scheduler.LambdaLR(optimizer, factor)


def _shard(model: nn.Module, device: torch.device, compute_in: torch.dtype | None) -> None:
    """Shard the model with FSDP2, block by block. Gradient reduction and BatchNorm stay in fp32, as at apex's O2."""
    # Imported lazily, since these imports take about a second.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(compute_in, torch.float32)
    for module in model.modules() if compute_in else ():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy())
    blocks = [block for module in model.modules() if isinstance(module, nn.ModuleList) for block in module]
    for unit in (*reversed(blocks), model):
        if not isinstance(unit, (nn.ModuleList, nn.ModuleDict)) and not hasattr(unit, "set_requires_gradient_sync"):
            fully_shard(unit, mesh=mesh, mp_policy=policy)


def _compile(model: nn.Module, options: Options, device: torch.device) -> nn.Module:
    # Otherwise a model that needs many graphs would go on in eager mode, with only a warning.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    return cast(nn.Module, torch.compile(model, backend=_find_back_end(options, device), dynamic=False))


def _find_back_end(options: Options, device: torch.device) -> Any:
    if options.compile == "xla":
        try:
            return xla.backend(
                device, _plant_miscompilation(options.plant.miscompile) if options.plant.miscompile else None
            )
        except xla.XlaUnavailable as error:
            raise RecipeError(str(error)) from None
    known = torch.compiler.list_backends(exclude_tags=())
    if options.compile not in known:
        hint = suggestion(str(options.compile), ["xla", *known])
        raise RecipeError(f"`compile: {options.compile}` is neither xla nor a torch.compile back end.{hint}")
    return options.compile


def _plant_miscompilation(name: str) -> dict[Any, Any]:
    """Return lowerings that imitate a compiler bug: in half precision, one operator's result is scaled by 2^12."""
    from convcheck.train.xla.lowerings import LOWERINGS

    def wrong(lowering: Any) -> Any:
        def lowered(*args: Any, **kwargs: Any) -> Any:
            result = lowering(*args, **kwargs)
            if not any(str(getattr(x, "dtype", "")) in HALF_DTYPES for x in args):
                return result
            return tree_map(lambda x: None if x is None else x * 2.0**12, result)

        return lowered

    names = {op: op.overloadpacket.__name__ for op in LOWERINGS}
    if name not in names.values():
        raise RecipeError(f"`miscompile: {name}` is not an operator that XLA lowers.{suggestion(name, names.values())}")
    return {op: wrong(LOWERINGS[op]) for op in names if names[op] == name}
