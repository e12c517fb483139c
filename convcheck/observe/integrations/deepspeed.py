"""DeepSpeed's engine. It scales and clips by itself, and steps its optimizer on flat partitions, a group at a time."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from convcheck.observe import sightings
from convcheck.observe.recording.trained import OptimizerAdapter, TrainedTensor, optimizer_tensors
from convcheck.observe.shards import Part, Unreadable, part_of
from convcheck.observe.wrapping import Probing, around, entry_point, uncompiled

if TYPE_CHECKING:
    from convcheck.observe.observer import Observer

_ENGINE = "deepspeed.runtime.engine"


class Partitions(OptimizerAdapter):
    """All of a ZeRO optimizer's partitions on this rank, as one optimizer."""

    def __init__(self, zero: Any) -> None:
        self._inner = zero.optimizer
        super().__init__(type(self._inner).__name__, list(_entries(zero)))

    def follow(self) -> None:
        """Loading a checkpoint replaces both, and during a step the inner optimizer shows one group at a time."""
        self.param_groups, self.state = list(self._inner.param_groups), self._inner.state


def _flat_masters(zero: Any) -> list[torch.Tensor] | None:
    """Of stage 3, of stages 1 and 2, and of bf16 with fp32 accumulation. None where nothing is partitioned."""
    names = ("fp32_partitioned_groups_flat", "single_partition_of_fp32_groups", "fp32_groups_flat_partition")
    return next((getattr(zero, name) for name in names if hasattr(zero, name)), None)


def _entries(zero: Any) -> Iterator[TrainedTensor]:
    if getattr(zero, "swap_optimizer", False):
        raise Unreadable("DeepSpeed swaps its optimizer to NVMe, so its weights are not in memory around a step")
    for at, flat in enumerate(_flat_masters(zero) or []):
        if hasattr(zero, "grad_position"):
            for parameter in zero.fp16_groups[at]:
                start, part = zero.grad_position[zero.get_param_id(parameter)][1], part_of(parameter)
                assert part is not None
                yield TrainedTensor(
                    flat, zero.sub_group_to_group_id[at], parameter, slice(start, start + part.count), part
                )
            continue
        for parameter in (zero.bit16_groups if hasattr(zero, "bit16_groups") else zero.bf16_groups)[at]:
            span, part = slice(0, 0), Part.of_flat(parameter.numel(), 0, 0)
            if (mapping := parameter._hp_mapping) is not None:
                here, there = mapping.hp_fragment_address, mapping.lp_fragment_address
                span = slice(here.start, here.start + here.numel)
                part = Part.of_flat(parameter.numel(), there.start, there.numel)
            yield TrainedTensor(flat, at, parameter, span, part)


class Engines:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._installed = self._saw_backward = False
        self._adapters: WeakKeyDictionary[Any, Partitions] = WeakKeyDictionary()
        self._stepping: Optimizer | None = None

    def watch(self) -> None:
        """Called at each backward. It does nothing until the program has imported DeepSpeed."""
        self._saw_backward = True
        engine = getattr(sys.modules.get(_ENGINE), "DeepSpeedEngine", None)
        if engine is None or self._installed:
            return
        self._installed = True
        register_optimizer_step_pre_hook(uncompiled(entry_point(self._inner_step)))
        around("step", engine)(self._step)

    def are_setting_up(self) -> bool:
        """Its fp16 wrappers take a step with zero gradients, to make their state. That is no step of training."""
        return not self._saw_backward and _ENGINE in sys.modules

    def _step(self, original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        observer, zero = self._observer, engine.optimizer
        is_scaled = engine.fp16_enabled()
        scale, skipped_before = float(zero.loss_scale) if is_scaled else 1.0, engine.skipped_steps
        with observer.reading():
            self._stepping = self._optimizer_of(engine)
        try:
            with observer.inside_optimizer():
                result = original(engine, *args, **kwargs)
        finally:
            optimizer, self._stepping = self._stepping, None
        has_stepped, is_skipped = observer.pending.update is not None, engine.skipped_steps > skipped_before
        if has_stepped and (limit := engine.gradient_clipping()):
            observer.see(sightings.GradientsClipped("2-norm", float(limit), engine.get_global_grad_norm()))
        if is_skipped or (has_stepped and is_scaled):
            observer.hand_scale(scale, is_skipped and not has_stepped)
        if has_stepped:
            observer.after_update(optimizer)
        return result

    def _optimizer_of(self, engine: Any) -> Optimizer:
        zero = engine.optimizer
        if engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == torch.float16:
            raise Unreadable("DeepSpeed's own fp16 autocast runs a GradScaler once for each of its groups")
        if _flat_masters(zero) is None:
            return zero if isinstance(zero, Optimizer) else zero.optimizer  # type: ignore[no-any-return]
        if engine not in self._adapters:
            self._adapters[engine] = Partitions(zero)
        self._adapters[engine].follow()
        return self._adapters[engine]

    def _inner_step(self, inner: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if self._stepping is None or Probing.active:
            return
        # Its CPU Adam is handed gradients as they are, with the factor that unscales and clips them.
        factor = kwargs.get("grad_scale")
        self._observer.before_update(self._stepping, set(map(id, optimizer_tensors(inner))), factor)
