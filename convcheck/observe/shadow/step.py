"""The shadow step: trains as the program does, and keeps an fp32 *shadow* beside every low-precision value.

How it is called
    The observer calls `start_shadow_step` before the program builds its model. `ShadowStep` follows the training loop,
    asks a `Schedule` (`schedule.py`) which parts to run in each step, and writes the measurements to the trace
    (`trace/shadow_events.py`). While any part is on, a dispatch mode passes each operator to `Shadows.run_operator`.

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
    host waits for the GPU, and the code must be eager. A compiled program is therefore shadowed in a rerun
    (`judge/probe_rerun.py`). Errors are norms over whole tensors, so one that hits few elements can go unnoticed.
    Custom kernels and collectives cannot be recomputed, and shadows restart after them.

    Only the first evaluation of each kind is shadowed, so a count that stalls once accuracy has risen is seen only if
    it is logged. A mask or bias that is added inside an attention kernel is not judged, and the flips of a full sort
    are not counted. The fp32 lane uses the real values of half-precision weights, of tensors from before the last
    update, and of constants from set-up.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from convcheck.observe import private
from convcheck.observe.dispatch_mode import OperatorCall, OperatorMode
from convcheck.observe.graph import SiteMap, find_parameters, nodes_of
from convcheck.observe.listener import Backward, Listener, Update
from convcheck.observe.measure import norm, norms
from convcheck.observe.numerics.kernels import count_work_as
from convcheck.observe.numerics.memory import is_out_of_memory, without_nan_fill
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.recording.environment import count_compiled_graphs
from convcheck.observe.recording.trained import OptimizerAdapter
from convcheck.observe.shadow.fp8_casts import Fp8Casts
from convcheck.observe.shadow.fp16_peaks import Fp16Peaks
from convcheck.observe.shadow.fp32_lane import Fp32Lane
from convcheck.observe.shadow.local_lane import LocalLane
from convcheck.observe.shadow.lost_updates import LostUpdates
from convcheck.observe.shadow.schedule import CaseSchedule, Parts, Schedule
from convcheck.observe.shadow.store import Finish, MemoryBudget
from convcheck.observe.shards import local_loss_factor, local_tensor
from convcheck.observe.tensors import is_plain
from convcheck.observe.wrapping import Probing, around, raise_if_from_signal_handler
from convcheck.trace.run_plan import RunPlan
from convcheck.trace.shadow_events import Shadowed, ShadowEvent

_MIN_GRADIENT_SHARE = 0.01
"""A gradient below this share of the total norm may be pure rounding noise, so its error is relative to this share."""
_MAX_EVALUATION_OPERATORS = 200_000
"""A longer evaluation is shadowed only in part, so that the run ends in time."""
_COMPILED = "compiled code hides its operators"


def start_shadow_step(run_plan: RunPlan, emit: Emit) -> list[Listener]:
    """Start the shadow step if this run is meant to have one, and return its listeners."""
    plan = run_plan.probes
    if not plan.shadow and not plan.shadow_steps:
        return []
    schedule = CaseSchedule(plan.shadow) if plan.shadow else Schedule(plan)
    shadow_step = ShadowStep(run_plan, emit, schedule)
    shadow_step.start()
    return [schedule, shadow_step]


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
        self.out_of_memory = self.has_cuda_graph = False

    @property
    def is_on(self) -> bool:
        return self.local_lane.is_on or self.fp32_lane.is_on or self.lost_updates.is_on or self.fp16_peaks.is_on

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
                raise_if_from_signal_handler(error)
                self.out_of_memory |= is_out_of_memory(error)
                on_error(call)


class ShadowStep(Probe):
    """Follows the training loop, switches the parts on and off, and writes their measurements to the trace."""

    name = "shadow"

    def __init__(self, run_plan: RunPlan, emit: Emit, schedule: Schedule) -> None:
        super().__init__(run_plan, emit)
        self._schedule = schedule
        self._shadows = shadows = Shadows()
        self._sites, self._local_lane, self._fp32_lane = shadows.sites, shadows.local_lane, shadows.fp32_lane
        self._mode: OperatorMode | None = None
        self._parts: dict[int, Parts] = {}
        """What the schedule chose for the latest steps."""
        self._has_ended = False
        self._obstacle: tuple[str, bool] | None = None
        """Why the shadow step has ended, and whether an eager rerun would help, until that is in the trace."""
        self._intercepts_reads = False
        self._has_trials = run_plan.interventions.search is not None
        """Whether each step runs other places in fp32, and so needs measurements of its own."""
        self._step = 1
        self._stepping_optimizer: int | None = None
        """The optimizer whose gradients are final. A line search evaluates the loss again after that point."""
        self._has_ended_fp32_lane = False
        """Whether the fp32 lane has ended the step early. Without modules, `step_ends` follows the next forward."""
        self._has_no_modules = False
        self._training_pid: int | None = None
        """Only the process that trains may write to the trace; a launcher or a DataLoader worker may not."""
        self._last_updates: dict[int, Update] = {}
        self._parameters: dict[str, torch.Tensor] = {}
        """The parameters that the running backward pass reaches."""

    def start(self) -> None:
        """Enter the dispatch mode now, because constants are often rounded as the model is built."""
        if reason := private.explain_missing(self.name):
            self._end(reason, rerun=False)
            return
        self._mode = OperatorMode(self.run_operator)
        self._switch_mode()

        @around("eval", nn.Module)
        def set_eval_mode(original: Any, module: nn.Module) -> Any:
            result = original(module)
            if self._sites.phase == "after the step" and not Probing.active:  # the batch may be cast before any module
                self._shadow_evaluation_if_due(self._step - 1, module)
            return result

    def _switch_mode(self) -> None:
        """The mode slows every operator down, so it is entered only while a part needs it."""
        if self._mode and not Probing.active:
            is_needed = self._shadows.is_on or self._parts_of(self._step).fp8_casts or self._has_no_modules
            self._mode.switch(is_needed and not self._has_ended)

    def _parts_of(self, step: int) -> Parts:
        if step not in self._parts:
            self._parts[step] = self._schedule.parts(step)
            self._parts.pop(step - 3, None)
        return Parts() if self._has_ended else self._parts[step]

    def _end(self, reason: str, rerun: bool) -> None:
        """Stop measuring. The reason is written when the step ends, since the process may not know its rank yet."""
        if not self._has_ended:
            self._has_ended, self._obstacle = True, (reason, rerun)
            self._local_lane.switch(False)
            self._fp32_lane.is_on = self._shadows.lost_updates.is_on = self._shadows.fp16_peaks.is_on = False
            self._switch_mode()

    def _leave_to_rerun(self, reason: str) -> None:
        if self._mode and not self.disposable:
            self._end(reason, rerun=True)

    def compile_requested(self, compile_: Callable[..., Any]) -> None:
        self._leave_to_rerun(_COMPILED)

    def _shadow_evaluation_if_due(self, after_step: int, module: nn.Module) -> bool:
        if self._has_ended or not self._schedule.shadows_evaluation(after_step, module):
            return False
        self._local_lane.switch(self._shadows.operator_count <= _MAX_EVALUATION_OPERATORS)
        self._switch_mode()
        return True

    def _intercept_reads(self) -> None:
        self._intercepts_reads = True
        # These methods read a tensor's values without running an operator.
        for name in ("tolist", "numpy", "__repr__"):

            @around(name, torch.Tensor)
            def read(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if not Probing.active and self._sites.phase == "evaluation":
                    with self._measuring():
                        self._local_lane.sinks.measure(tensor, "read")
                    self._emit_deviations()
                return original(tensor, *args, **kwargs)

    def run_operator(self, call: OperatorCall) -> Any:
        if self._has_ended_fp32_lane and _builds_graph(call):
            if not self._fp32_lane.is_on:  # the write that began the update has left a shadow on its weight
                self._fp32_lane.end_step()
            self._fp32_lane.is_on = not self._has_ended and self._schedule.parts(self._step + 1).fp32_lane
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
        self._training_pid = os.getpid()
        self._step = self._shadows.lost_updates.step = step
        self._emit_deviations()
        # An evaluation without no_grad also arrives here. If a backward follows, it was training after all.
        is_evaluation = not model.training and self._shadow_evaluation_if_due(step - 1, model)
        self._sites.phase, self._sites.modules = "evaluation" if is_evaluation else "forward", []
        self._local_lane.switch(is_evaluation or self._parts_of(step).local_lane)
        self._fp32_lane.is_on = self._needs_fp32_lane(step)
        if self._local_lane.is_on or self._fp32_lane.is_on:
            # Shadows start from the real weights, however those were cast, flattened or gathered.
            self._local_lane.store.drop(model.parameters())
            self._fp32_lane.drop(list(model.parameters()))
        self._switch_mode()

    def module_entered(self, module: nn.Module) -> None:
        # Activation checkpointing stops a recomputation with an exception, so its modules are never seen to return.
        if Probing.active or self._sites.phase == "backward":
            return
        self._sites.enter_module(module)
        self._shadows.fp8_casts.called_modules.add(id(module))
        if self._sites.phase in ("set-up", "after the step") and next(module.parameters(), None) is not None:
            self._sites.phase = "evaluation"
        if self._sites.phase != "evaluation":
            return
        is_shadowed = self._shadow_evaluation_if_due(self._step - 1, module)
        if is_shadowed and self._mode and not self._intercepts_reads:
            self._intercept_reads()
        if self._shadows.operator_count > _MAX_EVALUATION_OPERATORS:
            self._local_lane.switch(False)
            self._fp32_lane.is_on = False

    def module_left(self) -> None:
        if not Probing.active:
            self._sites.leave_module()

    def backward_begins(self, backward: Backward) -> None:
        self._training_pid, self._sites.phase = os.getpid(), "forward"
        self._local_lane.switch(self._parts_of(backward.step).local_lane)
        nodes = nodes_of(backward.roots) if self._local_lane.is_on else []
        if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
            self._leave_to_rerun("reentrant checkpointing keeps its forward pass out of the autograd graph")
        if self._local_lane.is_on:
            with self._measuring():
                for root in filter(torch.is_tensor, backward.roots):
                    self._local_lane.sinks.measure(root, "loss")
                self._parameters = find_parameters(nodes)
        if self._fp32_lane.is_on:
            with self._measuring():
                for root, seed in zip(backward.roots, backward.seeds, strict=False):
                    if torch.is_tensor(root) and root.numel() == 1:
                        weight = 1.0 if seed is None else float(local_tensor(seed))
                        self._fp32_lane.add_loss(root, weight * local_loss_factor(root))
        self._sites.phase = "backward"

    def backward_ends(self, backward: Backward) -> None:
        parameters, self._parameters = self._parameters, {}
        if gradients := {name: local_tensor(x.grad) for name, x in parameters.items() if x.grad is not None}:
            self._measure_gradients(gradients)
        self._sites.phase = "forward"
        self._sites.clear_nodes()

    def update_begins(self, update: Update) -> None:
        if self._local_lane.is_on:  # the gradients may have been unscaled, clipped or reduced since backward
            gradients = {name: x.gradient for name, x in update.trained.items()}
            self._measure_gradients({name: x for name, x in gradients.items() if x is not None and is_plain(x)})
        self._last_updates[update.index] = update
        self._stepping_optimizer = update.index
        self._fp32_lane.begin_update()
        if isinstance(update.optimizer, OptimizerAdapter) and not update.modules:
            self._end_fp32_lane(update.step)
            self._step, self._has_ended_fp32_lane, self._has_no_modules = update.step, True, True
        self._sites.phase = "optimizer"
        if self._local_lane.is_on:
            self._local_lane.begin_update({name: local_tensor(x.held) for name, x in update.trained.items()})
        self._shadows.lost_updates.is_on &= self._parts_of(update.step).lost_updates
        self._shadows.fp16_peaks.is_on = False
        if not isinstance(update.optimizer, OptimizerAdapter):  # a hand-written update begins inside an operator
            self._switch_mode()

    def step_ends(self, step: int) -> None:
        if not self._has_ended_fp32_lane:
            self._end_fp32_lane(step)
        self._emit_step(step)
        shadows, self._has_ended_fp32_lane = self._shadows, False
        self._step, self._stepping_optimizer, shadows.operator_count = step + 1, None, 0
        self._sites.phase, self._sites.modules = "after the step", []
        self._local_lane.end_step()
        if self._has_trials:
            self._local_lane.sinks.forget()
        finished, parts = self._parts_of(step), self._parts_of(step + 1)
        self._local_lane.switch(parts.local_lane)
        self._fp32_lane.is_on = self._needs_fp32_lane(step + 1)
        shadows.lost_updates.end_step(step)
        # Another optimizer may still have to take this step. After step 1, their number is not known.
        may_be_unfinished = step == 1 or len(self._last_updates) > 1
        shadows.lost_updates.is_on = parts.lost_updates or (finished.lost_updates and may_be_unfinished)
        shadows.fp16_peaks.is_on = parts.fp16_peaks
        self._switch_mode()

    def run_ends(self) -> None:
        self._emit_deviations()
        if self._last_updates and self._training_pid == os.getpid() and self._parts_of(self._step).lost_updates:
            self._emit_lost_updates()  # the program has finished before the last step

    def _end_fp32_lane(self, step: int) -> None:
        if self._parts_of(step).fp32_lane and self._stepping_optimizer is not None:
            self._emit_all(self._fp32_lane.collect_events(step, self._stepping_optimizer))
        self._fp32_lane.end_step()
        self._fp32_lane.measures_floor = not self._schedule.parts(step + 1).skips_floor

    def _needs_fp32_lane(self, step: int) -> bool:
        """Return True in each planned step and, if there are several optimizers, in the step after it.

        The step number advances when the first optimizer steps. In a GAN, the second optimizer's forward pass for a
        planned step therefore runs under the next number.
        """
        is_unfinished = len(self._last_updates) > 1 and self._parts_of(step - 1).fp32_lane
        return self._stepping_optimizer is None and (self._parts_of(step).fp32_lane or is_unfinished)

    def _measure_gradients(self, gradients: dict[str, torch.Tensor]) -> None:
        with self._measuring():
            min_norm = _MIN_GRADIENT_SHARE * float(norm(norms(gradients).values))
            for name, gradient in gradients.items():
                self._local_lane.sinks.measure(gradient, "gradient", name, min_norm)

    def _emit_deviations(self) -> None:
        if self._training_pid == os.getpid() and self._local_lane.sinks.has_events:
            self._emit_all(self._local_lane.sinks.take_events(self._step))

    def _emit_step(self, step: int) -> None:
        shadows = self._shadows
        self._emit_deviations()
        if self._parts_of(step) != Parts():
            self._emit_all(shadows.fp8_casts.take_events(step))
            self._emit_all(shadows.fp16_peaks.take_events(step))
        if shadows.has_cuda_graph:
            shadows.has_cuda_graph, reason = False, "the operators in a CUDA graph cannot be compared with fp32"
            self._leave_to_rerun(reason)
            if not self._has_ended:
                self.give_up(step, reason, due=False)
        if shadows.out_of_memory:
            self._end("comparing each operator with fp32 ran out of memory", rerun=False)
        if self._obstacle:
            self.give_up(step, *self._obstacle)
            self._obstacle = None
        if self._parts_of(step).local_lane:
            self.emit(Shadowed(step=step, operators=shadows.operator_count, raised=sorted(shadows.failed_operators)))
        if self._parts_of(step).lost_updates and not self._parts_of(step + 1).lost_updates:
            self._emit_lost_updates()

    def _emit_lost_updates(self) -> None:
        self._emit_all(self._shadows.lost_updates.collect_events(list(self._last_updates.values())))

    def _emit_all(self, events: Iterator[ShadowEvent]) -> None:
        """Write the events. `events` is a generator, so its measurements also run with recording suspended."""
        if count_compiled_graphs().get("graphs"):  # a library may compile a function of its own
            self._leave_to_rerun(_COMPILED)
        if self._has_ended:
            return
        with self._measuring():
            for event in events:
                self._schedule.read(event)
                self.emit(event)


def _builds_graph(call: OperatorCall) -> bool:
    """Return whether autograd records the operator. `p.data` runs `detach`, which it does not."""
    return torch.is_grad_enabled() and call.name != "detach" and any(x.requires_grad for x in call.inputs)
