"""Walks the autograd graph, and maps each of its nodes to the module and the source line that created it.

An operator that runs in backward has no Python frame of its own. `SiteMap` therefore records a site for each autograd
node during the forward pass, and looks that site up when the node runs.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from convcheck.observe.model import module_names_and_model_labels, parameter_names
from convcheck.observe.source import find_running_lines
from convcheck.trace.shadow_events import Phase, Place


def nodes_of(roots: list[Any]) -> list[Any]:
    """Return every autograd node that backward from these tensors would reach, in the same order in every run."""
    nodes: dict[Any, None] = {}
    waiting = [getattr(root, "grad_fn", None) for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting.extend(child for child, _ in node.next_functions)
    return list(nodes)


def find_parameters(nodes: list[Any]) -> dict[str, torch.Tensor]:
    """Return the parameters into which these nodes accumulate gradients, by name."""
    leaves = {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}
    named = {name: leaves[key] for key, name in parameter_names().items() if key in leaves}
    # `functional_call` can train tensors that belong to no module.
    return named or {f"tensor{at}": x for at, x in enumerate(leaves.values())}


def running_node() -> Any:
    """Return the autograd node whose backward is running in this thread, or None outside backward."""
    return torch._C._current_autograd_node()


def running_custom_backward() -> str | None:
    """Return the class name of the custom autograd function whose `backward` is running, unless it is torch's own."""
    node = running_node()
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return None
    # A hook on the function's output runs under the same node, but is not called through this file.
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    if torch.autograd.function.__file__ not in files or not find_running_lines(within_backward=True)[0]:
        return None
    return type(node).__name__.removesuffix("Backward")


@dataclass(frozen=True)
class Site:
    """Where an operator ran. The module is named later, because names exist only once the whole model is built."""

    place: Place
    module: nn.Module | None


class SiteMap:
    """Finds the site of the running operator, in the forward pass and in backward.

    The caller keeps `phase` and the stack of running modules up to date, and calls `record_node` for each forward
    operator whose backward it may need to locate.
    """

    def __init__(self, phase: Phase = "forward") -> None:
        self.phase = phase
        self.modules: list[nn.Module] = []
        """The modules whose forward is running, outermost first."""
        self.replayed: Callable[[str], Site] | None = None
        """While a captured graph is run again, it gives an operator's site, since the program's frames are gone."""
        self._node_sites: dict[int, Site] = {}
        """Keyed by the sequence number that autograd gives each node."""
        self._module_names: dict[int, str] = {}
        self._model_labels: dict[int, str] = {}

    def enter_module(self, module: nn.Module) -> None:
        self.modules.append(module)

    def leave_module(self) -> None:
        del self.modules[-1:]

    def current_site(self, operator_name: str) -> Site:
        """Return the site of the running operator. In backward, that is the site of the matching forward operator.

        A custom backward function or a hook is the program's own code, and keeps its own line.
        """
        if self.replayed:
            return self.replayed(f"aten.{operator_name}")
        source, caller = find_running_lines(within_backward=self.phase == "backward")
        module = self.modules[-1] if self.modules else None
        node = running_node()
        if node is not None and (forward := self.forward_site(node) or self._next_recorded_site(node)):
            module = module or forward.module
            if source is None:
                source, caller = forward.place.source, forward.place.caller
        return Site(Place(operator=f"aten.{operator_name}", phase=self.phase, source=source, caller=caller), module)

    def record_node(self, operator_name: str) -> None:
        """Record the site of the newest node. Autograd creates an operator's node just before the operator runs."""
        if (number := torch.autograd._get_sequence_nr() - 1) not in self._node_sites:
            self._node_sites[number] = self.current_site(operator_name)

    def forward_site(self, node: Any) -> Site | None:
        """Return the site that was recorded for this node, if there is one."""
        return self._node_sites.get(node._sequence_nr())

    def _next_recorded_site(self, node: Any) -> Site | None:
        """Return the site of the first recorded node after this one, for a view or custom function that has none."""
        own_number = node._sequence_nr()
        return next((site for number, site in self._node_sites.items() if number > own_number), None)

    def clear_nodes(self) -> None:
        self._node_sites.clear()

    def to_place(self, site: Site) -> Place:
        """Return the site as the trace stores it, with the name of its module."""
        if site.module is None:
            return site.place
        if id(site.module) not in self._module_names:
            names, labels = module_names_and_model_labels()
            self._module_names |= names
            self._model_labels |= labels
        module_class = type(site.module).__name__
        name = self._module_names.setdefault(id(site.module), module_class)
        return replace(
            site.place, module=name, module_class=module_class, model=self._model_labels.get(id(site.module))
        )
