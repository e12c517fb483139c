"""Loss-scale headroom: what each gradient loses to fp16 underflow, and which scales are safe.

Backward runs again on the same graph at other scales. A power of two changes no rounding, so whatever differs
between two such scales was lost to underflow. Scales here are relative to the one in use, which may be unknown.
A side loss that the program injects in backward does not follow the seed's scale, and is measured by a seed of zero.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from convcheck.core.formats import SCALED, Format
from convcheck.observe.graph import nodes_of
from convcheck.observe.listener import Backward
from convcheck.observe.measure import norm, stack_on_one_device
from convcheck.observe.model import parameter_names
from convcheck.observe.probes.base import NeedsRerun, Probe
from convcheck.observe.shards import communicates_in_backward
from convcheck.trace.events import Headroom
from convcheck.trace.watch import UNDERFLOW_LIMIT, UNDERFLOW_OVER_ROUNDING

Gradients = list[torch.Tensor]
_MOST_ELEMENTS, _LEAST_SAMPLE = 2**23, 2**16
"""Three sets of gradients are kept at once. Of a larger model they are samples, with about so many of each tensor."""


class ScaleHeadroom(Probe):
    name = "headroom"
    _hooked = _in_second_backward = _saw_narrow_format = _is_sharded = False

    def tensor_hooked(self, tensor: torch.Tensor) -> None:
        self._hooked |= tensor.grad_fn is not None

    def module_entered(self, module: nn.Module) -> None:
        self._is_sharded = self._is_sharded or (bool(self._due) and communicates_in_backward(module))
        if self._in_second_backward and not self.disposable:
            raise NeedsRerun("activation checkpointing would run modules once more")

    def backward_begins(self, backward: Backward) -> None:
        narrow = _narrow_format(backward)
        self._saw_narrow_format = narrow is not None
        if narrow and self._is_sharded and self.is_due(backward.step):
            # Each rank would search for its own scale, and so run another number of them.
            self.give_up(backward.step, "a second backward of a sharded model would run collectives", due=False)
        elif narrow and backward.pending.backwards == 1 and self.is_due(backward.step):
            with self.running(backward.step):
                self._probe(backward, narrow)
        self._hooked = False

    def _probe(self, backward: Backward, narrow: Format) -> None:
        if self._hooked and not self.disposable:
            raise NeedsRerun("a second backward would call the program's hooks again")
        self._in_second_backward = True
        try:
            found = measure(backward.step, _Graph(backward.roots, backward.seeds, narrow, self.disposable))
        finally:
            self._in_second_backward = False
        self.emit(found)
        self.done(backward.step)
        if found.overflows and found.highest is not None:
            # A dynamic scale will have come down by then, and the scale that it settles on remains to be probed.
            self.again_at(backward.step + max(-found.highest, 1))

    def backward_ends(self, backward: Backward) -> None:
        # Compiled and checkpointed code runs its forward without grad mode, so its dtypes show only now.
        if not self._saw_narrow_format and _narrow_format(backward) and self.is_due(backward.step):
            self.give_up(backward.step, "the graph is compiled", rerun=True)


def _narrow_format(backward: Backward) -> Format | None:
    return next((each for dtype, each in SCALED.items() if backward.pending.compute.get(dtype)), None)


class _Graph:
    def __init__(self, roots: list[torch.Tensor], weights: list[Any], narrow: Format, disposable: bool) -> None:
        self.largest, self._dtype = narrow.largest or math.inf, getattr(torch, narrow.dtype)
        self._roots = roots
        self._weights = [torch.ones_like(x) if w is None else w for x, w in zip(roots, weights, strict=True)]
        self._injected: dict[int, torch.Tensor] = {}
        self._nodes = nodes_of(roots)
        names = parameter_names()
        leaves = {id(node.variable): node.variable for node in self._nodes if hasattr(node, "variable")}
        self.leaves = {name: leaves[key] for key, name in names.items() if key in leaves}
        self._stride = math.ceil(sum(x.numel() for x in self.leaves.values()) / _MOST_ELEMENTS) or 1
        custom = any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in self._nodes)
        if not disposable and (custom or any(leaf._backward_hooks for leaf in self.leaves.values())):
            raise NeedsRerun("the graph is compiled or checkpointed, or runs the program's own code")

    def gradients(self, exponent: float) -> Gradients | None:
        """At 2^exponent times the scale in use, brought back to that scale. None if any is not finite."""
        factor = 2.0**exponent
        found = self._backward(factor)
        if not stack_on_one_device([x.sum(dtype=torch.float32) for x in found]).isfinite().all():
            return None
        result = [self._sample(x) / factor for x in found]
        for at, injected in self._injected.items():  # it was divided by the factor, and never multiplied
            result[at] = result[at] + injected * (1 - 1 / factor)
        return result

    def _sample(self, gradient: torch.Tensor) -> torch.Tensor:
        dense = gradient.to_dense()
        stride = min(self._stride, max(dense.numel() // _LEAST_SAMPLE, 1))
        while stride > 1 and math.gcd(stride, dense.numel()) > 1:  # or it would meet only some of the columns
            stride += 1
        return dense.reshape(-1)[::stride].float()

    def measure_injected(self) -> bool:
        """Returns whether any gradient arises with no seed. From then on, `gradients` allows for that part."""
        found = self._backward(0.0)
        sizes = stack_on_one_device([norm(x) for x in found]).tolist()
        self._injected = {at: self._sample(found[at]) for at, size in enumerate(sizes) if 0 < size < math.inf}
        return bool(self._injected)

    def _backward(self, factor: float) -> tuple[torch.Tensor, ...]:
        leaves, seeds = list(self.leaves.values()), [weight * factor for weight in self._weights]
        return torch.autograd.grad(self._roots, leaves, seeds, retain_graph=True, materialize_grads=True)

    def gradients_and_peak(self, exponent: float) -> tuple[Gradients | None, float]:
        peaks: list[torch.Tensor] = []

        def look(gradients: Any, _: Any) -> None:
            halves = [x for x in gradients if x is not None and x.dtype == self._dtype and x.numel()]
            peaks.extend(torch.stack(x.to_dense().aminmax()).abs().max().float() for x in halves)

        handles = [node.register_hook(look) for node in self._nodes if not hasattr(node, "variable")]
        try:
            return self.gradients(exponent), float(stack_on_one_device(peaks).max()) if peaks else 0.0
        finally:
            for handle in handles:
                handle.remove()


def measure(step: int, graph: _Graph) -> Headroom:
    in_use, peak = graph.gradients_and_peak(0)
    top = _highest_safe(graph, in_use, peak)
    found = Headroom(step=step, overflows=in_use is None, highest=None, lowest=None, tensors={})
    if top is None:
        return found
    highest, best = top
    found.highest = highest
    if in_use is None or highest <= 0:
        return found

    lost = _errors(in_use, best)
    if lost.max() > UNDERFLOW_LIMIT and graph.measure_injected():
        best = graph.gradients(highest) or best
        lost = _errors(in_use, best)
    rounding = torch.zeros_like(lost)
    if lost.max() > UNDERFLOW_LIMIT:
        # A scale that is no power of two rounds differently, which shows what rounding alone does. That also clears
        # tensors whose true gradient is zero: all they hold is rounding.
        rounding = _errors(graph.gradients(highest - 0.4) or best, best)
        allowed = (UNDERFLOW_OVER_ROUNDING * rounding).clamp_min(UNDERFLOW_LIMIT)
        if (lost > allowed).any():
            found.lowest = _lowest_safe(graph, best, allowed, highest)
    found.tensors = dict(zip(graph.leaves, torch.stack([lost, rounding], 1).tolist(), strict=True))
    return found


def _errors(gradients: Gradients, best: Gradients) -> torch.Tensor:
    return stack_on_one_device([norm(x - y) / norm(y).clamp_min(1e-30) for x, y in zip(gradients, best, strict=True)])


def _highest_safe(graph: _Graph, gradients: Gradients | None, peak: float) -> tuple[int, Gradients] | None:
    exponent = 0
    for _ in range(4):  # find a scale at which something survives and nothing overflows
        if gradients is not None and peak > 0:
            break
        exponent += -10 if gradients is None else 10
        gradients, peak = graph.gradients_and_peak(exponent)
    if gradients is None or not 0 < peak < math.inf:
        return None
    # One power of two is kept in hand, since other batches have larger gradients.
    guess = exponent + math.floor(math.log2(graph.largest / peak)) - 1
    if guess <= exponent:
        return guess, gradients
    for highest in range(guess, exponent, -2):
        if (best := graph.gradients(highest)) is not None:
            return highest, best
    return exponent, gradients


def _lowest_safe(graph: _Graph, best: Gradients, allowed: torch.Tensor, highest: int) -> int:
    unsafe, safe = 0, highest
    while safe - unsafe > 1:
        middle = (safe + unsafe) // 2
        gradients = graph.gradients(middle)
        if gradients is not None and (_errors(gradients, best) <= allowed / 2).all():
            safe = middle
        else:
            unsafe = middle
    return safe
