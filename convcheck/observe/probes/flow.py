"""Sketches the values that flow through training, so that `judge/divergence/` can find where two runs first differ.

This probe runs only in a disposable rerun. At every step it sketches each parameter's weights, gradient and update. At
the plan's `flow_step` it adds the model's inputs, each module's output, and the result of every operator with its
source line and the results that it was computed from. No tensor is kept, and the host never waits within a step.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from convcheck.observe.dispatch_mode import OperatorCall, OperatorMode
from convcheck.observe.graph import Site, SiteMap, running_custom_backward, running_node
from convcheck.observe.listener import Backward, Update
from convcheck.observe.measure import later, norm
from convcheck.observe.objects import find_tensors
from convcheck.observe.phase import in_custom_function
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.recording.sketches import PROJECTION_PERIOD, find_input_tensors, sketch_direction
from convcheck.observe.shards import Part, local_tensor
from convcheck.observe.source import find_running_lines
from convcheck.observe.tensors import is_plain
from convcheck.observe.wrapping import Probing
from convcheck.trace.flow_events import Flow, Landmark, Result, Role, Sketch, Stage
from convcheck.trace.run_plan import RunPlan
from convcheck.trace.shadow_events import Place

_MOST_RESULTS, _MOST_BEFORE_FORWARD = 100_000, 20_000
"""These limit the trace to about 60 MB. Values after the limit are still compared, but get no source line."""
_MASKED = -1e4
"""A mask's constant is at most this. It would drown the other elements, and its exact value does not matter."""


class FlowProbe(Probe):
    name = "flow"

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        self._is_twin = run_plan.numerics.twin is not None
        """A twin only measures what rounding does to the landmarks."""
        self._has_begun = False
        self._limit = 0
        """The number of results at which recording pauses."""
        self._stage: Stage = "forward"
        self._micro_batch = 0
        self._sites = SiteMap()
        self._writers: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._views: Any = WeakIdKeyDictionary()
        self._results: list[tuple[Result, Site]] = []
        self._written = 0
        """The number of results that are already in the trace."""
        self._landmarks: list[tuple[Landmark, nn.Module | None]] = []
        self._weights: dict[str, Landmark] = {}
        if self.plan.flow_step == 1:  # the set-up belongs to the first step, since it computes weights and constants
            self._begin()

    def _begin(self) -> None:
        if not self._has_begun and self.is_supported(self.plan.flow_step or 0):
            self._has_begun, self._limit = True, _MOST_BEFORE_FORWARD
            OperatorMode(lambda call: call.run_by_index(self._run_operator), with_views=True).__enter__()

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._stage = "forward"
        if step == self.plan.flow_step:
            self._begin()
            self._limit = _MOST_RESULTS

    def module_entered(self, module: nn.Module) -> None:
        self._sites.enter_module(module)

    def module_left(self) -> None:
        self._sites.leave_module()

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not self._has_begun:
            return
        if not self._sites.modules:
            for x in find_input_tensors((args, kwargs)):
                self._landmarks.append((self._mark("input", "", x), module))
        # A single number is the loss or a term of it, which each program may share among micro-batches in its own way.
        if outputs := [x for x in find_tensors(output) if _is_readable(x) and x.numel() > 1]:
            self._landmarks.append((self._mark("output", "", outputs[0]), module))

    def backward_begins(self, backward: Backward) -> None:
        self._stage = "backward"
        if self._has_begun:
            self._limit = _MOST_RESULTS
            for root in filter(torch.is_tensor, backward.roots):
                loss = Landmark(role="loss", name="", sketch=None, producer=self._find_producer(local_tensor(root)))
                self._landmarks.append((loss, None))

    def backward_ends(self, backward: Backward) -> None:
        self._stage = "after backward"
        self._micro_batch += 1

    def update_begins(self, update: Update) -> None:
        if not self.plan.flow_step:
            return
        self._stage = "update"
        for name, x in reversed(update.trained.items()):  # backward reaches the last layer first
            self._weights[name] = self._mark("weights", name, x.value, x.part)
            if x.addend is None:
                gradient = torch.zeros_like(x.value) if x.gradient is None else x.gradient
                self._landmarks.append((self._mark("gradient", name, gradient, x.part), None))

    def update_ends(self, update: Update) -> None:
        for name, x in update.trained.items():
            if name in self._weights:
                change = self._mark("update", name, x.value, x.part)
                before, after = _projections(self._weights[name]), _projections(change)
                change.spacing = later(torch.linalg.vector_norm(before) * torch.finfo(x.value.dtype).eps)
                after.sub_(before)
                self._landmarks.append((change, None))

    def step_ends(self, step: int) -> None:
        if not self.plan.flow_step:
            return
        landmarks = [replace(x, name=self._name(module)) if module else x for x, module in self._landmarks]
        results = [replace(x, place=self._sites.to_place(site)) for x, site in self._results]
        with Probing():
            self.emit(Flow(step=step, landmarks=[*self._weights.values(), *landmarks], results=results))
        self._written += len(results)
        self._landmarks, self._weights, self._results = [], {}, []
        self._stage, self._micro_batch = "forward", 0
        if step + 1 == self.plan.flow_step:
            self._begin()

    def _name(self, module: nn.Module) -> str:
        return str(self._sites.to_place(Site(Place(operator="", phase="forward"), module)).module)

    def _mark(self, role: Role, name: str, x: torch.Tensor, part: Part | None = None) -> Landmark:
        with Probing():
            sketch = _sketch(x, part, may_be_masked=role in ("input", "output"))
        return Landmark(
            role=role,
            name=name,
            sketch=sketch,
            producer=self._find_producer(x),
            micro_batch=self._micro_batch,
            part=part.name if part else None,
        )

    def _find_producer(self, x: torch.Tensor) -> int | None:
        """Return the latest result that wrote to the tensor's memory, or that selected this view of it."""
        if not _is_readable(x):
            return None
        known = (self._writers.get(x.untyped_storage()), self._views.get(x))
        return max((at for at in known if at is not None), default=None)

    def _run_operator(self, call: OperatorCall) -> Any:
        if self._is_twin or call.is_allocation or call.is_captured:
            return call.run()
        if self._written + len(self._results) >= self._limit:
            self._writers.clear()  # an operator that is not recorded may overwrite any of them
            self._views.clear()
            return call.run()
        in_backward = running_node() is not None
        self._sites.phase = "backward" if in_backward else "forward"
        self._sites.record_node(call.name)
        inputs = sorted({at for x in call.inputs if (at := self._find_producer(x)) is not None})
        tracked = None
        if self._stage == "forward" and not (in_backward or call.is_view or in_custom_function()):
            tracked = sum(x.requires_grad for x in call.inputs) if torch.is_grad_enabled() else 0
        returned = call.run()
        for x in filter(_is_readable, call.outputs(returned)):
            index = self._written + len(self._results)
            if not call.is_view:
                self._writers[x.untyped_storage()] = index
            elif _is_new_value(call, x):
                self._views[x] = index
            else:
                self._views[x] = max(inputs, default=None)
                continue
            with Probing():
                sketch = None if call.is_collective else _sketch(x, may_be_masked=self._stage == "forward")
            site = self._sites.current_site(call.name)
            result = Result(
                place=site.place,
                stage="recomputation" if self._stage == "backward" and self._sites.modules else self._stage,
                sketch=sketch,
                inputs=inputs,
                micro_batch=self._micro_batch,
                is_coarse=x.is_floating_point() and x.element_size() < 4,
                tracked=tracked,
                function=None if self._sites.modules else running_custom_backward(),
            )
            self._results.append((result, site))
        return returned


