"""Gives a twin rounding noise of fp8's size, in the matmuls that the case runs in fp8."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from convcheck.observe.graph import SiteMap, running_node
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.model import module_names
from convcheck.observe.numerics.twins import Twin
from convcheck.observe.phase import in_custom_function
from convcheck.trace.run_plan import Fp8Module


class Fp8Twin(Intervention):
    def __init__(self, twin: Twin, modules: list[Fp8Module]) -> None:
        self._fp8_modules = modules
        self._by_module_id: dict[int, Fp8Module] = {}
        self._matched_models: Any = WeakIdKeyDictionary()
        self._sites = SiteMap()
        self._forward_operands: WeakSet[torch.UntypedStorage] = WeakSet()
        """The storages that forward matmuls have read. Any other operand of a matmul in backward is a gradient."""
        twin.in_fp8 = self._choose_operand_dtypes

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if model in self._matched_models:
            return
        self._matched_models[model] = True
        ids = {name: module_id for module_id, name in module_names().items()}
        for fp8_module in self._fp8_modules:
            name = fp8_module.name
            while name and name not in ids:  # an fp8 layer may have submodules that the reference's layer lacks
                name = name.rpartition(".")[0]
            if name:
                self._by_module_id[ids[name]] = fp8_module

    def module_entered(self, module: nn.Module) -> None:
        self._sites.enter_module(module)

    def module_left(self) -> None:
        self._sites.leave_module()

    def step_ends(self, step: int) -> None:
        self._sites = SiteMap()

    def _choose_operand_dtypes(self, operands: list[torch.Tensor]) -> list[str] | None:
        """Return the fp8 dtype of each operand of the running matmul, or None if the case does not run it in fp8."""
        running_modules, node = self._sites.modules, running_node()
        if node is not None and not running_modules:
            site = self._sites.forward_site(node)
            module = self._by_module_id.get(id(site.module)) if site else None
            if module is None or module.gradient is None:
                return None
            saved = module.forward or module.gradient
            return [saved if x.untyped_storage() in self._forward_operands else module.gradient for x in operands]
        if not running_modules or (module := self._by_module_id.get(id(running_modules[-1]))) is None:
            return None
        if torch.is_grad_enabled() or in_custom_function():
            self._sites.record_node("matmul")
            self._forward_operands.update(x.untyped_storage() for x in operands)
        return [module.forward] * len(operands) if module.forward else None
