"""Finds modules that update their buffers a second time when activation checkpointing reruns their forward.

BatchNorm inside a checkpoint does this, and its running statistics then move twice as fast as they should.
"""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch
from torch import nn

from convcheck.observe.measure import stack_on_one_device
from convcheck.observe.tensors import is_dense


class Recomputation:
    """Measures each module only the first time that it runs in backward, because the host must wait for the result."""

    def __init__(self) -> None:
        self._measured: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._saved_buffers: list[tuple[nn.Module, str, torch.Tensor]] = []

    def module_runs_again(self, module: nn.Module) -> None:
        """Save the persistent buffers of a module whose forward is about to run inside backward."""
        if not module._buffers or not module.training or id(module) in self._measured:
            return
        self._measured[id(module)] = module
        for key, buffer in module._buffers.items():
            is_plain = type(buffer) is torch.Tensor and is_dense(buffer) and buffer.is_floating_point()
            if buffer is not None and is_plain and key not in module._non_persistent_buffers_set:
                self._saved_buffers.append((module, key, buffer.detach().clone()))

    def changed(self) -> list[nn.Module]:
        """Return the modules whose buffers differ after backward. A program that restores them is not reported."""
        saved, self._saved_buffers = self._saved_buffers, []
        if not saved:
            return []
        differs = stack_on_one_device([_differs(old, module._buffers.get(key)) for module, key, old in saved]).tolist()
        return [module for (module, _, _), has_changed in zip(saved, differs, strict=True) if has_changed]


def _differs(old: torch.Tensor, new: torch.Tensor | None) -> torch.Tensor:
    if new is None or new.shape != old.shape:
        return old.new_ones((), dtype=torch.bool)
    return ((new.detach().to(old) - old).abs() > 0).any()  # a NaN that stays a NaN is not a change
