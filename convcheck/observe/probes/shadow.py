"""The shadow step. It sees every operator, which can change a bit of training, so it has a rerun of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from convcheck.observe.graph import nodes_of
from convcheck.observe.listener import Backward, Update
from convcheck.observe.measure import norm, norms
from convcheck.observe.model import parameter_names
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.shadow.lost_changes import lost_changes
from convcheck.observe.shards import local_loss_factor, local_tensor
from convcheck.observe.tensors import is_plain
from convcheck.observe.wrapping import Probing, around
from convcheck.trace.shadow_events import LossInFp32, Shadowed
from convcheck.trace.watch import Watch

if TYPE_CHECKING:
    from convcheck.observe.shadow.mode import ShadowMode

_LEAST_GRADIENT = 0.01
"""Of the whole gradient's norm. A tensor with less may hold nothing but rounding, and its error counts against this."""
_MOST_IN_EVALUATION = 200_000
"""Operators. An evaluation that has more is shadowed in part, so that the rerun ends in time."""
_RANGE_SAMPLES = 20
"""About so many steps, evenly spaced, have the sizes of their fp16 values measured."""
_MOST_COSTS = 12
"""Places whose share of a step's loss gap is written to the trace."""


class ShadowStep(Probe):
    name = "shadow"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self._mode: ShadowMode | None = None
        self._step = 1
        self._last_step = max([*self.plan.shadow_steps, *self.plan.shadow_evaluations], default=0)
        """Of the local lane. The rerun goes on beyond it only for the fp32 lane."""
        self._losses: list[tuple[float, float | None]] = []
        """Of this step's backward passes: the real loss, and the fp32 lane's."""
        self._stepping: int | None = None
        """The optimizer whose gradients are final. A line search evaluates the loss again after that."""
        self._range_steps = range(watch.steps, 0, -max(round(watch.steps / _RANGE_SAMPLES), 1))
        self._trains_in: int | None = None
        """The process. A launcher or a DataLoader's worker must not write to the trace."""
        self._updates: dict[int, Update] = {}
        self._leaves: dict[str, torch.Tensor] = {}
        if self.plan.shadow_steps and self.is_possible(1):
            self._start()

    def _start(self) -> None:
        # Imported only now, since it is built on names that a release of torch may drop.
        from convcheck.observe.shadow.mode import ShadowMode

        # From the very start, since constants are often rounded as the model is built.
        mode = self._mode = ShadowMode(on_read=self._report)
        mode.__enter__()

        for name in ("tolist", "numpy", "__repr__"):

            @around(name, torch.Tensor)
            def read(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if not Probing.active and mode.sites.phase == "evaluation":
                    with self._apart():
                        mode.values.sinks.reach(tensor, "read")
                    self._report()
                return original(tensor, *args, **kwargs)

    def run_ends(self) -> None:
        self._report()

    @contextmanager
    def _apart(self) -> Iterator[None]:
        with self.running(self._step), torch.no_grad():
            yield

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if mode := self._mode:
            self._trains_in, self._step, mode.changes.step = os.getpid(), step, step
            self._report()
            # Weights are taken as they are, however they were cast, flattened or gathered.
            mode.values.forget(list(model.parameters()))
            mode.fp32_lane.forget(list(model.parameters()))
            # It may be an evaluation that has no no_grad. A backward will tell.
            evaluates = not model.training and step - 1 in self.plan.shadow_evaluations
            mode.sites.phase, mode.sites.modules = "evaluation" if evaluates else "forward", []
            self._carry(evaluates or step in self.plan.shadow_steps)
            mode.carries_fp32 = self._measures_gap(step)

    def module_entered(self, module: nn.Module) -> None:
        if mode := self._mode:
            mode.sites.modules.append(module)
            if mode.sites.phase in ("set-up", "after the step") and next(module.parameters(), None) is not None:
                mode.sites.phase = "evaluation"
            if mode.sites.phase == "evaluation" and mode.operators > _MOST_IN_EVALUATION:
                self._carry(False)
                mode.carries_fp32 = False

    def module_left(self) -> None:
        if self._mode:
            del self._mode.sites.modules[-1:]

    def backward_begins(self, backward: Backward) -> None:
        if (mode := self._mode) is None:
            return
        self._trains_in, mode.sites.phase = os.getpid(), "forward"
        self._carry(backward.step in self.plan.shadow_steps)
        if mode.carries_values:
            with self._apart():
                for root in filter(torch.is_tensor, backward.roots):
                    mode.values.sinks.reach(root, "loss")
                found = {id(x.variable): x.variable for x in nodes_of(backward.roots) if hasattr(x, "variable")}
                self._leaves = {name: found[key] for key, name in parameter_names().items() if key in found}
        if mode.carries_fp32:
            with self._apart():
                self._add_losses(mode, backward)
        mode.sites.phase = "backward"

    def _add_losses(self, mode: ShadowMode, backward: Backward) -> None:
        """They add up to the step's loss as the trace has it."""
        for root, seed in zip(backward.roots, backward.seeds, strict=False):
            if torch.is_tensor(root) and root.numel() == 1:
                mode.fp32_lane.attribution.settle(root)
                weight = 1.0 if seed is None else float(local_tensor(seed))
                weight *= local_loss_factor(root)
                shadow = mode.fp32_lane.shadow_of(local_tensor(root))
                self._losses.append(
                    (weight * float(local_tensor(root)), None if shadow is None else weight * float(shadow))
                )

    def backward_ends(self, backward: Backward) -> None:
        if (mode := self._mode) is None:
            return
        gradients, self._leaves = (
            {name: local_tensor(x.grad) for name, x in self._leaves.items() if x.grad is not None},
            {},
        )
        self._judge_gradients(mode, gradients)
        mode.sites.phase = "forward"
        mode.sites.forget_nodes()

    def _judge_gradients(self, mode: ShadowMode, gradients: dict[str, torch.Tensor]) -> None:
        with self._apart():
            least = _LEAST_GRADIENT * float(norm(norms(gradients).values))
            for name, gradient in gradients.items():
                mode.values.sinks.reach(gradient, "gradient", name, least)

    def update_begins(self, update: Update) -> None:
        if mode := self._mode:
            if mode.carries_values:  # again, since they may have been unscaled, clipped or reduced since backward
                given = {name: x.gradient for name, x in update.trained.items()}
                self._judge_gradients(mode, {name: x for name, x in given.items() if x is not None and is_plain(x)})
            self._updates[update.index] = update
            self._stepping, mode.carries_fp32 = update.index, False
            mode.sites.phase = "optimizer"
            held = {name: local_tensor(x.held) for name, x in update.trained.items() if is_plain(local_tensor(x.held))}
            mode.values.store.drop_all_but_constants()
            mode.values.forget(list(held.values()))
            mode.values.weights = {id(x.untyped_storage()): name for name, x in held.items()}

    def step_ends(self, step: int) -> None:
        if (mode := self._mode) is None:
            return
        self._report()
        with self._apart():
            for matmuls in mode.float8.taken(step):
                self.emit(matmuls)
            for peaks in mode.ranges.taken(step):
                self.emit(peaks)
        mode.ranges.is_on = mode.ranges.has_seen_fp16 and step + 1 in self._range_steps
        if mode.out_of_memory:
            self.give_up(step, "the shadow step ran out of memory")
        elif step in self.plan.shadow_steps:
            self.emit(Shadowed(step=step, operators=mode.operators, raised=sorted(mode.raised)))
        if step in self.plan.gap_steps and self._stepping is not None:
            self._report_loss_in_fp32(mode, step, self._stepping)
        self._losses, self._stepping = [], None
        mode.fp32_lane.end_step()
        mode.carries_fp32 = self._measures_gap(step + 1)
        if step == self._last_step:
            self._report_changes(mode)
        mode.follows_changes = step <= self._last_step
        self._step, mode.operators, mode.values.weights = step + 1, 0, {}
        mode.sites.phase, mode.sites.modules = "after the step", []
        mode.values.store.drop_all_but_constants()
        mode.changes.end_step(step)
        self._carry(step in self.plan.shadow_evaluations or step + 1 in self.plan.shadow_steps)

    def _measures_gap(self, step: int) -> bool:
        """What follows the first optimizer's update may be another optimizer's part of the step before."""
        return self._stepping is None and not {step - 1, step}.isdisjoint(self.plan.gap_steps)

    def _carry(self, carries: bool) -> None:
        assert self._mode is not None
        if self._mode.carries_values and not carries:
            self._mode.values.store.drop_all_but_constants()
        self._mode.carries_values = carries

    def _report(self) -> None:
        if self._mode and self._trains_in == os.getpid():
            with self._apart():
                for deviation in self._mode.values.sinks.taken(self._step):
                    self.emit(deviation)

    def _report_loss_in_fp32(self, mode: ShadowMode, step: int, optimizer: int) -> None:
        if all(in_fp32 is None for _, in_fp32 in self._losses):  # it never got as far as a loss
            return
        with self._apart():
            lane = mode.fp32_lane
            costs = sorted(lane.attribution.taken(), key=lambda x: -max(abs(x.gap), x.floor))
            event = LossInFp32(
                step=step,
                optimizer=optimizer,
                loss=sum(loss for loss, _ in self._losses),
                in_fp32=sum(loss if in_fp32 is None else in_fp32 for loss, in_fp32 in self._losses),
                floor=sum(x.floor for x in costs),
                costs=costs[:_MOST_COSTS],
                is_cross_entropy=lane.is_cross_entropy,
                restarts=sorted(lane.restarts),
                evicted=lane.was_evicted,
            )
            self.emit(event)

    def _report_changes(self, mode: ShadowMode) -> None:
        with self._apart():
            for change in lost_changes(mode.changes, mode.sites, list(self._updates.values())):
                self.emit(change)
