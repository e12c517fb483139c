"""Finds the modules that a mixed-precision program runs in fp32, so that its twins need not round their matmuls."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import nn

from convcheck.observe.model import qualified_names
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.tensors import has_half_tensor
from convcheck.trace.events import FP32_MODULES, Measurement
from convcheck.trace.watch import Watch


class Fp32ModulesProbe(Probe):
    """A module counts if the matmuls of its own forward are all in fp32, and so are its weights and its output."""

    name = FP32_MODULES

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self.due_steps = self.due_steps[:1]
        self._running: list[nn.Module] = []
        self._is_exact: dict[int, bool] = {}
        """For each module that has run a matmul, by its id."""

    def module_begins(self, module: nn.Module) -> None:
        if self.due_steps:
            self._running.append(module)

    def kernel_ran(self, dtype: str) -> None:
        if self._running:
            key = id(self._running[-1])
            self._is_exact[key] = self._is_exact.get(key, True) and dtype == "float32"

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._running and self._running[-1] is module:
            self._running.pop()
            if self._is_exact.get(id(module)) and has_half_tensor([output, *module.parameters(recurse=False)]):
                self._is_exact[id(module)] = False

    def step_ends(self, step: int) -> None:
        is_exact, self._is_exact, self._running = self._is_exact, {}, []
        self.mark_done(step)
        if len(set(is_exact.values())) < 2:  # the program does not mix precisions
            return
        names, by_name = qualified_names(), defaultdict(list)
        for key in is_exact.keys() & names.keys():
            by_name[names[key]].append(is_exact[key])
        self.emit(Measurement(probe=self.name, step=step, values={x: 1.0 for x in sorted(by_name) if all(by_name[x])}))
