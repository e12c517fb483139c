"""Turns what the hooks see into a trace: one event for each optimizer step, taken or skipped.

The tracker decides where steps end. Probes and interventions listen. This only measures, and passes the word on.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, SupportsFloat
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe import interventions, probes, process, sightings
from convcheck.observe import steps as tracker
from convcheck.observe.further_training import Place, further_training, places
from convcheck.observe.integrations.held_out import HeldOutLoss
from convcheck.observe.integrations.manual_updates import ByHand
from convcheck.observe.listener import Backward, Listener, Update
from convcheck.observe.model import module_names
from convcheck.observe.numerics.kernels import Kernels
from convcheck.observe.phase import Forward
from convcheck.observe.recording import environment
from convcheck.observe.recording.environment import Notes
from convcheck.observe.recording.inventory import group_settings, unjudged_models
from convcheck.observe.recording.optimizers import Optimizers, TrackedOptimizer
from convcheck.observe.recording.pending import PendingStep
from convcheck.observe.recording.recomputation import Recomputation
from convcheck.observe.recording.targets import Targets
from convcheck.observe.recording.trace_file import TraceFile
from convcheck.observe.shards import Unreadable, rank_and_world
from convcheck.observe.source import find_running_call
from convcheck.observe.steps import Decision, StepTracker
from convcheck.observe.wrapping import Probing, entry_point
from convcheck.trace import events
from convcheck.trace.sketches import SEVERAL_FORWARDS
from convcheck.trace.watch import Watch


class Observer:
    def __init__(self, watch: Watch, folder: Path, kernels: Kernels) -> None:
        self.watch = watch
        self.tracker = StepTracker(watch.steps)
        self.optimizers = Optimizers(is_compared=not watch.probes.shadow_steps)
        self.pending = PendingStep()
        self.targets = Targets()
        self.interventions = interventions.wanted(watch, kernels)
        self.in_backward = False
        self._captured: dict[str, float] | None = None
        """While a CUDA graph is captured, the multiply-adds that each of its replays will do."""
        self._work_of_graphs: WeakKeyDictionary[Any, dict[str, float]] = WeakKeyDictionary()
        self._trace = TraceFile(folder)
        self._forward = Forward()
        self._recomputation = Recomputation()
        self._built_at: dict[int, list[Place]] = {}
        """By the optimizer's identity."""
        self._notes = Notes(kernels)
        self._step_ends: list[float] = []
        self.by_hand = ByHand(self)
        listeners = [
            *probes.all_of(watch, self.emit),
            HeldOutLoss(self.targets, self._emit_evaluation),
            *self.interventions,
            self.by_hand,
        ]
        # Only those that override a moment hear of it, since some moments come thousands of times in a step.
        self._hearers = {
            moment: [getattr(x, name) for x in listeners if getattr(type(x), name) is not moment]
            for name, moment in vars(Listener).items()
            if not name.startswith("_")
        }
        kernels.on_work = self.compute
        if watch.interventions.force_amp:
            self.note({events.FORCED_AMP: watch.interventions.force_amp})

    @property
    def capturing(self) -> bool:
        """Meanwhile nothing really runs, and the host may not wait for the GPU."""
        return self._captured is not None

    def tell(self, moment: Callable[..., None], *details: Any) -> None:
        for hear in self._hearers[moment]:
            hear(*details)

    def emit(self, event: events.Event) -> dict[str, Any]:
        self._open_trace()
        return self._trace.write(event)

    def _emit_evaluation(self, event: events.Event) -> None:
        if self._trace.is_ours and not self.capturing:  # a loader's worker may run a model too
            self.emit(event)

    def _open_trace(self) -> None:
        if (done := self._trace.open()) is not None:
            self.tracker.done = done

    def track(self, event: tracker.Event, optimizer: Optimizer | None = None) -> Decision:
        """Acts on the tracker's decision. A skip is that of `optimizer`, or else of the first."""
        decision = self.tracker.handle(event)
        if decision is Decision.SKIPPED:
            self._record_skip(optimizer or self.optimizers.first())
        elif decision in (Decision.DONE, Decision.LOST, Decision.NO_OPTIMIZER):
            self._stop(decision.value)
        return decision

    def see(self, sighting: sightings.Sighting) -> None:
        match sighting:
            case sightings.OptimizerBuilt(optimizer):
                self.by_hand.retire()
                self.optimizers.idle[id(optimizer)] = optimizer
                self.optimizers.built[id(optimizer)] = find_running_call()
                self._built_at[id(optimizer)] = places()
            case sightings.OptimizerUsed(optimizer):
                self.optimizers.idle.pop(id(optimizer), None)
                self.pending.calls.setdefault("step", find_running_call())
            case sightings.ScalerUsed(scaler):
                if self.pending.see_scaler(scaler):
                    self.track(tracker.ScalerSeen())
            case sightings.LossScaled():
                self.pending.scaled_loss = True
            case sightings.ZeroGradCalled(owner) if self.pending.backwards and not Probing.active:
                self.pending.cleared.append((owner, self.pending.backwards, find_running_call()))
            case sightings.GradientsUnscaled():
                self.pending.unscaled = True
            case sightings.GradientsClipped(kind, limit, norm):
                self.pending.add_clip(kind, limit, norm)
            case sightings.CaptureBegins(graph):
                self._captured = self._work_of_graphs[graph] = {}
            case sightings.CaptureEnds():
                self._captured = None
            case sightings.GraphReplayed(graph):  # it runs no Python, so it is credited with the work of its capture
                for dtype, multiply_adds in self._work_of_graphs.get(graph, {}).items():
                    self.compute(dtype, multiply_adds)

    def refuse_capture(self) -> None:
        """A captured backward or optimizer step is replayed with no Python, and so out of the observer's sight."""
        if self.capturing:
            self._stop("captured")

    def _stop(self, reason: Any, detail: str | None = None) -> NoReturn:
        self.emit(events.Stop(reason=reason, detail=detail, unjudged=self._unjudged() if reason == "done" else []))
        self._finish()
        process.end(*rank_and_world())

    def _unjudged(self) -> list[str]:
        if not self.tracker.records:  # an earlier process has taken all the steps
            return [f"a further training process ({os.path.basename(sys.argv[0])})"]
        judged = [tracked.inventory for tracked in self.optimizers.tracked]
        models = unjudged_models(judged, list(self.optimizers.idle.values()), self._forward.model)
        further = further_training(self._built_at.get(id(self.optimizers.first()), []))
        return [*(f"a further model, {name}" for name in models), *further]

    def _save_usage(self) -> None:
        if self.watch.measure_gpu_memory and self._trace.is_ours:
            environment.gpu_memory().save(self._trace.folder)
        if self._trace.is_ours and self._trace.rank == 0:
            environment.usage(self._step_ends).save(self._trace.folder)

    def _finish(self) -> None:
        self.tell(Listener.run_ends)
        self._save_usage()

    def at_exit(self) -> None:
        # After an error such as a device-side assert every CUDA call raises, and would bury the program's traceback.
        with suppress(RuntimeError, OSError):
            if self._trace.is_ours:
                self.by_hand.finish()
            self._finish()

    # Forward and backward

    def _is_training(self) -> bool:
        return torch.is_grad_enabled() and not (self.in_backward or self.capturing or Probing.active)

    def before_forward(self, module: nn.Module) -> None:
        self.by_hand.finish()
        if self.capturing:  # the forwards so far only warmed the graph up
            self._forward.end()
            self.tell(Listener.forward_abandoned)
        if self.in_backward and not Probing.active:
            self._recomputation.module_runs_again(module)
        training = self._is_training()
        if training and self._forward.begins_with(module):
            self._open_trace()
            self._notes.keep_benchmark_mode_off()
            self.tell(Listener.forward_begins, self.tracker.step, module)
        self.tell(Listener.module_entered, module)
        if training:
            self.tell(Listener.module_begins, module)

    def after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.tell(Listener.module_left)
        if self._is_training():
            self._forward.module_ends(module, (args, kwargs))
            self.tell(Listener.module_ends, module, args, kwargs, output)

    @contextmanager
    def backward(self, roots: list[Any], seeds: list[Any]) -> Iterator[None]:
        self.refuse_capture()
        self._open_trace()
        self.track(tracker.BackwardBegins())
        if rank_and_world()[1] > 1:
            self.emit(events.Backward())  # tells a rank that hangs from those that wait for it
        backward = Backward(self.tracker.step, roots, seeds, self.pending)
        self.pending.add_backward(roots, seeds, self._forward.batch)
        if self.pending.eval_modules is None and self.optimizers.tracked:
            self.pending.eval_modules = [name for x in self.optimizers.tracked for name in x.inventory.in_eval_mode()]
        self.tell(Listener.backward_begins, backward)
        if self._forward.has_repeated:
            self.note({SEVERAL_FORWARDS: 1})
        samples = self._forward.samples
        self._forward.end()
        used = self.targets.used = []
        self.in_backward = True
        try:
            yield
        finally:
            self.in_backward, self.targets.used = False, None
        self.pending.add_targets(used, samples)
        self.pending.recomputed += self._recomputation.changed()
        self.tell(Listener.backward_ends, backward)

    # Optimizer steps

    def arrive(self, optimizer: Optimizer, describe: bool = True) -> TrackedOptimizer:
        self._open_trace()
        with self.reading():
            tracked = self.optimizers.find(optimizer, self.tracker.done, self._forward.last_model)
            self.track(tracker.OptimizerArrives(tracked.index))
            if describe and not tracked.described:
                self.emit(
                    tracked.describe(self.tracker.step_of(tracked.index), self.optimizers.built.get(id(optimizer)))
                )
        return tracked

    def _update(self, tracked: TrackedOptimizer, optimizer: Optimizer) -> Update:
        return Update(
            self.tracker.step_of(tracked.index),
            tracked.index,
            optimizer,
            tracked.inventory.trained,
            tracked.inventory.modules,
        )

    def before_update(self, optimizer: Optimizer, only: set[int] | None = None, factor: float | None = None) -> None:
        """The gradients are final and the weights are about to change.

        Where that is so of a few tensors at a time, each call has their identities as `only`. `factor` is one that
        the optimizer is told to apply to their gradients.
        """
        record = self.pending.update
        if record is not None and only is None:
            return
        with self.reading():
            tracked = self.arrive(optimizer)
            update = self._update(tracked, optimizer)
            due = {name: x for name, x in update.trained.items() if only is None or id(x.held) in only}
            for intervention in self.interventions:
                intervention.prepare(replace(update, trained=due))
            self.pending.update = record or tracked.measure_before(optimizer, update.step)
            # A fused optimizer is handed scaled gradients, and skips by itself.
            scale = getattr(optimizer, "grad_scale", None)
            tracked.measure_gradients(self.pending.update, due, factor if scale is None else 1 / scale)
        if record is not None:
            return
        self.pending.update.cleared_backwards = self.pending.cleared_backwards(optimizer, update.trained)
        if any(intervention.suppresses(update) for intervention in self.interventions):
            self.pending.update.skipped = True
        self.tell(Listener.update_begins, update)

    def after_update(self, optimizer: Optimizer) -> None:
        self.before_update(optimizer)  # for an optimizer that never called its closure
        tracked = self.arrive(optimizer)
        self.tell(Listener.update_ends, self._update(tracked, optimizer))
        assert self.pending.update is not None
        self._record(tracked, tracked.measure_after(self.pending.update))

    @contextmanager
    def inside_optimizer(self) -> Iterator[None]:
        """For a step that is no torch optimizer's. Those that it calls are then not steps of their own."""
        self.track(tracker.OptimizerCalled())
        try:
            yield
        finally:
            self.track(tracker.OptimizerReturned())

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Ends the run, as one that cannot be judged, on a layout that cannot be read."""
        try:
            yield
        except Unreadable as why:
            self._stop("unreadable", str(why))

    def _record_skip(self, optimizer: Optimizer | None) -> None:
        if optimizer is None:  # none has stepped yet
            self.track(tracker.OptimizerArrives(0))
            self._record(None, events.Step(step=self.tracker.step, skipped=True))
            return
        tracked = self.arrive(optimizer, describe=False)
        step = self.tracker.step_of(tracked.index)
        self._record(
            tracked, events.Step(step=step, optimizer=tracked.index, skipped=True, groups=group_settings(optimizer))
        )

    def _record(self, tracked: TrackedOptimizer | None, record: events.Step) -> None:
        is_last = record.step == self.watch.steps
        record = replace(self.pending.added_to(record), notes=self._notes.current())
        if self.pending.recomputed:
            record.recomputed = self._names_of(self.pending.recomputed)
        if tracked:
            record = tracked.with_state(record, self.pending.eval_modules, with_digests=is_last)
        written = self.emit(record)
        self.tell(Listener.step_ends, record.step)
        if record.optimizer == 0:
            self._step_ends.append(time.monotonic())
        if is_last:  # a run that ends earlier saves it on exit
            self._save_usage()
        self.pending = PendingStep()
        self.track(tracker.StepRecorded(record.optimizer, all(map(math.isfinite, written["updates"].values()))))

    def _names_of(self, modules: list[nn.Module]) -> list[str]:
        names = module_names()
        for tracked in self.optimizers.tracked:  # as their buffers are named
            names.update((id(module), name) for name, module in tracked.inventory.modules.items() if name)
        return sorted({names.get(id(module), type(module).__name__) for module in modules})

    # The calls open to any program

    @entry_point
    def metrics(self, values: dict[str, SupportsFloat]) -> None:
        numbers = {}
        for name, value in values.items():
            try:
                numbers[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                sys.exit(f"convcheck.log({name}=...) needs one number, and was given a {type(value).__name__}.")
        self.by_hand.finish()
        self._open_trace()
        self.emit(events.Metrics(step=self.tracker.done, values=numbers))

    @entry_point
    def hand_scale(self, scale: float, skipped: bool) -> None:
        before = self.pending.scale, self.pending.scaler
        self.pending.scale, self.pending.scaler = scale, None
        if self.track(tracker.ScaleReported(skipped)) is Decision.OF_LAST_STEP:
            self.pending.scale, self.pending.scaler = before
            self.emit(events.Scale(scale=scale))

    def compute(self, dtype: str, multiply_adds: float) -> None:
        if self._captured is not None:
            self._captured[dtype] = self._captured.get(dtype, 0.0) + multiply_adds
        elif not Probing.active and (self.in_backward or torch.is_grad_enabled()):
            self.pending.compute[dtype] += multiply_adds
            self.tell(Listener.kernel_ran)

    def note(self, facts: dict[str, str | int]) -> None:
        self._notes.facts.update(facts)

    def refusal(self, cause: str, message: str) -> None:
        self.emit(events.Refusal(cause=cause, message=message))
