"""Gives a twin rounding noise of fp8's size, in the matmuls that the case runs in fp8."""

from __future__ import annotations

from weakref import WeakSet

import torch
from torch import nn

from convcheck.observe.interventions.base import Intervention
from convcheck.observe.model import module_names
from convcheck.observe.numerics.twins import Twin
from convcheck.trace.watch import Fp8Module


class Fp8Twin(Intervention):
    def __init__(self, twin: Twin, modules: list[Fp8Module]) -> None:
        self._wanted = modules
        self._by_identity: dict[int, Fp8Module] = {}
        self._named: WeakSet[nn.Module] = WeakSet()
        self._running: list[nn.Module] = []
        self._of_nodes: dict[int, Fp8Module] = {}
        self._of_forwards: WeakSet[torch.UntypedStorage] = WeakSet()
        """Operands of a forward. Any other operand of its backward is a gradient."""
        twin.in_fp8 = self._dtypes

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if model in self._named:
            return
        self._named.add(model)
        identities = {name: identity for identity, name in module_names().items()}
        for wanted in self._wanted:
            name = wanted.name
            while name and name not in identities:  # an fp8 layer may have parts that the reference's lacks
                name = name.rpartition(".")[0]
            if name:
                self._by_identity[identities[name]] = wanted

    def module_entered(self, module: nn.Module) -> None:
        self._running.append(module)

    def module_left(self) -> None:
        del self._running[-1:]

    def step_ends(self, step: int) -> None:
        self._running, self._of_nodes = [], {}

    def _dtypes(self, operands: list[torch.Tensor]) -> list[str] | None:
        node = torch._C._current_autograd_node()
        if node is not None and not self._running:
            module = self._of_nodes.get(node._sequence_nr())
            if module is None or module.gradient is None:
                return None
            others = module.forward or module.gradient
            return [others if x.untyped_storage() in self._of_forwards else module.gradient for x in operands]
        if not self._running or (module := self._by_identity.get(id(self._running[-1]))) is None:
            return None
        if torch.is_grad_enabled():
            self._of_nodes[torch.autograd._get_sequence_nr() - 1] = module  # autograd has just made this matmul's
            self._of_forwards.update(x.untyped_storage() for x in operands)
        return [module.forward] * len(operands) if module.forward else None
