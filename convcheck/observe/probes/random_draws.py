"""Two probes of the random numbers that a program draws while it trains."""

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
from convcheck.observe.numerics.generators import RngState, digest_rng_state
from convcheck.observe.phase import is_certain_evaluation
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.shards import rank_and_world
from convcheck.observe.source import find_running_lines
from convcheck.observe.tensors import leaves
from convcheck.observe.wrapping import Probing
from convcheck.trace.events import Draw, Draws, Random
from convcheck.trace.run_plan import RunPlan

_RECORDED_STEPS = (2, 3)
"""Draws before the end of step 1 include initial weights and data sets, which all ranks should draw alike."""
_DROPOUT = re.compile(r"drop_?(out|path|block|connect)|stochastic_?depth", re.IGNORECASE)
"""Hand-written dropout draws like input masking, so it can be recognised only by its function or class name."""
_COMPILED_FILES = re.compile(r"<eval_with_key>|_aot_autograd")
"""The files of the frames that run a compiled graph, which no longer has the program's names and lines."""


class RandomForwardProbe(Probe):
    """Records whether the first forward pass draws random numbers, as dropout does."""

    name = "draws"
    _state_before: RngState | None = None
    _is_finished = False

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if self._state_before is None and not self._is_finished:
            self._state_before = RngState.now()

    def backward_begins(self, backward: Backward) -> None:
        if self._state_before:
            self.emit(Random(drew=self._state_before.has_advanced()))
        self._state_before, self._is_finished = None, True


class RankNoiseProbe(Probe):
    """Records each rank's random draws in two early steps, so that a check can find ranks that draw the same noise."""

    name = "noise"

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        self._distributions: dict[Any, str] = {}
        self._tap: OperatorTap | None = None
        self._training_pid = 0
        self._draws: dict[object, Draw] = {}
        self._used_in_training: set[object] = set()
        """The keys of the draws that a backward pass has followed."""
        self._integer_draws: list[tuple[torch.Tensor, Draw]] = []
        self._input_shapes: list[list[int]] = []
        self._model: weakref.ref[nn.Module] | None = None
        self._is_evaluating = False
        self._last_ended_step = 0
        self._drew_in_compiled_code = False

    def give_up(self, step: int, reason: str, rerun: bool = False, due: bool = True) -> None:
        super().give_up(step, reason, rerun, due)
        self._tap = None

    def step_ends(self, step: int) -> None:
        if step <= self._last_ended_step or step > _RECORDED_STEPS[-1]:  # this is called once for each optimizer
            return
        self._last_ended_step = step
        if self._tap:
            draws = [draw for key, draw in self._draws.items() if key in self._used_in_training]
            self.emit(Draws(step=step, draws=draws, inputs=self._input_shapes))
            if self._drew_in_compiled_code:
                self.give_up(step, "compiled code draws random numbers", rerun=not self.disposable)
        self._draws, self._used_in_training, self._integer_draws, self._input_shapes = {}, set(), [], []
        if step + 1 not in _RECORDED_STEPS:
            self._tap = None
        elif self._tap is None and self.due_steps and rank_and_world()[1] > 1 and not private.find_missing("kernels"):
            self._distributions, self._training_pid = _distribution_names(), os.getpid()
            self._tap = OperatorTap(self._distributions, self._record_draw)

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._model, self._is_evaluating = weakref.ref(model), False

    def module_entered(self, module: nn.Module) -> None:
        if self._tap and self._model and module is self._model() and not Probing.active:
            self._is_evaluating = is_certain_evaluation(module)
            if self._is_evaluating:
                self._draws = {key: draw for key, draw in self._draws.items() if key in self._used_in_training}

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._tap is None:
            return
        inputs = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor) and not x.is_nested]
        if self._model and module is self._model():
            self._input_shapes += [list(x.shape) for x in inputs if list(x.shape) not in self._input_shapes]
        for drawn, draw in self._integer_draws:
            draw.is_input |= any(_share_memory(x, drawn) for x in inputs)

    def backward_begins(self, backward: Backward) -> None:
        self._used_in_training.update(self._draws)

    def _record_draw(self, overload: Any, args: Any, kwargs: Any) -> None:
        drawn = next(x for x in args if isinstance(x, torch.Tensor))
        is_for_evaluation = self._is_evaluating and not torch.is_grad_enabled()
        if os.getpid() != self._training_pid or drawn.numel() < 2 or is_for_evaluation:
            return
        codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        if any(_COMPILED_FILES.search(code.co_filename) for code in codes):
            self._drew_in_compiled_code = True
            return
        functions = [code.co_qualname for code in codes]
        state = digest_rng_state(kwargs.get("generator"), drawn.device)
        if state is None or any(map(_DROPOUT.search, functions)):
            return
        distribution, (source, caller) = self._distributions[overload], find_running_lines()
        first = Draw(distribution=distribution, shape=list(drawn.shape), count=0, state=state, source=source)
        first.caller, first.in_dataset = caller, any(name.endswith(".__getitem__") for name in functions)
        draw = self._draws.setdefault((distribution, drawn.shape, source, caller), first)
        draw.count += 1
        if distribution == "integer" and not draw.in_dataset:
            self._integer_draws.append((drawn, draw))


def _distribution_names() -> dict[Any, str]:
    """Map the operators behind `randn`, `rand` and `randint` to distributions. torch's dropout uses other ones."""
    aten = torch.ops.aten
    normal = (aten.normal_.default, aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
    return dict.fromkeys(normal, "normal") | {
        aten.uniform_.default: "uniform",
        aten.exponential_.default: "exponential",
        aten.bernoulli_.Tensor: "Bernoulli",
        getattr(aten.random_, "from"): "integer",
    }


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare addresses, because a factory such as `randint` does not return the Python object that it filled."""
    are_plain = all(type(x) is torch.Tensor and x.layout == torch.strided for x in (first, second))
    return are_plain and first.numel() == second.numel() and first.data_ptr() == second.data_ptr()
