"""Finds the modules and lines whose matmuls a mixed-precision program runs in fp32. Its twins do not round those."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from convcheck.core.places import LinePlace, parse_place
from convcheck.observe.model import qualified_names
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.source import find_running_lines, list_program_lines
from convcheck.observe.tensors import has_half_tensor
from convcheck.trace.events import FP32_MODULES, Measurement
from convcheck.trace.run_plan import RunPlan


@dataclass
class _Call:
    module: nn.Module
    earlier_half_matmuls: int
    lines: list[str] = field(default_factory=list)
    """The lines of the module's own matmuls."""


class Fp32ModulesProbe(Probe):
    """A module counts if the matmuls of its own forward are all in fp32, and so are its weights and its output.

    A line counts if its matmuls are all in fp32, and it is outside modules, in a place of `keep_fp32:`, or in a module
    that also multiplies in half precision. The weights that a line uses are not known, so none counts if the model has
    any in half precision.
    """

    name = FP32_MODULES

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        self.due_steps = self.due_steps[:1]
        self._running: list[_Call] = []
        self._is_exact: dict[int, bool] = {}
        """For each module that has run a matmul, by its id."""
        self._is_line_exact: dict[str, bool] = {}
        self._counted_lines: set[str] = set()
        self._kept_lines = [x for x in map(parse_place, run_plan.interventions.keep_fp32) if isinstance(x, LinePlace)]
        self._has_half_weights, self._half_matmuls = False, 0

    def module_begins(self, module: nn.Module) -> None:
        if self.due_steps:
            self._running.append(_Call(module, self._half_matmuls))

    def kernel_ran(self, dtype: str) -> None:
        if not self.due_steps:
            return
        is_fp32 = dtype == "float32"
        self._half_matmuls += not is_fp32
        if self._running:
            key = id(self._running[-1].module)
            self._is_exact[key] = self._is_exact.get(key, True) and is_fp32
        if line := find_running_lines(within_backward=True)[0]:
            self._is_line_exact[line] = self._is_line_exact.get(line, True) and is_fp32
            if self._running and not self._is_kept(line):
                self._running[-1].lines.append(line)
            else:
                self._counted_lines.add(line)

    def _is_kept(self, line: str) -> bool:
        return any(place.contains(x) for place in self._kept_lines for x in (line, *list_program_lines()))

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._running and self._running[-1].module is module:
            call = self._running.pop()
            if self._half_matmuls > call.earlier_half_matmuls:
                self._counted_lines.update(call.lines)
            elif has_half_tensor(output):  # the module rounds its fp32 results itself
                self._is_line_exact |= dict.fromkeys(call.lines, False)
            self._has_half_weights |= has_half_tensor(list(module.parameters(recurse=False)))
            if self._is_exact.get(id(module)) and has_half_tensor([output, *module.parameters(recurse=False)]):
                self._is_exact[id(module)] = False

    def step_ends(self, step: int) -> None:
        is_mixed = self._half_matmuls or not all(self._is_exact.values())
        if self.due_steps and is_mixed and (exact := [*self._list_modules(), *self._list_lines()]):
            self.emit(Measurement(probe=self.name, step=step, values=dict.fromkeys(exact, 1.0)))
        self._running = []
        self.mark_done(step)

    def _list_modules(self) -> list[str]:
        if not any(self._is_exact.values()):
            return []
        names, by_name = qualified_names(), defaultdict(list)
        for key in self._is_exact.keys() & names.keys():
            by_name[names[key]].append(self._is_exact[key])
        return [x for x in sorted(by_name) if all(by_name[x])]

    def _list_lines(self) -> list[str]:
        exact = [x for x, is_exact in self._is_line_exact.items() if is_exact and x in self._counted_lines]
        return [] if self._has_half_weights else exact
