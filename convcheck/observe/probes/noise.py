"""What each rank draws at random for two early steps, so that the ranks can be compared afterwards."""

from __future__ import annotations

import os
import re
import sys
import traceback
import weakref
from typing import Any

import torch
from torch import nn

from convcheck.observe import private
from convcheck.observe.dispatch import OperatorTap
from convcheck.observe.listener import Backward
from convcheck.observe.numerics.generators import digest_rng_state
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.shards import rank_and_world
from convcheck.observe.source import find_running_lines
from convcheck.observe.tensors import leaves
from convcheck.observe.wrapping import Probing
from convcheck.trace.flaw_events import Draw, Draws
from convcheck.trace.watch import Watch

_STEPS = (2, 3)
"""What is drawn before step 1 has ended includes weights and data sets, which ranks should draw alike."""
_DROPOUT = re.compile(r"drop_?(out|path|block|connect)|stochastic_?depth", re.IGNORECASE)
"""Hand-written dropout draws as masking does. Only the name of its function or class tells them apart."""
_COMPILED = re.compile(r"<eval_with_key>|_aot_autograd")
"""The files of the frames that run a compiled graph, which has lost the program's names and lines."""

Key = tuple[object, ...]


def _distributions() -> dict[Any, str]:
    """`randn`, `rand`, `randint` and their like call these. torch's dropout calls other ones."""
    aten = torch.ops.aten
    normal = (aten.normal_.default, aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
    return dict.fromkeys(normal, "normal") | {
        aten.uniform_.default: "uniform",
        aten.exponential_.default: "exponential",
        aten.bernoulli_.Tensor: "Bernoulli",
        getattr(aten.random_, "from"): "integer",
    }


class Noise(Probe):
    name = "noise"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self._distributions: dict[Any, str] = {}
        self._tap: OperatorTap | None = None
        self._pid = 0
        self._draws: dict[Key, Draw] = {}
        self._for_training: set[Key] = set()
        """Those that a backward has followed."""
        self._integers: list[tuple[torch.Tensor, Draw]] = []
        self._inputs: list[list[int]] = []
        self._model: weakref.ref[nn.Module] | None = None
        self._evaluating = False
        self._ended = 0
        self._drew_in_compiled_code = False

    def step_ends(self, step: int) -> None:
        if step <= self._ended or step > _STEPS[-1]:  # a further optimizer ends the same step
            return
        self._ended = step
        if self._tap and self._drew_in_compiled_code:
            self.give_up(step, "compiled code draws random numbers", rerun=not self.disposable)
            self._drew_in_compiled_code = False
        if self._tap:
            draws = [draw for key, draw in self._draws.items() if key in self._for_training]
            self.emit(Draws(step=step, draws=draws, inputs=self._inputs))
        self._draws, self._for_training, self._integers, self._inputs = {}, set(), [], []
        if step + 1 not in _STEPS:
            self._tap = None
        elif self._tap is None and self.plan.steps and rank_and_world()[1] > 1 and not private.find_missing("kernels"):
            self._distributions, self._pid = _distributions(), os.getpid()
            self._tap = OperatorTap(self._distributions, self._hear)

    def _hear(self, overload: Any, args: Any, kwargs: Any) -> None:
        drawn = next(x for x in args if isinstance(x, torch.Tensor))
        if os.getpid() != self._pid or drawn.numel() < 2 or (self._evaluating and not torch.is_grad_enabled()):
            return
        codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        if any(_COMPILED.search(code.co_filename) for code in codes):
            self._drew_in_compiled_code = True
            return
        callers = [code.co_qualname for code in codes]
        state = digest_rng_state(kwargs.get("generator"), drawn.device)
        if state is None or any(map(_DROPOUT.search, callers)):
            return
        distribution, (source, caller) = self._distributions[overload], find_running_lines()
        first = Draw(distribution=distribution, shape=list(drawn.shape), count=0, state=state, source=source)
        first.caller, first.in_dataset = caller, any(x.endswith(".__getitem__") for x in callers)
        draw = self._draws.setdefault((distribution, drawn.shape, source, caller), first)
        draw.count += 1
        if distribution == "integer" and not draw.in_dataset:
            self._integers.append((drawn, draw))

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._model, self._evaluating = weakref.ref(model), False

    def module_entered(self, module: nn.Module) -> None:
        if self._tap and self._model and module is self._model() and not Probing.active:
            # A model in training mode may run under no_grad as part of a step, as in self-conditioning.
            self._evaluating = not module.training and not torch.is_grad_enabled()
            if self._evaluating:
                self._draws = {key: draw for key, draw in self._draws.items() if key in self._for_training}

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._tap is None:
            return
        given = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor) and not x.is_nested]
        if self._model and module is self._model():
            self._inputs += [list(x.shape) for x in given if list(x.shape) not in self._inputs]
        for drawn, draw in self._integers:
            draw.is_input |= any(_is_same(x, drawn) for x in given)

    def backward_begins(self, backward: Backward) -> None:
        self._for_training.update(self._draws)


def _is_same(given: torch.Tensor, drawn: torch.Tensor) -> bool:
    """A factory such as `randint` returns another object than the one that it filled."""
    is_plain = all(type(x) is torch.Tensor and x.layout == torch.strided for x in (given, drawn))
    return is_plain and given.numel() == drawn.numel() and given.data_ptr() == drawn.data_ptr()
