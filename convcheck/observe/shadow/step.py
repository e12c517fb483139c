"""The shadow step: trains as the program does, and keeps an fp32 *shadow* beside every low-precision value.

How it is called
    After a case's own run, the judge starts one more, with `ProbePlan.shadow_steps` set (`judge/probe_rerun.py`). The
    observer then calls `start_shadow_step`, which enters a dispatch mode before the program builds its model.
    `Shadows.run_operator` receives every operator from then on. `ShadowStep` follows the training loop, switches each
    part on in the planned steps, and writes the measurements to the trace (`trace/shadow_events.py`). The mode itself
    is slow, so it is paused for each forward pass, backward pass and update that no part measures.

How it works
    Each operator runs on the shadows of its inputs in fp32, and then on the real inputs. The program gets the real
    result, and the fp32 result becomes its shadow (`store.py`). Masks, indices and random draws always come from the
    real values, so a ReLU that flips is not counted as an error. There are two sets of shadows, called lanes:

        h = linear(x)           # bf16    local lane: restarts from the real h      fp32 lane: linear(x) in fp32
        y = (h * 1000).sin()    # bf16    both lanes: the same line in fp32, on their own shadow of h

    The local lane (`local_lane.py`) restarts at every matmul, because mixed precision is meant to round there. Any
    large error that remains was made outside matmuls, and is traced to the line that rounded: here, `h * 1000`.

    The fp32 lane (`fp32_lane.py`) runs through the whole forward and backward pass without restarting. The real loss
    minus its loss is the *loss gap*, which is what the format costs this model.

    Three more parts need no shadows. `lost_updates.py` finds updates to weights, optimizer state and averages that
    round away. `fp8_casts.py` measures underflow and saturation in casts to fp8. `fp16_peaks.py` finds the operators
    that come closest to fp16's largest value.

What it trades
    Both sides of the comparison share their weights and their batch, so runs cannot drift apart, and the
    program needs no fp32 path of its own. In return, a shadowed step takes several times as long as a plain one, the
    host waits for the GPU, and the run must be eager. That is why it runs in a disposable rerun, for only a few
    steps. Errors are norms over whole tensors, so one that hits few elements can go unnoticed. Custom kernels and
    collectives cannot be recomputed, and shadows restart after them.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from convcheck.observe.dispatch_mode import OperatorCall, OperatorMode
from convcheck.observe.graph import SiteMap, find_parameters, nodes_of
from convcheck.observe.listener import Backward, Update
from convcheck.observe.measure import norm, norms
from convcheck.observe.numerics.kernels import count_work_as
from convcheck.observe.numerics.memory import is_out_of_memory, without_nan_fill
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.recording.trained import OptimizerAdapter
from convcheck.observe.shadow.fp8_casts import Fp8Casts
from convcheck.observe.shadow.fp16_peaks import Fp16Peaks
from convcheck.observe.shadow.fp32_lane import Fp32Lane
from convcheck.observe.shadow.local_lane import LocalLane
from convcheck.observe.shadow.lost_updates import LostUpdates
from convcheck.observe.shadow.store import Finish, MemoryBudget
from convcheck.observe.shards import local_loss_factor, local_tensor
from convcheck.observe.tensors import is_plain
from convcheck.observe.wrapping import Probing, around
from convcheck.trace.shadow_events import Shadowed, ShadowEvent
from convcheck.trace.watch import Watch

_MIN_GRADIENT_SHARE = 0.01
"""A gradient below this share of the total norm may be pure rounding noise, so its error is relative to this share."""
_MAX_EVALUATION_OPERATORS = 200_000
"""A longer evaluation is shadowed only in part, so that the rerun ends in time."""
_PEAK_STEPS = 20
"""The largest fp16 values are measured in about this many evenly spaced steps."""


def start_shadow_step(watch: Watch, emit: Emit) -> list[Probe]:
    """Start the shadow step if this run is meant to have one, and return it as a listener."""
    if not watch.probes.shadow_steps:
        return []
    shadow_step = ShadowStep(watch, emit)
    if not shadow_step.is_supported(1):
        return []
    shadow_step.start()
    return [shadow_step]


class Shadows:
    """Holds the five parts of the shadow step, and passes each operator to those that are switched on.

    A part's `prepare(call)` runs before the real operator, which may overwrite its inputs. It returns a function that
    is called with the real result.
    """

    def __init__(self) -> None:
        self.sites, self.budget = SiteMap("set-up"), MemoryBudget()
        self.local_lane = LocalLane(self.sites, self.budget)
        self.fp32_lane = Fp32Lane(self.sites, self.budget)
        self.lost_updates = LostUpdates(self.sites)
        self.fp8_casts = Fp8Casts(self.sites)
        self.fp16_peaks = Fp16Peaks(self.sites)
        self.operator_count = 0
        """How many operators the local lane has shadowed since the last step ended."""
        self.failed_operators: set[str] = set()
        self.out_of_memory = self.has_cuda_graph = self.has_seen_fp8 = False

    @property
    def measures_updates(self) -> bool:
        """Whether any part needs the operators of an optimizer. Casts to fp8 are followed in every step."""
        return self.local_lane.is_on or self.lost_updates.is_on or self.has_seen_fp8

    @property
    def measures_passes(self) -> bool:
        """Whether any part needs the operators of a forward or backward pass."""
        return self.measures_updates or self.fp32_lane.is_on or self.fp16_peaks.is_on

    def run_operator(self, call: OperatorCall) -> Any:
        if call.is_captured:
            self.has_cuda_graph = True
            return call.run()
        if self.local_lane.is_on or self.fp32_lane.is_on or self.lost_updates.is_on:
            # Recomputing a whole list at once would hold fp32 copies of every parameter, outside the memory budget.
            return call.run_by_index(self._run_shadowed)
        if self.fp16_peaks.is_on or self.fp8_casts.applies_to(call):
            return self._run_shadowed(call)
        return call.run()

    def _run_shadowed(self, call: OperatorCall) -> Any:
        if self.out_of_memory:
            return call.run()
        finishes: list[Finish] = []
        finish_fp32_lane = fp8_dtype = None
        with self._contain_errors(call, self._drop_local_shadow):
            has_fp8 = self.fp8_casts.applies_to(call)
            needs_sites = self.local_lane.is_on or self.fp32_lane.is_on or self.fp16_peaks.is_on or has_fp8
            if needs_sites and self.sites.phase == "forward":
                self.sites.record_node(call.name)
            if self.fp16_peaks.applies_to(call):
                finishes.append(functools.partial(self.fp16_peaks.measure, call))
            if has_fp8:
                self.has_seen_fp8 = True
                fp8_dtype = self.fp8_casts.record_matmul(call)
                finishes.append(self.fp8_casts.prepare(call))
            if self.local_lane.is_on and self.local_lane.samples.applies_to(call):
                finishes.append(functools.partial(self.local_lane.samples.follow, call))
            if self.local_lane.applies_to(call):
                self.operator_count += 1
                finishes.append(self.local_lane.prepare(call))
            if self.lost_updates.is_on and self.sites.phase not in ("set-up", "backward"):
                finishes.append(self.lost_updates.prepare(call))
        if self.fp32_lane.is_on:
            with self._contain_errors(call, self.fp32_lane.restart_after):
                finish_fp32_lane = self.fp32_lane.prepare(call)

        with count_work_as(fp8_dtype) if fp8_dtype else nullcontext():
            result = call.run()

        if finishes:
            with self._contain_errors(call, self._drop_local_shadow):
                for finish in finishes:
                    finish(result)
        if finish_fp32_lane:
            with self._contain_errors(call, self.fp32_lane.restart_after):
                finish_fp32_lane(result)
        return result

    def _drop_local_shadow(self, call: OperatorCall) -> None:
        self.failed_operators.add(f"aten.{call.name}")
        self.local_lane.store.drop(call.written)

    @contextmanager
    def _contain_errors(self, call: OperatorCall, on_error: Callable[[OperatorCall], None]) -> Iterator[None]:
        """Suspend recording, and catch exceptions: an operator that has no fp32 kernel only loses its shadow."""
        with Probing():
            try:
                with without_nan_fill():
                    yield
            except Exception as error:
                self.out_of_memory |= is_out_of_memory(error)
                on_error(call)


class ShadowStep(Probe):
    """Follows the training loop, switches the parts on and off, and writes their measurements to the trace."""

    name = "shadow"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self._shadows = shadows = Shadows()
        self._sites, self._local_lane, self._fp32_lane = shadows.sites, shadows.local_lane, shadows.fp32_lane
        self._mode = OperatorMode(self._run_operator)
        self._may_pause_passes = not watch.interventions.keep_checkpointing
        """A checkpointed function must save the same tensors each time it runs, and the mode can change those."""
        self._has_trials = watch.interventions.search is not None
        """Whether each step runs other places in fp32, and so needs measurements of its own."""
        self._step = 1
        self._last_local_step = max([*self.plan.shadow_steps, *self.plan.shadow_evaluations])
        self._peak_steps = range(watch.steps, 0, -max(round(watch.steps / _PEAK_STEPS), 1))
        self._stepping_optimizer: int | None = None
        """The optimizer whose gradients are final. A line search evaluates the loss again after that point."""
        self._has_ended_fp32_lane = False
        """Whether the fp32 lane has ended the step early. Without modules, `step_ends` follows the next forward."""
        self._training_pid: int | None = None
        """Only the process that trains may write to the trace; a launcher or a DataLoader worker may not."""
        self._last_updates: dict[int, Update] = {}
        self._parameters: dict[str, torch.Tensor] = {}
        """The parameters that the running backward pass reaches."""

    def start(self) -> None:
        """Enter the dispatch mode for the rest of the process. Constants are often rounded as the model is built."""
        self._mode.__enter__()

        # These methods read a tensor's values without running an operator.
        for name in ("tolist", "numpy", "__repr__"):

            @around(name, torch.Tensor)
            def read(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if not Probing.active and self._sites.phase == "evaluation":
                    with self._measuring():
                        self._local_lane.sinks.measure(tensor, "read")
                    self._emit_deviations()
                return original(tensor, *args, **kwargs)

    def _run_operator(self, call: OperatorCall) -> Any:
        if self._has_ended_fp32_lane and _builds_graph(call):
            if not self._fp32_lane.is_on:  # the write that began the update has left a shadow on its weight
                self._fp32_lane.end_step()
            self._fp32_lane.is_on = self._step + 1 in self.plan.gap_steps
            if call.is_matmul:  # an update may read its weights with gradients enabled too, but has no matmul
                self._sites.phase = "forward"
        result = self._shadows.run_operator(call)
        if call.is_read and self._local_lane.is_on:  # the program may exit because of the value that it has read
            self._emit_deviations()
        return result

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        with self.isolated(self._step), torch.no_grad():
            yield

    def forward_begins(self, step: int, model: nn.Module) -> None:
        self._mode.resume("update")  # a line search evaluates the loss inside the update
        self._mode.resume("forward")  # the last forward pass may have raised
        self._training_pid = os.getpid()
        self._step = self._shadows.lost_updates.step = step
        self._emit_deviations()
        # Shadows start from the real weights, however those were cast, flattened or gathered.
        self._local_lane.store.drop(model.parameters())
        self._fp32_lane.drop(list(model.parameters()))
        # An evaluation without no_grad also arrives here. If a backward follows, it was training after all.
        is_planned_evaluation = not model.training and step - 1 in self.plan.shadow_evaluations
        self._sites.phase, self._sites.modules = "evaluation" if is_planned_evaluation else "forward", []
        self._local_lane.switch(is_planned_evaluation or step in self.plan.shadow_steps)
        self._fp32_lane.is_on = self._needs_fp32_lane(step)

    def module_entered(self, module: nn.Module) -> None:
        if Probing.active:
            return
        self._sites.enter_module(module)
        self._shadows.fp8_casts.called_modules.add(id(module))
        if self._sites.phase in ("set-up", "after the step") and next(module.parameters(), None) is not None:
            self._sites.phase = "evaluation"
        if self._sites.phase == "evaluation" and self._shadows.operator_count > _MAX_EVALUATION_OPERATORS:
            self._local_lane.switch(False)
            self._fp32_lane.is_on = False
        if len(self._sites.modules) == 1:
            self._pause_unless_measured("forward")

    def module_left(self) -> None:
        if Probing.active:
            return
        self._sites.leave_module()
        if not self._sites.modules:
            self._mode.resume("forward")

    def backward_begins(self, backward: Backward) -> None:
        self._training_pid, self._sites.phase = os.getpid(), "forward"
        self._local_lane.switch(backward.step in self.plan.shadow_steps)
        if self._local_lane.is_on:
            with self._measuring():
                for root in filter(torch.is_tensor, backward.roots):
                    self._local_lane.sinks.measure(root, "loss")
                self._parameters = find_parameters(nodes_of(backward.roots))
        if self._fp32_lane.is_on:
            with self._measuring():
                for root, seed in zip(backward.roots, backward.seeds, strict=False):
                    if torch.is_tensor(root) and root.numel() == 1:
                        weight = 1.0 if seed is None else float(local_tensor(seed))
                        self._fp32_lane.add_loss(root, weight * local_loss_factor(root))
        self._sites.phase = "backward"
        self._pause_unless_measured("backward")

    def backward_ends(self, backward: Backward) -> None:
        self._mode.resume("backward")
        parameters, self._parameters = self._parameters, {}
        self._measure_gradients({name: local_tensor(x.grad) for name, x in parameters.items() if x.grad is not None})
        self._sites.phase = "forward"
        self._sites.clear_nodes()

    def update_begins(self, update: Update) -> None:
        if self._local_lane.is_on:  # the gradients may have been unscaled, clipped or reduced since backward
            gradients = {name: x.gradient for name, x in update.trained.items()}
            self._measure_gradients({name: x for name, x in gradients.items() if x is not None and is_plain(x)})
        self._last_updates[update.index] = update
        self._stepping_optimizer, self._fp32_lane.is_on = update.index, False
        if isinstance(update.optimizer, OptimizerAdapter) and not update.modules:
            self._end_fp32_lane(update.step)
            self._step, self._has_ended_fp32_lane = update.step, True
        self._sites.phase = "optimizer"
        self._local_lane.begin_update({name: local_tensor(x.held) for name, x in update.trained.items()})
        self._shadows.lost_updates.is_on &= update.step <= self._last_local_step
        # A hand-written update is not one call, so it has no end at which the mode could safely resume.
        if not (self._shadows.measures_updates or isinstance(update.optimizer, OptimizerAdapter)):
            self._mode.pause("update")

    def step_ends(self, step: int) -> None:
        self._emit_step(step)
        self._mode.resume("update")
        if not self._has_ended_fp32_lane:
            self._end_fp32_lane(step)
        shadows, self._has_ended_fp32_lane = self._shadows, False
        self._step, self._stepping_optimizer, shadows.operator_count = step + 1, None, 0
        self._sites.phase, self._sites.modules = "after the step", []
        self._local_lane.end_step()
        if self._has_trials:
            self._local_lane.sinks.forget()
        self._local_lane.switch(step in self.plan.shadow_evaluations or step + 1 in self.plan.shadow_steps)
        self._fp32_lane.is_on = self._needs_fp32_lane(step + 1)
        shadows.lost_updates.end_step(step)
        shadows.lost_updates.is_on = step <= self._last_local_step
        shadows.fp16_peaks.is_on = shadows.fp16_peaks.has_found_fp16 and step + 1 in self._peak_steps

    def run_ends(self) -> None:
        self._emit_deviations()

    def _pause_unless_measured(self, call: str) -> None:
        if self._may_pause_passes and not self._shadows.measures_passes:
            self._mode.pause(call)

    def _end_fp32_lane(self, step: int) -> None:
        if step in self.plan.gap_steps and self._stepping_optimizer is not None:
            self._emit_all(self._fp32_lane.collect_events(step, self._stepping_optimizer))
        self._fp32_lane.end_step()

    def _needs_fp32_lane(self, step: int) -> bool:
        """Return True in each planned step and, if there are several optimizers, in the step after it.

        The step number advances when the first optimizer steps. In a GAN, the second optimizer's forward pass for a
        planned step therefore runs under the next number.
        """
        is_unfinished = step - 1 in self.plan.gap_steps and len(self._last_updates) > 1
        return self._stepping_optimizer is None and (step in self.plan.gap_steps or is_unfinished)

    def _measure_gradients(self, gradients: dict[str, torch.Tensor]) -> None:
        with self._measuring():
            min_norm = _MIN_GRADIENT_SHARE * float(norm(norms(gradients).values))
            for name, gradient in gradients.items():
                self._local_lane.sinks.measure(gradient, "gradient", name, min_norm)

    def _emit_deviations(self) -> None:
        if self._training_pid == os.getpid():
            self._emit_all(self._local_lane.sinks.take_events(self._step))

    def _emit_step(self, step: int) -> None:
        shadows = self._shadows
        self._emit_deviations()
        self._emit_all(shadows.fp8_casts.take_events(step))
        self._emit_all(shadows.fp16_peaks.take_events(step))
        if shadows.has_cuda_graph:
            shadows.has_cuda_graph = False
            self.give_up(step, "the operators in a CUDA graph cannot be compared with fp32", due=False)
        if shadows.out_of_memory:
            self.give_up(step, "the rerun that compares each operator with fp32 ran out of memory")
        elif step in self.plan.shadow_steps:
            self.emit(Shadowed(step=step, operators=shadows.operator_count, raised=sorted(shadows.failed_operators)))
        if step == self._last_local_step:
            self._emit_all(shadows.lost_updates.collect_events(list(self._last_updates.values())))

    def _emit_all(self, events: Iterator[ShadowEvent]) -> None:
        """Write the events. `events` is a generator, so its measurements also run with recording suspended."""
        with self._measuring():
            for event in events:
                self.emit(event)


def _builds_graph(call: OperatorCall) -> bool:
    """Return whether autograd records the operator. `p.data` runs `detach`, which it does not."""
    return torch.is_grad_enabled() and call.name != "detach" and any(x.requires_grad for x in call.inputs)