def _projections(landmark: Landmark) -> Any:
    """Return the projections, which are still a tensor until the event is written."""
    assert landmark.sketch is not None
    return landmark.sketch.projections


def _is_readable(x: torch.Tensor) -> bool:
    return is_plain(x) and not x.is_quantized


def _is_new_value(call: OperatorCall, view: torch.Tensor) -> bool:
    """Whether a view is worth a result of its own: a detach, a slice, or a transpose of anything but weights."""
    base = call.inputs[0]
    if running_node() and not find_running_lines(within_backward=True)[0]:  # torch's own derivatives are right
        return False
    if call.name == "detach":
        return base.requires_grad and torch.is_grad_enabled()
    if view.numel() != base.numel():
        return view.numel() < base.numel()
    return view.stride() != base.stride() and not view.is_contiguous() and not isinstance(base, nn.Parameter)


@torch.no_grad()
def _sketch(x: torch.Tensor, part: Part | None = None, may_be_masked: bool = False) -> Sketch:
    dense = (x.to_dense() if x.is_sparse else x).detach().as_subclass(torch.Tensor)
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)
    rows = []
    for chunk in [flat] if part else flat.split(PROJECTION_PERIOD):  # to avoid copies as large as a model's logits
        values = chunk.float().nan_to_num(nan=0, posinf=1, neginf=-1)
        if may_be_masked:
            values.masked_fill_(values <= _MASKED, -1)
        size = norm(values)
        projections = sketch_direction(values, part) * size
        rows.append(torch.cat([torch.stack([values.sum(), values.abs_().sum(), size**2]), projections]))
    total = functools.reduce(torch.add, rows)
    return Sketch(elements=len(flat), sums=later(total[:3]), projections=later(total[3:]))
