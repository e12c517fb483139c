"""Stops a twin from rounding the matmuls of the modules and lines that the case runs in fp32."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from convcheck.observe.graph import running_node
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.model import qualified_names
from convcheck.observe.numerics.twins import Twin
from convcheck.observe.source import find_running_lines
from convcheck.observe.wrapping import module_hook


class ExactModules(Intervention):
    def __init__(self, twin: Twin, names: list[str]) -> None:
        self._names = set(names)
        self._lines = {x for x in names if ":" in x}
        self._ids: set[int] = set()
        self._known: Any = WeakIdKeyDictionary()
        self._running: list[nn.Module] = []
        self._nodes: set[int] = set()
        """The sequence numbers of the autograd nodes that those modules and lines have created."""
        self._next_node = 0
        twin.is_exact = self._is_exact

    def install(self) -> None:
        nn.modules.module.register_module_forward_pre_hook(module_hook(self._enter))
        # A checkpoint ends its recomputation by an exception.
        nn.modules.module.register_module_forward_hook(module_hook(self._leave), always_call=True)

    def _enter(self, module: nn.Module, args: Any) -> None:
        if module not in self._known and next(module.parameters(), None) is not None:
            self._known.update(dict.fromkeys(module.modules(), True))
            self._ids = {key for key, name in qualified_names().items() if name in self._names}
        self._record_nodes()
        self._running.append(module)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._running and self._running[-1] is module:
            self._record_nodes()
            self._running.pop()

    def _record_nodes(self) -> None:
        first, self._next_node = self._next_node, torch.autograd._get_sequence_nr()
        if self._running and id(self._running[-1]) in self._ids:
            self._nodes.update(range(first, self._next_node))

    def _is_exact(self) -> bool:
        if self._lines and find_running_lines(within_backward=True)[0] in self._lines:
            self._nodes.add(torch.autograd._get_sequence_nr() - 1)  # autograd creates a node before its kernel runs
            return True
        if self._running:
            return id(self._running[-1]) in self._ids
        return (node := running_node()) is not None and node._sequence_nr() in self._nodes
