"""Module comparison: one module at a time is held to an fp32 copy of itself, on the input that it has just had."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from convcheck.observe import module_copy
from convcheck.observe.listener import Backward
from convcheck.observe.model import model_labels, module_names
from convcheck.observe.numerics.generators import RngState
from convcheck.observe.numerics.memory import is_out_of_memory
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.purity import is_pure
from convcheck.observe.shards import is_distributed
from convcheck.observe.tensors import leaves
from convcheck.trace.events import Compared, Modules, Unprobed
from convcheck.trace.watch import Watch


@dataclass
class _Forward:
    """What one probed forward has shown."""

    step: int
    generators: dict[int, RngState] = field(default_factory=dict)
    """As each module that is running found them."""
    tried: set[object] = field(default_factory=set)
    compared: dict[int, Compared] = field(default_factory=dict)
    raised: dict[int, str] = field(default_factory=dict)
    slopes: module_copy.Slopes = field(default_factory=dict)
    needs_rerun: bool = False
    has_shards: bool = False


class ModuleComparison(Probe):
    name = "modules"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self._forward: _Forward | None = None
        self._compile: Callable[..., Any] | None = None
        self._kernels_tried: set[object] = set()

    def compile_requested(self, compile_: Callable[..., Any]) -> None:
        if self.plan.compile_modules:
            self._compile = compile_

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if self._forward is None and self.is_due(step):
            self._forward = _Forward(step)

    def forward_abandoned(self) -> None:
        self._forward = None

    def module_begins(self, module: nn.Module) -> None:
        if self._forward and id(module) not in self._forward.tried:
            self._forward.generators[id(module)] = RngState.now()

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if (forward := self._forward) is None or not self.is_due(forward.step):
            return
        before = forward.generators.pop(id(module), None)
        if any(map(is_distributed, [*module.parameters(), *leaves((args, kwargs))])):
            forward.has_shards = True  # its copy would communicate
            return
        # Drawing again would give another output, and cuDNN's dropout could not be put back.
        if before is None or not module_copy.can_compare(module, args, kwargs) or before.has_advanced():
            return
        # Compiling is slow, so then one module stands for its class.
        key = type(module) if self._compile else id(module)
        if key not in forward.tried:
            forward.tried.add(key)
            with self.isolated(forward.step):
                self._compare(forward, module, (args, kwargs), output)

    def _compare(self, forward: _Forward, module: nn.Module, inputs: Any, output: Any) -> None:
        if not self.disposable and not is_pure(module):
            # One that no gradient passes through, such as a metric, is not worth a rerun.
            forward.needs_rerun |= any(torch.is_tensor(x) and x.requires_grad for x in leaves(output))
            return
        kernel = module_copy.kernel_of(module, inputs[0])
        with_gradients = kernel not in self._kernels_tried
        self._kernels_tried.add(kernel)
        try:
            if compared := module_copy.compare(module, inputs, output, self._compile, with_gradients, forward.slopes):
                forward.compared[id(module)] = compared
        except Exception as error:  # such as a module that has no fp32 form; the others can still be compared
            if is_out_of_memory(error):
                raise
            forward.raised[id(module)] = type(error).__name__

    def backward_begins(self, backward: Backward) -> None:
        step, forward, self._forward = backward.step, self._forward or _Forward(backward.step), None
        if forward.needs_rerun:
            self.emit(Unprobed(probe=self.name, step=step, reason="a module has state of its own", rerun=True))
        if forward.compared or forward.raised:
            names, models = module_names(), model_labels()
            compared = [
                replace(x, name=names.get(key, ""), model=models.get(key)) for key, x in forward.compared.items()
            ]
            raised = {names.get(key, ""): kind for key, kind in forward.raised.items()}
            self.emit(Modules(step=step, modules=compared, raised=raised))
        elif forward.has_shards:
            self.give_up(step, "a copy of a sharded module would run collectives", due=False)
        elif self.is_due(step):
            reason = "no module could be compared" if forward.tried else "no module ran outside compiled code"
            self.give_up(step, reason, rerun=True)
        self.mark_done(step)
