"""Observes the steps of a DeepSpeed engine.

The engine scales the loss and clips the gradients by itself. Under ZeRO it then calls a torch optimizer once for each
parameter group, on flat fp32 partitions. This module presents all of that to the observer as one update.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from convcheck.observe.listener import Backward, Listener
from convcheck.observe.observer import Observer
from convcheck.observe.recording.trained import OptimizerAdapter, TrainedTensor, optimizer_tensors
from convcheck.observe.shards import Part, Unreadable, part_of
from convcheck.observe.wrapping import Probing, around, entry_point, uncompiled

_ENGINE_MODULE = "deepspeed.runtime.engine"
_FLAT_MASTER_ATTRIBUTES = (
    "fp32_partitioned_groups_flat",  # ZeRO stage 3
    "single_partition_of_fp32_groups",  # ZeRO stages 1 and 2
    "fp32_groups_flat_partition",  # bf16 with fp32 gradient accumulation
)


class DeepSpeed(Listener):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._is_patched = self._has_run_backward = False
        self._adapters: WeakKeyDictionary[Any, _ZeroAdapter] = WeakKeyDictionary()
        self._updating: Optimizer | None = None
        """During `engine.step()`, the optimizer to which the update is attributed."""

    def backward_begins(self, backward: Backward) -> None:
        self._has_run_backward = True
        engine_class = getattr(sys.modules.get(_ENGINE_MODULE), "DeepSpeedEngine", None)
        if engine_class is not None and not self._is_patched:
            self._is_patched = True
            register_optimizer_step_pre_hook(uncompiled(entry_point(self._before_inner_step)))
            around("step", engine_class)(self._step_engine)

    def is_setting_up(self) -> bool:
        """Return True before the first backward, when DeepSpeed's fp16 wrappers take a dummy step to create state."""
        return not self._has_run_backward and _ENGINE_MODULE in sys.modules

    def _step_engine(self, original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        observer, is_scaled = self._observer, engine.fp16_enabled()
        scale = float(engine.optimizer.loss_scale) if is_scaled else 1.0
        skipped_before = engine.skipped_steps
        with observer.stopping_if_unreadable():
            optimizer = self._updating = self._find_optimizer(engine)
        observer.tracker.depth += 1  # the torch optimizer's calls within are not updates of their own
        try:
            result = original(engine, *args, **kwargs)
        finally:
            observer.tracker.depth -= 1
            self._updating = None
        has_updated = observer.pending.update is not None
        is_skipped = engine.skipped_steps > skipped_before
        if has_updated and (limit := engine.gradient_clipping()):
            observer.pending.add_clip({"max_norm": limit}, engine.get_global_grad_norm())
        if is_skipped or (has_updated and is_scaled):
            observer.log_scale(scale, is_skipped and not has_updated)
        if has_updated:
            observer.after_update(optimizer)
        return result

    def _find_optimizer(self, engine: Any) -> Optimizer:
        wrapper = engine.optimizer
        if engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == torch.float16:
            raise Unreadable("it uses DeepSpeed's fp16 `torch_autocast`, which steps a GradScaler once for each group")
        if _find_flat_masters(wrapper) is None:
            return wrapper if isinstance(wrapper, Optimizer) else wrapper.optimizer  # type: ignore[no-any-return]
        if engine not in self._adapters:
            self._adapters[engine] = _ZeroAdapter(wrapper)
        self._adapters[engine].refresh()
        return self._adapters[engine]

    def _before_inner_step(self, inner: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if self._updating is None or Probing.active:
            return
        # DeepSpeed's CPU Adam receives raw gradients, together with the factor that unscales and clips them.
        factor = kwargs.get("grad_scale")
        self._observer.before_update(self._updating, set(map(id, optimizer_tensors(inner))), factor)


class _ZeroAdapter(OptimizerAdapter):
    """Presents all of this rank's ZeRO partitions as one optimizer."""

    def __init__(self, zero: Any) -> None:
        self._inner = zero.optimizer
        super().__init__(type(self._inner).__name__, list(_list_trained_tensors(zero)))

    def refresh(self) -> None:
        """Reread the groups and state. Loading a checkpoint replaces them, and during a step ZeRO exposes one group."""
        self.param_groups, self.state = list(self._inner.param_groups), self._inner.state


def _find_flat_masters(zero: Any) -> list[torch.Tensor] | None:
    """Return this rank's flat fp32 master weights, or None if the optimizer partitions nothing."""
    return next((getattr(zero, name) for name in _FLAT_MASTER_ATTRIBUTES if hasattr(zero, name)), None)


def _list_trained_tensors(zero: Any) -> Iterator[TrainedTensor]:
    if getattr(zero, "swap_optimizer", False):
        raise Unreadable("DeepSpeed offloads its optimizer to NVMe, so the weights are not in memory around a step")
    locate = _locate_in_stage_3 if hasattr(zero, "grad_position") else _locate_fragments
    for index, flat in enumerate(_find_flat_masters(zero) or []):
        yield from locate(zero, index, flat)


def _locate_in_stage_3(zero: Any, index: int, flat: torch.Tensor) -> Iterator[TrainedTensor]:
    for parameter in zero.fp16_groups[index]:
        start, part = zero.grad_position[zero.get_param_id(parameter)][1], part_of(parameter)
        assert part is not None
        yield TrainedTensor(flat, zero.sub_group_to_group_id[index], parameter, slice(start, start + part.count), part)


def _locate_fragments(zero: Any, index: int, flat: torch.Tensor) -> Iterator[TrainedTensor]:
    """Yield this rank's contiguous fragment of each parameter, which may be empty. This applies below ZeRO stage 3."""
    for parameter in (zero.bit16_groups if hasattr(zero, "bit16_groups") else zero.bf16_groups)[index]:
        span, part = slice(0, 0), Part.of_flat(parameter.numel(), 0, 0)
        if (mapping := parameter._hp_mapping) is not None:
            in_master, in_parameter = mapping.hp_fragment_address, mapping.lp_fragment_address
            span = slice(in_master.start, in_master.start + in_master.numel)
            part = Part.of_flat(parameter.numel(), in_parameter.start, in_parameter.numel)
        yield TrainedTensor(flat, index, parameter, span, part)
