"""A shuffle that is drawn twice from the same state of its generator, with training in between."""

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
from convcheck.trace.flaw_events import RepeatedShuffle
from convcheck.trace.watch import Watch

_FEWEST_SAMPLES = 8
"""Smaller permutations order channels or transforms, and come for every sample."""


@dataclass(frozen=True)
class _Shuffle:
    state: str
    sampler: Sampler[Any] | None
    lines: tuple[str | None, str | None]


class Shuffles(Probe):
    name = "shuffles"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self._latest: dict[int, _Shuffle] = {}
        """Since the last backward, by size. An earlier one was a validation loader's, or was never used."""
        self._first: dict[tuple[int, str], tuple[int, weakref.ref[Any] | None]] = {}
        """By size and state: the step that followed, and what was sampled."""
        self._reported: set[int] = set()
        self._model: weakref.ref[nn.Module] | None = None
        self._may_be_for_evaluation: int | None = None
        if self.plan.steps and not private.find_missing("kernels"):
            aten = torch.ops.aten
            self._tap = OperatorTap([aten.randperm.generator_out, aten.multinomial.default], self._hear)

    def _hear(self, overload: Any, args: Any, kwargs: Any) -> None:
        is_permutation = "out" in kwargs
        size, device = (args[0], kwargs["out"].device) if is_permutation else (args[1], args[0].device)
        if size < _FEWEST_SAMPLES or size in self._reported:
            return
        sampler = _running_sampler()
        if (is_permutation or sampler is not None) and (state := digest_rng_state(kwargs.get("generator"), device)):
            lines = find_running_lines() if (size, state) in self._first else (None, None)
            self._latest[size] = _Shuffle(state, sampler, lines)
            self._may_be_for_evaluation = size

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def module_entered(self, module: nn.Module) -> None:
        if self._may_be_for_evaluation is None or Probing.active:
            return
        if self._model is not None and module is self._model():
            if not torch.is_grad_enabled():
                self._latest.pop(self._may_be_for_evaluation, None)
            self._may_be_for_evaluation = None

    def backward_begins(self, backward: Backward) -> None:
        latest, self._latest, self._may_be_for_evaluation = self._latest, {}, None
        for size, shuffle in latest.items():
            sampler = shuffle.sampler
            now = backward.step, None if sampler is None else _data_set_of(sampler)
            first_step, first_data = self._first.setdefault((size, shuffle.state), now)
            if first_step < backward.step:
                is_same = first_data is not None and now[1] is not None and first_data() is now[1]()
                self._reported.add(size)
                self.emit(
                    RepeatedShuffle(
                        step=backward.step,
                        first_step=first_step,
                        size=size,
                        sampler=type(sampler).__name__ if is_same else None,
                        has_set_epoch=hasattr(sampler, "set_epoch"),
                        source=shuffle.lines[0],
                        caller=shuffle.lines[1],
                    )
                )


def _data_set_of(sampler: Sampler[Any]) -> weakref.ref[Any]:
    """A loader that is built anew for each epoch has a new sampler of the same data set."""
    data_set = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
    # A list allows no weak reference, and a strong one could keep a finished shard in memory.
    return weakref.ref(data_set if type(data_set).__weakrefoffset__ else sampler)


def _running_sampler() -> Sampler[Any] | None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__iter__" and isinstance(owner := frame.f_locals.get("self"), Sampler):
            return owner
    return None
