"""Where in the program an operator runs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import nn

from convcheck.observe.model import module_names
from convcheck.observe.source import find_running_lines
from convcheck.trace.shadow_events import Phase, Place


@dataclass(frozen=True)
class Site:
    """A place whose module is not named yet. A program has no names for its modules until it has built them all."""

    place: Place
    module: nn.Module | None


class Sites:
    def __init__(self) -> None:
        self.phase: Phase = "set-up"
        self.modules: list[nn.Module] = []
        self._of_nodes: dict[int, Site] = {}
        self._names: dict[int, str] = {}

    def here(self, name: str) -> Site:
        operator = f"aten.{name}"
        source, caller = find_running_lines(within_backward=self.phase == "backward")
        module = self.modules[-1] if self.modules else None
        node = torch._C._current_autograd_node()
        if node is not None and (forward := self._of_node(node._sequence_nr())):
            module = module or forward.module
            if source is None:
                source, caller = forward.place.source, forward.place.caller
        return Site(Place(operator=operator, phase=self.phase, source=source, caller=caller), module)

    def note_node(self, name: str) -> None:
        """Autograd has just made the node of the operator that is running. Its backward has no line of its own."""
        if (number := torch.autograd._get_sequence_nr() - 1) not in self._of_nodes:
            self._of_nodes[number] = self.here(name)

    def _of_node(self, number: int) -> Site | None:
        """A custom function may make further nodes before it runs any operator. The first of them is noted."""
        return self._of_nodes.get(number) or next((x for later, x in self._of_nodes.items() if later > number), None)

    def forget_nodes(self) -> None:
        self._of_nodes.clear()

    def named(self, site: Site) -> Place:
        if site.module is None:
            return site.place
        if id(site.module) not in self._names:
            self._names |= module_names()
        return replace(site.place, module=self._names.setdefault(id(site.module), type(site.module).__name__))
