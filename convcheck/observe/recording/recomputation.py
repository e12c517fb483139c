"""Finds the modules whose buffers change when activation checkpointing runs their forward again."""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch
from torch import nn

from convcheck.observe.measure import stack_on_one_device
from convcheck.observe.tensors import is_dense


class Recomputation:
    """Each module is measured once, the first time that it runs in backward: the host must wait for the answer."""

    def __init__(self) -> None:
        self._measured: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._before: list[tuple[nn.Module, str, torch.Tensor]] = []

    def module_runs_again(self, module: nn.Module) -> None:
        if not module._buffers or not module.training or id(module) in self._measured:
            return
        self._measured[id(module)] = module
        for key, buffer in module._buffers.items():
            is_plain = type(buffer) is torch.Tensor and is_dense(buffer) and buffer.is_floating_point()
            if buffer is not None and is_plain and key not in module._non_persistent_buffers_set:
                self._before.append((module, key, buffer.detach().clone()))

    def changed(self) -> list[nn.Module]:
        """Asked when backward has ended. By then a program that knows the trap has put its statistics back."""
        before, self._before = self._before, []
        if not before:
            return []
        moved = stack_on_one_device([_differs(old, module._buffers.get(key)) for module, key, old in before]).tolist()
        return [module for (module, _, _), has_moved in zip(before, moved, strict=True) if has_moved]


def _differs(old: torch.Tensor, new: torch.Tensor | None) -> torch.Tensor:
    if new is None or new.shape != old.shape:
        return old.new_ones((), dtype=torch.bool)
    return ((new.detach().to(old) - old).abs() > 0).any()  # a NaN that stays is no change
