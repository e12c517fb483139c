"""Measures how much of each gradient is lost to fp16 underflow, and finds the range of safe loss scales.

The probe runs backward again on the same graph at other loss scales. Multiplying by a power of two changes no rounding,
so any difference between two such scales was lost to underflow. A scale is written here as an exponent: the scale in
use, which may be unknown, times 2^exponent.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn

from convcheck.core.formats import SCALED, Format
from convcheck.observe.graph import find_parameters, nodes_of
from convcheck.observe.listener import Backward
from convcheck.observe.measure import norm, sample_evenly, stack_on_one_device
from convcheck.observe.probes.base import NeedsRerun, Probe
from convcheck.observe.shards import communicates_in_backward
from convcheck.observe.tensors import is_plain, map_tensors, whole_storage
from convcheck.trace.events import Headroom
from convcheck.trace.run_plan import UNDERFLOW_LIMIT, UNDERFLOW_OVER_ROUNDING

Gradients = list[torch.Tensor]

_MAX_ELEMENTS = 2**23
"""Three sets of gradients are kept at once, so those of a model with more parameters than this are sampled."""
_MIN_SAMPLE_SIZE = 2**17


class HeadroomProbe(Probe):
    name = "headroom"
    _has_tensor_hooks = False
    _is_sharded = False
    _is_in_extra_backward = False
    _forward_had_fp16 = False

    def tensor_hooked(self, tensor: torch.Tensor) -> None:
        self._has_tensor_hooks |= tensor.grad_fn is not None

    def module_entered(self, module: nn.Module) -> None:
        self._is_sharded = self._is_sharded or (bool(self.due_steps) and communicates_in_backward(module))
        if self._is_in_extra_backward and not self.disposable:
            raise NeedsRerun("with activation checkpointing, an extra backward pass would run modules again")

    def backward_begins(self, backward: Backward) -> None:
        number_format = _find_scaled_format(backward)
        self._forward_had_fp16 = number_format is not None
        if number_format and self._is_sharded and self.is_due(backward.step):
            # Each rank would search for its own scale, so the ranks would run different numbers of collectives.
            self.give_up(backward.step, "an extra backward pass of a sharded model would run collectives", due=False)
        elif number_format and backward.pending.backwards == 1 and self.is_due(backward.step):
            with self.isolated(backward.step):
                self._probe(backward, number_format)
        self._has_tensor_hooks = False

    def backward_ends(self, backward: Backward) -> None:
        # Compiled and checkpointed code runs its forward without grad mode, so its dtypes are known only now.
        if not self._forward_had_fp16 and _find_scaled_format(backward) and self.is_due(backward.step):
            self.give_up(backward.step, "the model is compiled or checkpointed", rerun=True)

    def _probe(self, backward: Backward, number_format: Format) -> None:
        if self._has_tensor_hooks and not self.disposable:
            raise NeedsRerun("an extra backward pass would call the program's gradient hooks again")
        graph = _Graph(backward.roots, backward.seeds, number_format)
        if not graph.may_underflow():  # as with the loss of SAC's temperature, so wait for another optimizer's loss
            return
        if graph.runs_custom_code() and not self.disposable:
            raise NeedsRerun("backward runs compiled code, a custom autograd function or a hook")
        self._is_in_extra_backward = True
        try:
            if graph.runs_custom_code() and not graph.is_repeatable():
                self.give_up(backward.step, "two backward passes at the same loss scale gave different gradients")
                return
            headroom = measure(backward.step, graph)
        finally:
            self._is_in_extra_backward = False
        self.emit(headroom)
        self.mark_done(backward.step)
        if headroom.overflows and headroom.highest is not None:
            # A dynamic scale halves at each overflow. The scale that it settles on must be probed too.
            self.schedule(backward.step + max(-headroom.highest, 1))
        elif headroom.overflows:
            # No scale helps, which may be due to this batch alone. Doubling bounds the cost if every step is like it.
            self.schedule(2 * backward.step)


def _find_scaled_format(backward: Backward) -> Format | None:
    """Return the format that needs loss scaling, if any matmul of this step has run in one."""
    return next((scaled for dtype, scaled in SCALED.items() if backward.pending.compute.get(dtype)), None)


class _Graph:
    """The autograd graph of one loss, whose backward can be run at any scale without touching `.grad`."""

    def __init__(self, roots: list[torch.Tensor], seeds: list[Any], number_format: Format) -> None:
        self.largest_value, self._dtype = number_format.largest or math.inf, getattr(torch, number_format.dtype)
        self._roots = roots
        self._seeds = [torch.ones_like(x) if seed is None else seed for x, seed in zip(roots, seeds, strict=True)]
        self._nodes = nodes_of(roots)
        self._custom_nodes = [x for x in self._nodes if isinstance(x, torch.autograd.function.BackwardCFunction)]
        self._injected: dict[int, torch.Tensor] = {}

    @cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        return find_parameters(self._nodes)

    @cached_property
    def _stride(self) -> int:
        return math.ceil(sum(x.numel() for x in self.parameters.values()) / _MAX_ELEMENTS) or 1

    def may_underflow(self) -> bool:
        """Return whether a parameter's gradient may pass through the format. A custom function hides its dtypes."""
        dtypes = {x.dtype for node in self._nodes for x in node._input_metadata}
        return bool((self._dtype in dtypes or self._custom_nodes) and self.parameters)

    def runs_custom_code(self) -> bool:
        return bool(self._custom_nodes) or any(x._backward_hooks for x in self.parameters.values())

    def is_repeatable(self) -> bool:
        """Return whether two backward passes agree. Non-deterministic kernels differ by much less than the limit."""
        first, second = self.gradients(0), self.gradients(0)
        if first is None or second is None:
            return first is second
        # All gradients count as one vector, because a tensor whose true gradient is zero holds only noise.
        difference = norm(stack_on_one_device([norm(x - y) for x, y in zip(first, second, strict=True)]))
        return bool(difference <= UNDERFLOW_LIMIT * norm(stack_on_one_device([norm(x) for x in first])))

    def gradients(self, exponent: float) -> Gradients | None:
        """Run backward at 2^exponent times the scale, and return the gradients divided by that, or None on overflow."""
        factor = 2.0**exponent
        scaled = self._backward(factor)
        if not stack_on_one_device([x.sum(dtype=torch.float32) for x in scaled]).isfinite().all():
            return None
        gradients = [self._sample(x) / factor for x in scaled]
        for index, injected in self._injected.items():  # an injected gradient was never scaled, so undo its division
            gradients[index] = gradients[index] + injected * (1 - 1 / factor)
        return gradients

    def gradients_and_peak(self, exponent: float) -> tuple[Gradients | None, float]:
        """Return `gradients(exponent)` and the largest half-precision magnitude anywhere in that backward pass."""
        peaks: list[torch.Tensor] = []

        def record_peaks(gradients: Any, _: Any) -> None:
            in_half = [x for x in gradients if x is not None and x.dtype == self._dtype and x.numel()]
            peaks.extend(torch.stack(x.to_dense().aminmax()).abs().max().float() for x in in_half)

        hooks = [node.register_hook(record_peaks) for node in self._nodes if not hasattr(node, "variable")]
        try:
            return self.gradients(exponent), float(stack_on_one_device(peaks).max()) if peaks else 0.0
        finally:
            for hook in hooks:
                hook.remove()

    def measure_injected(self) -> bool:
        """Run backward at scale 0 to find gradients that do not depend on the scale, and return whether any exist.

        A mixture of experts may inject its auxiliary loss in backward. From now on, `gradients` corrects for that.
        """
        gradients = self._backward(0.0)
        sizes = stack_on_one_device([norm(x) for x in gradients]).tolist()
        self._injected = {i: self._sample(gradients[i]) for i, size in enumerate(sizes) if 0 < size < math.inf}
        return bool(self._injected)

    def _backward(self, factor: float) -> tuple[torch.Tensor, ...]:
        parameters, seeds = list(self.parameters.values()), [seed * factor for seed in self._seeds]
        with ExitStack() as stack:
            for node in self._custom_nodes:
                stack.enter_context(_preserving_saved_tensors(node))
            return torch.autograd.grad(self._roots, parameters, seeds, retain_graph=True, materialize_grads=True)

    def _sample(self, gradient: torch.Tensor) -> torch.Tensor:
        return sample_evenly(gradient.to_dense(), max(gradient.numel() // self._stride, _MIN_SAMPLE_SIZE)).float()


@contextmanager
def _preserving_saved_tensors(node: Any) -> Iterator[None]:
    """Undo what the backward of a custom autograd function writes to the tensors that its forward saved.

    Liger's kernels store gradients there through raw pointers, which autograd does not notice. Every later backward
    pass, including the program's own, would read those gradients as activations.
    """
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def save(_: Any) -> None:
        # Unlike `saved_tensors`, this does not make activation checkpointing recompute anything.
        saved = [getattr(x, "data", None) for x in node._raw_saved_tensors]
        storages = [whole_storage(x.data) for x in [*saved, *vars(node).values()] if x is not None and is_plain(x)]
        copies[:] = [(x, x.clone()) for x in storages]

    def restore(gradients: Any, _: Any) -> Any:
        gradients = map_tensors(torch.clone, gradients)  # they may be the overwritten tensors themselves
        while copies:
            storage, values = copies.pop()
            storage.copy_(values)
        return gradients

    with node.register_prehook(save), node.register_hook(restore):
        yield


def measure(step: int, graph: _Graph) -> Headroom:
    """Compare the gradients at the scale in use with those at the highest safe scale, which underflow the least."""
    actual, peak = graph.gradients_and_peak(0)
    headroom = Headroom(step=step, overflows=actual is None, highest=None, lowest=None, tensors={})
    if (safe := _find_highest_safe_scale(graph, actual, peak)) is None:
        return headroom
    highest, best = safe
    headroom.highest = highest
    if actual is None or highest <= 0:
        return headroom

    lost = _relative_errors(actual, best)
    if lost.max() > UNDERFLOW_LIMIT and graph.measure_injected():
        best = graph.gradients(highest) or best
        lost = _relative_errors(actual, best)
    rounding = torch.zeros_like(lost)
    if lost.max() > UNDERFLOW_LIMIT:
        # A scale that is not a power of two rounds differently, which shows the effect of rounding alone. That also
        # exempts tensors whose true gradient is zero, since they hold only rounding error.
        rounding = _relative_errors(graph.gradients(highest - 0.4) or best, best)
        allowed = (UNDERFLOW_OVER_ROUNDING * rounding).clamp_min(UNDERFLOW_LIMIT)
        if (lost > allowed).any():
            headroom.lowest = _find_lowest_safe_scale(graph, best, allowed, highest)
    headroom.tensors = dict(zip(graph.parameters, torch.stack([lost, rounding], 1).tolist(), strict=True))
    return headroom


def _relative_errors(gradients: Gradients, best: Gradients) -> torch.Tensor:
    return stack_on_one_device([norm(x - y) / norm(y).clamp_min(1e-30) for x, y in zip(gradients, best, strict=True)])


def _find_highest_safe_scale(graph: _Graph, gradients: Gradients | None, peak: float) -> tuple[int, Gradients] | None:
    """Return the highest safe exponent and its gradients. `gradients` and `peak` were measured at exponent 0."""
    exponent = 0
    for _ in range(4):  # find a scale at which nothing overflows and not everything underflows
        if gradients is not None and peak > 0:
            break
        exponent += -10 if gradients is None else 10
        gradients, peak = graph.gradients_and_peak(exponent)
    if gradients is None or not 0 < peak < math.inf:
        return None
    # A factor of two is left as a margin, because other batches have larger gradients.
    estimate = exponent + math.floor(math.log2(graph.largest_value / peak)) - 1
    if estimate <= exponent:
        return estimate, gradients
    for highest in range(estimate, exponent, -2):
        if (best := graph.gradients(highest)) is not None:
            return highest, best
    return exponent, gradients


def _find_lowest_safe_scale(graph: _Graph, best: Gradients, allowed: torch.Tensor, highest: int) -> int:
    """Bisect for the lowest exponent at which every gradient loses at most half of what is allowed."""
    unsafe, safe = 0, highest
    while safe - unsafe > 1:
        middle = (safe + unsafe) // 2
        gradients = graph.gradients(middle)
        if gradients is not None and (_relative_errors(gradients, best) <= allowed / 2).all():
            safe = middle
        else:
            unsafe = middle
    return safe
