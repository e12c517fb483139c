"""Supplies the shadows of compiled code, whose own operators cannot be seen.

The job's compiled code runs as it is. Just before it, a side pass runs the graph that torch.compile captured, operator
by operator, on copies of its inputs. That graph has none of the side effects of the job's Python code. Its results are
*stand-ins* for the real ones: each later operator that reads a real result, up to the loss, is also run on the
stand-ins, and that call is the one with shadows. The side pass has no backward pass, so it keeps no activations.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from convcheck.observe.dispatch_mode import OperatorCall
from convcheck.observe.graph import Site, SiteMap
from convcheck.observe.last_batch import CannotRepeat
from convcheck.observe.model import wrapped_attribute
from convcheck.observe.numerics.generators import has_rnn_dropout, preserve_rng_state
from convcheck.observe.source import choose_lines
from convcheck.observe.tensors import leaves, map_tensors, stores_values_directly
from convcheck.trace.shadow_events import Place

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LOCAL_NAME = re.compile(r"^\w\['\w+'\]|\._modules")


class StandIns:
    def __init__(self, sites: SiteMap, max_bytes: int) -> None:
        self.is_in_side_pass = False
        self._sites, self._max_bytes = sites, max_bytes
        self._of_real = WeakIdKeyDictionary()
        self._oldest_first: deque[tuple[weakref.ref[torch.Tensor], int]] = deque()
        self._bytes = 0

    def find(self, x: Any) -> Any:
        """Return the stand-in of x, or x if it has none."""
        return self._of_real.get(x, x) if isinstance(x, torch.Tensor) else x

    def run_graph(self, graph: Any, inputs: tuple[Any, ...]) -> Any:
        """Run the side pass of a graph, and return its outputs. The caller passes its operators to `run_operator`."""
        if not all(stores_values_directly(x) for x in inputs if isinstance(x, torch.Tensor)):
            raise CannotRepeat("a compiled graph takes a tensor subclass, such as a DTensor")
        if has_rnn_dropout():
            raise CannotRepeat("restoring the random generator after a side pass would reseed a cuDNN RNN's dropout")
        interpreter, outer = _Interpreter(graph, self._sites), self._sites.modules
        self._sites.modules, self.is_in_side_pass = outer or [graph], True
        try:
            with preserve_rng_state(), torch.enable_grad():
                return interpreter.run(*map_tensors(self._copy_input, inputs))
        finally:
            self._sites.modules, self._sites.replayed, self.is_in_side_pass = outer, None, False
            interpreter.leave_autocasts()

    def _copy_input(self, x: torch.Tensor) -> torch.Tensor:
        """Weights are too large to copy. A detached one also stays out of autocast's cache, which the job reads."""
        if isinstance(x, nn.Parameter):
            return nn.Parameter(x.detach(), requires_grad=False)
        return self._of_real[x] if x in self._of_real else x.detach().clone()

    def pair(self, real: Any, stand_ins: Any) -> None:
        """Autograd keeps many real tensors until backward, so the stand-ins of earlier calls have a memory limit."""
        while self._bytes > self._max_bytes:
            reference, size = self._oldest_first.popleft()
            self._bytes -= size
            if (old := reference()) is not None:
                self._of_real.pop(old, None)
        for x, stand_in in zip(leaves(real), leaves(stand_ins), strict=True):
            if isinstance(x, torch.Tensor) and x is not stand_in and x.shape == stand_in.shape:
                self._of_real[x] = stand_in
                self._oldest_first.append((weakref.ref(x), stand_in.nbytes))
                self._bytes += stand_in.nbytes

    def run_operator(self, call: OperatorCall, shadow: Callable[[OperatorCall], Any]) -> Any:
        """Pass the call to `shadow`, or a copy of the call if an input has a stand-in."""
        if self.is_in_side_pass:
            if any(isinstance(x, nn.Parameter) for x in call.written):
                raise CannotRepeat(f"a compiled graph changes a weight in place, by {call.operator}")
        elif self._of_real and any(x in self._of_real for x in call.inputs):
            return self._follow(call, shadow)
        return call.run() if call.is_view else shadow(call)

    def _follow(self, call: OperatorCall, shadow: Callable[[OperatorCall], Any]) -> Any:
        if not call.is_aten or call.is_read or call.arguments.get("generator") is not None:
            return call.run()
        statistics = [x for name, x in call.arguments.items() if name.startswith("running_")]
        overwritten = {id(x) for x in [*call.written, *statistics] if x is not None and x not in self._of_real}
        args, kwargs = map_tensors(
            lambda x: x.clone() if id(x) in overwritten else self.find(x), (call.args, call.kwargs)
        )
        copy, outputs = OperatorCall(call.operator, args, kwargs), None
        # A stand-in may have other strides than the real tensor, or select other elements. It then ends here.
        with preserve_rng_state(), suppress(RuntimeError, IndexError):
            outputs = copy.outputs(copy.run() if copy.is_view else shadow(copy))
        result = call.run()
        if outputs is not None and len(outputs) == len(call.outputs(result)):
            self.pair(call.outputs(result), outputs)
        return result


class _Interpreter(torch.fx.Interpreter):
    """Runs a graph, and tells the site map which module and line each node came from."""

    def __init__(self, graph: Any, sites: SiteMap) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._sites, self._autocasts = sites, list[Any]()

    def run_node(self, node: torch.fx.Node) -> Any:
        self._sites.replayed = functools.partial(self._find_site, node)
        name = getattr(node.target, "__name__", "")
        if name == "tag_activation_checkpoint":  # without a backward pass, only its body is left
            (body, *inputs), _ = self.fetch_args_kwargs_from_env(node)
            inner = _Interpreter(body, self._sites)
            inner._autocasts = self._autocasts
            return inner.run(*inputs)
        result = super().run_node(node)
        if name == "_enter_autocast":
            self._autocasts.append(result)
        elif name == "_exit_autocast":
            self._autocasts.pop()
        return result

    def leave_autocasts(self) -> None:
        """A graph that raises, or that ends at a graph break, may leave an autocast block open."""
        while self._autocasts:
            self._autocasts.pop().__exit__(None, None, None)

    def _find_site(self, node: torch.fx.Node, operator: str) -> Site:
        frames = [(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
        source, caller = choose_lines(reversed(frames))
        place = Place(operator=operator, phase="forward", source=source, caller=caller)
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        name = ".".join(re.findall(r"\w+", _LOCAL_NAME.sub("", paths[-1]))) if paths else ""
        outer = self._sites.modules[-1]
        while inner := wrapped_attribute(outer):
            outer = getattr(outer, inner)
        with suppress(AttributeError):
            if not isinstance(outer, torch.fx.GraphModule):
                return Site(place, outer.get_submodule(name))
        return Site(replace(place, module=name or None), None)
