"""Finds data that is shuffled into the same order in every epoch, as when `sampler.set_epoch` is never called.

Two shuffles of the same size give the same order if their generator is in the same state, so the probe compares
states and never reads the order itself.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import Sampler

from convcheck.observe import private
from convcheck.observe.dispatch import OperatorTap
from convcheck.observe.listener import Backward
from convcheck.observe.numerics.generators import digest_rng_state
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.source import find_running_lines
from convcheck.observe.wrapping import Probing
from convcheck.trace.events import RepeatedShuffle
from convcheck.trace.run_plan import RunPlan

_MIN_SAMPLES = 8
"""A smaller permutation orders channels or transforms, and is drawn for every sample."""


@dataclass(frozen=True)
class _Shuffle:
    rng_state: str
    sampler: Sampler[Any] | None
    source: str | None
    caller: str | None


class RepeatedShufflesProbe(Probe):
    name = "shuffles"

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        self._latest: dict[int, _Shuffle] = {}
        """The last shuffle of each size since backward. An earlier one was for validation, or was never used."""
        self._first_uses: dict[tuple[int, str], tuple[int, weakref.ref[Any] | None]] = {}
        """For each size and generator state, the first step that trained on the shuffle, and the data set."""
        self._reported_sizes: set[int] = set()
        self._model: weakref.ref[nn.Module] | None = None
        self._unread_size: int | None = None
        """The size of the newest shuffle, until the model's next forward shows whether it is read with gradients."""
        if self.plan.steps and not private.find_missing("kernels"):
            aten = torch.ops.aten
            self._tap = OperatorTap([aten.randperm.generator_out, aten.multinomial.default], self._record_shuffle)

    def _record_shuffle(self, overload: Any, args: Any, kwargs: Any) -> None:
        is_permutation = "out" in kwargs
        size, device = (args[0], kwargs["out"].device) if is_permutation else (args[1], args[0].device)
        if size < _MIN_SAMPLES or size in self._reported_sizes:
            return
        sampler = _find_running_sampler()
        if (is_permutation or sampler is not None) and (state := digest_rng_state(kwargs.get("generator"), device)):
            source, caller = find_running_lines() if (size, state) in self._first_uses else (None, None)
            self._latest[size] = _Shuffle(state, sampler, source, caller)
            self._unread_size = size

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def module_entered(self, module: nn.Module) -> None:
        if self._unread_size is None or Probing.active:
            return
        if self._model is not None and module is self._model():
            if not torch.is_grad_enabled():
                self._latest.pop(self._unread_size, None)
            self._unread_size = None

    def backward_begins(self, backward: Backward) -> None:
        latest, self._latest, self._unread_size = self._latest, {}, None
        for size, shuffle in latest.items():
            data = None if shuffle.sampler is None else _reference_to_data(shuffle.sampler)
            first_step, first_data = self._first_uses.setdefault((size, shuffle.rng_state), (backward.step, data))
            if first_step < backward.step:
                is_same_data = first_data is not None and data is not None and first_data() is data()
                self._reported_sizes.add(size)
                self.emit(
                    RepeatedShuffle(
                        step=backward.step,
                        first_step=first_step,
                        size=size,
                        sampler=type(shuffle.sampler).__name__ if is_same_data else None,
                        has_set_epoch=hasattr(shuffle.sampler, "set_epoch"),
                        source=shuffle.source,
                        caller=shuffle.caller,
                    )
                )


def _reference_to_data(sampler: Sampler[Any]) -> weakref.ref[Any]:
    """Identify the sampler's data set, which stays the same if the loader and sampler are rebuilt for each epoch."""
    data_set = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
    # A list cannot be weakly referenced, and a strong reference could keep a finished shard in memory.
    return weakref.ref(data_set if type(data_set).__weakrefoffset__ else sampler)


def _find_running_sampler() -> Sampler[Any] | None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__iter__" and isinstance(owner := frame.f_locals.get("self"), Sampler):
            return owner
    return None
