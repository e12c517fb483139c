"""Turns the program's calls, as `patches.py` reports them, into a trace with one event for each optimizer update.

The observer collects what happens between two updates in a `PendingStep`. It measures the gradients before an update
and the weights after it, and then writes a `Step` event. Along the way it notifies its listeners.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal, NoReturn, SupportsFloat
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe import process
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.listener import Backward, Listener, Update
from convcheck.observe.measure import norms
from convcheck.observe.model import module_names
from convcheck.observe.phase import Phase, in_transform
from convcheck.observe.recording.environment import Notes, measure_gpu_memory, measure_usage
from convcheck.observe.recording.inventory import group_settings
from convcheck.observe.recording.optimizers import Optimizers, TrackedOptimizer
from convcheck.observe.recording.pending import PendingStep
from convcheck.observe.recording.recomputation import Recomputation
from convcheck.observe.recording.targets import Targets
from convcheck.observe.recording.trace_file import TraceFile
from convcheck.observe.recording.trained import optimizer_tensors
from convcheck.observe.shards import Unreadable, local_tensor, rank_and_world
from convcheck.observe.source import find_running_call
from convcheck.observe.steps import StepTracker, StopReason
from convcheck.observe.wrapping import Probing, entry_point
from convcheck.trace import events
from convcheck.trace.folder import IDLE
from convcheck.trace.run_plan import RunPlan
from convcheck.trace.sketches import SEVERAL_FORWARDS


class Observer:
    def __init__(self, run_plan: RunPlan, trace: TraceFile, notes: Notes, interventions: list[Intervention]) -> None:
        self.run_plan = run_plan
        self.interventions = interventions
        self.trace = trace
        self.tracker = StepTracker(run_plan.steps)
        self.phase = Phase()
        self.optimizers = Optimizers(is_compared=not run_plan.probes.shadow_steps)
        self.pending = PendingStep()
        self.targets = Targets()
        self._callbacks: dict[Callable[..., None], list[Callable[..., None]]] = {
            callback: [] for name, callback in vars(Listener).items() if not name.startswith("_")
        }
        self._recomputation = Recomputation()
        self._notes = notes
        self._step_end_times: list[float] = []
        self._work_of_graphs: WeakKeyDictionary[Any, dict[str, float]] = WeakKeyDictionary()
        """For each CUDA graph, the multiply-adds by dtype that one replay performs."""
        self._captured_work: dict[str, float] = {}
        if run_plan.interventions.force_amp:
            self.note({events.FORCED_AMP: run_plan.interventions.force_amp})

    # Listeners and the trace

    def add_listeners(self, *listeners: Listener) -> None:
        # Only overridden callbacks are kept, because some are called thousands of times in a step.
        for callback, bound in self._callbacks.items():
            name = callback.__name__
            bound += [getattr(x, name) for x in listeners if getattr(type(x), name) is not callback]

    def notify(self, callback: Callable[..., None], *args: Any) -> None:
        """Call one of `Listener`'s methods on every listener."""
        for bound in self._callbacks[callback]:
            bound(*args)

    def emit(self, event: events.Event) -> dict[str, Any]:
        """Write an event to the trace, and return its fields with numbers in place of tensors."""
        self._open_trace()
        return self.trace.write(event)

    def _open_trace(self) -> None:
        if not self.trace.is_open:
            self.tracker.done = self.trace.open()

    # Forward and backward

    def before_forward(self, module: nn.Module) -> None:
        phase = self.phase
        self.notify(Listener.program_moves_on)
        if phase.is_capturing:  # the forwards so far were only the graph's warm-up
            phase.end_forward()
            self.notify(Listener.forward_abandoned)
        if phase.in_backward and not Probing.active:
            self._recomputation.module_runs_again(module)
        is_training = phase.module_had_gradients = phase.is_training_forward()
        is_first = phase.last_model is None
        if is_training and phase.try_begin_forward(module):
            if is_first:
                self._forget_work_of_set_up()
            self._open_trace()
            self._notes.keep_settings()
            self.notify(Listener.forward_begins, self.tracker.step, module)
        self.notify(Listener.module_entered, module)
        if phase.after_step is not None and not Probing.active:
            self.notify(Listener.evaluation_module_entered, phase.after_step, module)
        if is_training and not in_transform():
            self.notify(Listener.module_begins, module)

    def after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.notify(Listener.module_left)
        is_training = self.phase.module_had_gradients = self.phase.is_training_forward()
        if is_training:
            self.phase.end_module(module, (args, kwargs))
        if is_training and not in_transform():
            self.notify(Listener.module_ends, module, args, kwargs, output)

    @contextmanager
    def backward(self, roots: list[Any], seeds: list[Any]) -> Iterator[list[Any]]:
        """Surround one backward pass, and yield the gradients to start it from, which an intervention may scale."""
        self.notify(Listener.program_moves_on)
        for intervention in self.interventions:
            seeds = intervention.adjust_grad_outputs(roots, seeds, self.pending)
        backward = self._begin_backward(roots, seeds)
        samples = self.phase.samples
        self.phase.end_forward()
        used_targets = self.targets.used = []
        self.phase.in_backward = True
        try:
            yield seeds
        finally:
            self.phase.in_backward, self.targets.used = False, None
        self.pending.add_targets(used_targets, samples)
        self.pending.recomputed += self._recomputation.changed()
        self.notify(Listener.backward_ends, backward)

    def _begin_backward(self, roots: list[Any], seeds: list[Any]) -> Backward:
        self.stop_if_capturing()
        if any(getattr(root, "is_mps", False) for root in roots):  # MPS has no float64, which the measurements use
            self._stop("unreadable", "it trains on MPS, and only CPU and CUDA are supported. Pass its own CPU flag")
        self._open_trace()
        if reason := self.tracker.begin_backward():
            self._stop(reason)
        if rank_and_world()[1] > 1:
            self.emit(events.Backward())  # distinguishes a rank that hangs from the ranks that wait for it
        self.phase.after_step = None
        self.pending.add_backward(roots, seeds, self.phase.batch)
        if self.pending.eval_modules is None and self.optimizers.tracked:
            self.pending.eval_modules = self.optimizers.find_modules_in_eval_mode()
        backward = Backward(self.tracker.step, roots, seeds, self.pending)
        self.notify(Listener.backward_begins, backward)
        if self.phase.has_repeated_forward:
            self.note({SEVERAL_FORWARDS: 1})
        return backward

    def before_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        self.notify(Listener.program_moves_on)
        if self.tracker.may_skip_by_zero_grad and _has_non_finite_gradients(owner):
            self._record_skip(self.optimizers.first())
        if self.pending.backwards and not Probing.active:
            self.pending.add_zero_grad(owner)

    # Loss scaling

    def record_scaler(self, scaler: Any) -> None:
        if self.pending.read_scaler(scaler):
            self.tracker.use_grad_scaler()

    @contextmanager
    def scaler_step(self, scaler: Any, optimizer: Optimizer) -> Iterator[None]:
        """Surround `GradScaler.step`, and record a skipped update if the scaler does not call the optimizer."""
        self.stop_if_capturing()
        self.record_scaler(scaler)
        self._track(optimizer)  # before the scaler runs, because it raises for an optimizer with no gradients
        records_before = self.tracker.records
        yield
        if not Probing.active:
            self.notify(Listener.scaler_step_ends, optimizer)
        if self.tracker.records == records_before:
            self._record_skip(optimizer)

    def after_scaler_update(self, scaler: Any) -> None:
        # A program that detects an overflow by itself calls `update` without `step`.
        if self.tracker.may_skip_by_scaler_update and scaler.get_scale() < float(self.pending.scale or 0):
            self._record_skip(self.optimizers.first())
        self.pending.calls["update"] = find_running_call()

    # Optimizer updates

    def after_optimizer_init(self, optimizer: Optimizer) -> None:
        if self.phase.last_model is None:  # a program without modules has no other sign that training begins
            self._forget_work_of_set_up()
        self.notify(Listener.optimizer_built)
        self.optimizers.idle[id(optimizer)] = optimizer
        self.optimizers.built_at[id(optimizer)] = find_running_call()

    def enter_optimizer_step(self, optimizer: Optimizer) -> bool:
        """Return whether this call of `step()` is the outermost one. Nested calls belong to the same update."""
        self.tracker.depth += 1
        self.optimizers.idle.pop(id(optimizer), None)
        if "step" not in self.pending.calls:
            self.pending.calls["step"] = find_running_call()
        return self.tracker.depth == 1

    def leave_optimizer_step(self, optimizer: Optimizer) -> None:
        self.tracker.depth -= 1
        if self.tracker.depth == 0:
            self.after_update(optimizer)

    def before_update(self, optimizer: Optimizer, only: set[int] | None = None, factor: float | None = None) -> None:
        """Measure the final gradients, just before the weights change.

        If the weights change a few tensors at a time, call this for each batch of tensors, with their ids as `only`.
        `factor` is a multiplier that the optimizer itself will apply to their gradients.
        """
        record = self.pending.update
        if record is not None and only is None:
            return
        with self.stopping_if_unreadable():
            tracked = self._track(optimizer)
            update = self._describe_update(tracked, optimizer)
            due = {name: x for name, x in update.trained.items() if only is None or id(x.held) in only}
            for intervention in self.interventions:
                intervention.prepare_update(replace(update, trained=due))
            self.pending.update = record or tracked.measure_before(optimizer, update.step)
            # A fused optimizer receives scaled gradients, and unscales them itself.
            scale = getattr(optimizer, "grad_scale", None)
            tracked.measure_gradients(self.pending.update, due, factor if scale is None else 1 / scale)
        if record is not None:
            return
        self.pending.update.cleared_backwards = self.pending.count_cleared_backwards(optimizer, update.trained)
        if any(intervention.cancel_update(update) for intervention in self.interventions):
            self.pending.update.skipped = True
        self.notify(Listener.update_begins, update)

    def after_update(self, optimizer: Optimizer) -> None:
        """Measure how the weights changed, and write the step's event."""
        self.before_update(optimizer)  # in case the optimizer never called its closure
        tracked = self._track(optimizer)
        self.notify(Listener.update_ends, self._describe_update(tracked, optimizer))
        assert self.pending.update is not None
        self._record(tracked, tracked.measure_after(optimizer, self.pending.update))

    def _track(self, optimizer: Optimizer, describe: bool = True) -> TrackedOptimizer:
        """Look up an optimizer that is about to update. The first time, this writes its `Model` event."""
        self._open_trace()
        with self.stopping_if_unreadable():
            tracked = self.optimizers.find(optimizer, self.tracker.done, self.phase.last_model)
            if reason := self.tracker.begin_update(tracked.index):
                self._stop(reason)
            if describe and not tracked.is_described:
                built_at = self.optimizers.built_at.get(id(optimizer))
                self.emit(tracked.describe(self.tracker.step_of(tracked.index), built_at))
        return tracked

    def _describe_update(self, tracked: TrackedOptimizer, optimizer: Optimizer) -> Update:
        step, inventory = self.tracker.step_of(tracked.index), tracked.inventory
        return Update(step, tracked.index, optimizer, inventory.trained, inventory.modules)

    def _record_skip(self, optimizer: Optimizer | None) -> None:
        """Write the event of a skipped update. `optimizer` is None if no optimizer has updated yet."""
        if optimizer is None:
            if reason := self.tracker.begin_update(0):
                self._stop(reason)
            self._record(None, events.Step(step=self.tracker.step, skipped=True))
            return
        tracked = self._track(optimizer, describe=False)
        step, groups = self.tracker.step_of(tracked.index), group_settings(optimizer)
        self._record(tracked, events.Step(step=step, optimizer=tracked.index, skipped=True, groups=groups))

    def _record(self, tracked: TrackedOptimizer | None, record: events.Step) -> None:
        is_last = record.step == self.tracker.last_step
        record = replace(self.pending.add_to(record), notes=self._notes.collect())
        if self.pending.recomputed:
            record.recomputed = self._name_modules(self.pending.recomputed)
        if tracked:
            record = tracked.add_model_state(record, self.pending.eval_modules, with_digests=is_last)
        written = self.emit(record)
        self.phase.after_step = record.step
        fetched = replace(record, skipped=written["skipped"], loss=written["loss"], scale=written["scale"])
        self.notify(Listener.update_recorded, fetched)
        self.notify(Listener.step_ends, record.step)
        if record.optimizer == 0:
            self._step_end_times.append(time.monotonic())
        if is_last:  # a run that ends earlier saves its usage on exit
            self._save_usage()
        self.pending = PendingStep()
        self.tracker.end_update(record.optimizer, all(map(math.isfinite, written["updates"].values())))

    def _name_modules(self, modules: list[nn.Module]) -> list[str]:
        names = module_names()
        for tracked in self.optimizers.tracked:  # use the names under which the trace lists these modules' buffers
            names.update((id(module), name) for name, module in tracked.inventory.modules.items() if name)
        return sorted({names.get(id(module), type(module).__name__) for module in modules})

    # CUDA graphs

    def begin_capture(self, graph: Any) -> None:
        self.phase.is_capturing = True
        self._captured_work = self._work_of_graphs[graph] = {}

    def end_capture(self) -> None:
        self.phase.is_capturing = False

    def before_replay(self, graph: Any) -> None:
        """Count the multiply-adds that were recorded during the graph's capture, because a replay runs no Python."""
        for dtype, multiply_adds in self._work_of_graphs.get(graph, {}).items():
            self.log_compute(dtype, multiply_adds)

    def stop_if_capturing(self) -> None:
        """Stop the run if a CUDA graph captures backward or an update, because its replays could not be observed."""
        if self.phase.is_capturing:
            self._stop("captured")

    # The calls that a program can make through `convcheck.trace.calls`

    @entry_point
    def log_metrics(self, values: dict[str, SupportsFloat]) -> None:
        numbers = {}
        for name, value in values.items():
            try:
                numbers[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                sys.exit(f"convcheck.log({name}=...) needs one number, and was given a {type(value).__name__}.")
        self.notify(Listener.program_moves_on)
        self._open_trace()
        self.emit(events.Metrics(step=self.tracker.done, values=numbers))

    @entry_point
    def log_scale(self, scale: float, skipped: bool) -> None:
        if self.tracker.assign_manual_scale() == "previous":
            self.emit(events.Scale(scale=scale))
            return
        self.pending.scale, self.pending.scaler = scale, None
        if skipped and self.tracker.backwards:
            self._record_skip(self.optimizers.first())

    def log_compute(self, dtype: str, multiply_adds: float) -> None:
        if self.phase.is_capturing:
            self._captured_work[dtype] = self._captured_work.get(dtype, 0.0) + multiply_adds
        elif self.phase.is_training_work():
            self.pending.compute[dtype] += multiply_adds
            self.notify(Listener.kernel_ran, dtype)

    def _forget_work_of_set_up(self) -> None:
        """Matmuls that prepare the data, as in a PCA, may outweigh a whole step, and say nothing of its precision."""
        if not self.pending.backwards:
            self.pending.compute.clear()

    def note(self, facts: dict[str, str | int]) -> None:
        self._notes.facts.update(facts)

    def refuse(self, cause: str, message: str) -> None:
        self.emit(events.Refusal(cause=cause, message=message))

    # The end of the run

    @contextmanager
    def stopping_if_unreadable(self) -> Iterator[None]:
        """Stop the run, as one that cannot be judged, if the enclosed code cannot read the program's tensors."""
        try:
            yield
        except Unreadable as error:
            self._stop("unreadable", str(error))

    def stop_as_lost(self) -> None:
        self._stop("lost")

    def _stop(self, reason: StopReason | Literal["captured", "unreadable"], detail: str | None = None) -> NoReturn:
        unjudged = self._describe_unjudged_training() if reason == "done" else []
        self.emit(events.Stop(reason=reason, detail=detail, unjudged=unjudged))
        self._finish()
        process.end(*rank_and_world())

    def _describe_unjudged_training(self) -> list[str]:
        if not self.tracker.records:  # an earlier process has taken all the steps
            return [f"a further training process ({os.path.basename(sys.argv[0])})"]
        return [f"a further model, {name}" for name in self.optimizers.describe_untrained_models(self.phase.model)]

    def at_exit(self) -> None:
        # After a device-side assert every CUDA call raises, and those errors would bury the program's own traceback.
        with suppress(RuntimeError, OSError):
            if self.trace.is_open_in_this_process:
                self.notify(Listener.program_moves_on)
            elif not self.trace.is_open:
                (self.trace.folder / IDLE).touch()
            self._finish()

    def _finish(self) -> None:
        self.notify(Listener.run_ends)
        self._save_usage()

    def _save_usage(self) -> None:
        if not self.trace.is_open_in_this_process:
            return
        if self.run_plan.measure_gpu_memory:
            measure_gpu_memory().save(self.trace.folder)
        if self.trace.rank == 0:
            measure_usage(self._step_end_times).save(self.trace.folder)


def _has_non_finite_gradients(owner: Optimizer | nn.Module) -> bool:
    tensors = optimizer_tensors(owner) if isinstance(owner, Optimizer) else owner.parameters()
    sizes = norms({str(at): local_tensor(x.grad) for at, x in enumerate(tensors) if x.grad is not None})
    return not sizes.values.isfinite().all()
