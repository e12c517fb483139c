"""Counts the steps of a watched job, decides which ones to sample, and writes the samples for the judge.

Between samples only a few wrappers run (`hooks.py`), once for each backward pass and update. Every call from the job
goes through `Sampler.guarded`, so an error in convcheck costs a probe and never reaches the job. Nothing here
communicates with other ranks.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.core.errors import describe_internal_error
from convcheck.observe.last_batch import CannotRepeat, LastBatch, ModelCall
from convcheck.observe.measure import Reading
from convcheck.observe.model import MODULES
from convcheck.observe.numerics.memory import is_out_of_memory
from convcheck.observe.probes.base import Probe
from convcheck.observe.shards import Unreadable, local_tensor
from convcheck.observe.skipped_losses import Skip, SkippedLosses
from convcheck.observe.tensors import as_list, is_plain, leaves
from convcheck.observe.watching.fork import start_in_fork
from convcheck.observe.watching.interceptor import Interceptor
from convcheck.observe.watching.losses import is_loss
from convcheck.observe.watching.non_finite import NonFiniteFollower
from convcheck.observe.watching.sample import PROBES, NotTraining, ProbeFailed, Sample, SampleOrigin, SampleShadows
from convcheck.observe.watching.schedule import Schedule
from convcheck.observe.watching.writer import SampleWriter, TraceBuffer, say
from convcheck.observe.wrapping import Probing, raise_if_from_signal_handler, skip_frames_of
from convcheck.trace.events import Event, Origin, Unprobed

Method = TypeVar("Method", bound=Callable[..., Any])
SAMPLES, LOSSES, COMPILED = "samples of steps", "the loss between samples", "compiled code"
_MAX_UPDATES_BY_OTHERS = 64
"""If other optimizers update this often while the first one is idle, their updates are the steps from then on."""


def guarded(method: Method) -> Method:
    """Decorate a method through which the job enters convcheck."""

    @functools.wraps(method)
    def call(self: Sampler, *args: Any) -> Any:
        if self.has_stopped:
            return None
        if Probing.active:  # a probe is running the job's code, and handles any exception
            return method(self, *args)
        try:
            if self.sample:
                with self.interceptor.paused():
                    result = method(self, *args)
            else:
                result = method(self, *args)
            if self.sample:
                self._connect()
            return result
        except Exception as error:
            self.handle_error(error)
            return None

    skip_frames_of(call)
    return cast(Method, call)


class Sampler:
    def __init__(self, folder: Path, every: int | None) -> None:
        self.sample: Sample | None = None
        self.has_stopped = False
        self.interceptor = Interceptor(self._handle_error_in_operator)
        self._writer, self._schedule = SampleWriter(folder), Schedule(every)
        self._non_finite = NonFiniteFollower(self._write_losses, self._repeat_in_fork)
        self._losses, self._last_batch = self._non_finite.losses, LastBatch(self.forward_begins)
        self.skips = SkippedLosses(self._last_batch)
        self._first_optimizer: Callable[[], Optimizer | None] = lambda: None
        self._thread: int | None = None
        """The thread that trains. None until it builds an optimizer, which launchers and data workers never do."""
        self._steps = self._updates = self._updates_by_others = self._updates_before_scaler = 0
        self._update_depth = self._compiled_depth = 0
        self._has_final_gradients = self._is_repeating_batch = False
        self._dropped: set[str] = set()
        self._module_hooks: ExitStack | None = None
        self._open_call = ExitStack()
        """The sample's context around the backward pass or the scaler's step that is running."""

    # The job's calls

    @guarded
    def optimizer_built(self) -> None:
        MODULES.forget()
        if self._thread is None:
            self._thread = threading.get_ident()
            self._last_batch.expect()
            self._begin_sample_if_due()

    @guarded
    def forward_begins(self, model: nn.Module | None) -> None:
        if skip := self.skips.begin_forward(model):
            self._follow_skip(skip)
            if self.sample and model is not None:  # it has begun too late for this module's hooks
                self.sample.before_forward(model)

    @guarded
    def value_tested(self, tensor: torch.Tensor) -> None:
        if not self._is_repeating_batch:
            self.skips.note(tensor, self._steps + 1)
            if self.skips.awaits_next_batch:
                self._expect_forward()

    @guarded
    def before_backward(self, tensors: Any, gradients: Any) -> None:
        if self._thread is None or self._is_capturing():
            return
        roots, call = as_list(tensors), self._last_batch.call
        tested = self.skips.find_non_finite_loss()
        self.skips.begin_backward()
        if len(roots) == 1 and not self._has_final_gradients and is_loss(loss := local_tensor(roots[0])):
            # A loss without a graph is a constant that the job has put in place of the real one.
            reading = tested if tested and roots[0].grad_fn is None else Reading(loss)
            self._non_finite.add_loss(self._steps + 1, roots[0], reading, call)
        if self.sample:
            seeds = [None] * len(roots) if gradients is None else as_list(gradients)
            self._open_call.enter_context(self.sample.backward(roots, seeds))

    @guarded
    def after_backward(self) -> None:
        if self.sample:
            self._open_call.close()
        self._expect_forward()

    @guarded
    def before_scaler_step(self, scaler: Any, optimizer: Optimizer) -> None:
        self._updates_before_scaler = self._updates
        if not self._is_capturing() and (scale := getattr(scaler, "_scale", None)) is not None:
            self._losses.current.scale = Reading(scale)
        if self.sample:
            self._open_call.enter_context(self.sample.scaler_step(scaler, optimizer))

    @guarded
    def after_scaler_step(self, optimizer: Optimizer) -> None:
        self._contain_errors(self._open_call.close)
        if self._updates == self._updates_before_scaler:
            self._end_update(optimizer)

    @guarded
    def enter_update(self, optimizer: Optimizer) -> bool:
        """Return whether this is the outermost call of `step()`."""
        self._update_depth += 1
        if self.sample and not self._is_capturing():
            self.sample.enter_optimizer_step(optimizer)
        return self._update_depth == 1

    @guarded
    def before_update(self, optimizer: Optimizer) -> None:
        """Called when the gradients are final. A line search calls this again, after losses that are only trials."""
        if self._has_final_gradients or self._is_capturing():
            return
        self._has_final_gradients = self._losses.current.has_updated = True
        if self.skips.is_open:
            self.skips.begin_update()
            self._expect_forward()
        if (found_inf := getattr(optimizer, "found_inf", None)) is not None:
            self._losses.current.found_inf = Reading(torch.as_tensor(found_inf))
        if self.sample:
            self.sample.before_update(optimizer)

    @guarded
    def leave_update(self, optimizer: Optimizer) -> None:
        self._update_depth -= 1
        if self.sample:
            self._contain_errors(self.sample.leave_optimizer_step, optimizer)
        if self._update_depth == 0:
            self._has_final_gradients = False
            self._end_update(optimizer)

    @guarded
    def abandon_update(self) -> None:
        """Called when an optimizer's closure raises, which the job may survive."""
        self._update_depth, self._has_final_gradients = 0, False
        self._close_sample()

    @guarded
    def tell_sample(self, report: Callable[..., object], *args: Any) -> None:
        """Call `report` with the sample, if there is one. A module may also run in a thread that loads data."""
        is_training_thread = threading.get_ident() == self._thread or Probing.active
        if self.sample and not self._is_capturing() and (is_training_thread or self.sample.phase.in_backward):
            report(self.sample, *args)

    @guarded
    def enter_compiled(self, function: object) -> None:
        """Compiled code must see no hook and no dispatch key of convcheck's, or it would be compiled again."""
        self._compiled_depth += 1
        self._last_batch.stop_expecting()
        is_forward = self._compiled_depth == 1 and torch.is_grad_enabled() and threading.get_ident() == self._thread
        if is_forward and (skip := self.skips.begin_forward(function)):
            self._follow_skip(skip)

    @guarded
    def leave_compiled(self) -> None:
        self._compiled_depth -= 1

    @guarded
    def run_side_pass(self, graph: Any, inputs: tuple[Any, ...]) -> Callable[[Sample, Any], None] | None:
        """Shadow a compiled graph of a training forward. Return a function that takes the real outputs."""
        sample, needs_gradients = self.sample, any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
        if not sample or not sample.phase.is_training_forward() or self._has_final_gradients or not needs_gradients:
            return None
        if self._is_capturing():
            return None
        sample.begin_compiled_forward()
        if COMPILED in self._dropped or not isinstance(sample.reader, SampleShadows):
            return None
        stand_ins = sample.reader.stand_ins
        try:
            with self.interceptor.side_pass(sample.run_operator):
                outputs = stand_ins.run_graph(graph, inputs)
        except Exception as error:
            raise ProbeFailed(COMPILED, error) from None
        return lambda _, real_outputs: stand_ins.pair(real_outputs, outputs)

    @guarded
    def at_exit(self) -> None:
        skip = self.skips.end_run()
        traced = self._find_traced_origin(skip) if skip and skip.event.ends_run else None
        self._non_finite.end_run(skip, self._last_batch.call, traced)
        if self._steps:
            self._end_sample()
            self._write_losses(self._losses.to_events())

    def after_fork(self) -> None:
        """A child of the training process, such as a data worker, does not train."""
        has_trained = self._steps or (self.sample and self.sample.phase.last_model is not None)
        if has_trained and not self._is_repeating_batch:
            self._stop()

    # Steps and samples

    def _expect_forward(self) -> None:
        if self._thread is not None and not self._compiled_depth:
            self._last_batch.expect()

    def _end_update(self, optimizer: Optimizer) -> None:
        self._updates += 1
        if self._is_capturing():
            return
        if optimizer is not (first := self._first_optimizer()):
            self._updates_by_others += 1
            if first is not None and self._updates_by_others < _MAX_UPDATES_BY_OTHERS:
                return
            self._first_optimizer = weakref.ref(optimizer)
        self._steps, self._updates_by_others = self._steps + 1, 0
        has_bad_step = self._losses.end_step(self._steps, optimizer, wait=self.sample is not None)
        traced = None
        if self.sample and self._steps >= self.sample.steps[-1]:
            traced = self.sample.origin
            self._end_sample()
        self._non_finite.end_step(self._steps, has_bad_step, traced)
        if self._is_tracing:
            self._close_sample()
        if not self.sample:
            self._begin_sample_if_due()

    def _begin_sample_if_due(self) -> None:
        if self._is_tracing:
            self._non_finite.traced_steps += 1
            self._begin_sample(range(self._steps + 1, self._steps + 2), [SampleOrigin])
        elif (steps := self._schedule.sample_after(self._steps)) and not self._losses.has_ruined_weights:
            self._begin_sample(steps, list(PROBES))

    def _begin_sample(self, steps: range, probes: list[type[Probe]]) -> None:
        if SAMPLES not in self._dropped:
            try:
                self.interceptor.register_new_operators()
                self.sample = Sample(steps, [x for x in probes if x.name not in self._dropped], self._first_optimizer())
            except Exception as error:
                raise ProbeFailed(SAMPLES, error) from None

    def _end_sample(self) -> None:
        if sample := self.sample:
            self._dropped.update(x.probe for x in sample.unprobed)
            if isinstance(sample.reader, SampleShadows):
                self._non_finite.loss_tail = sample.reader.loss_tail
            # The job may end before a sample's first step. Its file would take the place of the last sample's.
            if not self._is_tracing and sample.tracker.records:
                self._writer.write(self._steps, "sample", sample.trace)
            self._close_sample()
            self._schedule.count_results(sample.applied_steps, sample.gap_shares)

    def _close_sample(self) -> None:
        if sample := self.sample:
            self.sample, self._open_call = None, ExitStack()
            self._connect()
            sample.close()
            self._schedule.count_sample(self._steps, time.perf_counter() - sample.began)

    def _connect(self) -> None:
        """Install or remove the module hooks and the interceptor, as the sample needs them now."""
        sample = None if self._compiled_depth else self.sample
        if sample and self._module_hooks is None:
            self._module_hooks = self._hook_modules()
        elif not sample and self._module_hooks is not None:
            self._module_hooks.close()
            self._module_hooks = None
        if threading.get_ident() == self._thread or not sample:
            self.interceptor.switch(sample.run_operator if sample and sample.wants_operators else None)

    def _hook_modules(self) -> ExitStack:
        def before(module: nn.Module, args: Any) -> None:
            self.tell_sample(Sample.before_forward, module)

        def after(*arguments: Any) -> None:
            self.tell_sample(Sample.after_forward, *arguments)

        hooks, registry = ExitStack(), nn.modules.module
        hooks.enter_context(registry.register_module_forward_pre_hook(before))
        handle = hooks.enter_context(registry.register_module_forward_hook(after, with_kwargs=True))
        hooks.callback(registry._global_forward_hooks_with_kwargs.pop, handle.id, None)  # torch leaves this behind
        return hooks

    def _is_capturing(self) -> bool:
        """Reading a value would break the capture of a CUDA graph, so a capture ends the sample."""
        if is_capturing := torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._close_sample()
        return is_capturing

    # An inf or a NaN

    @property
    def _is_tracing(self) -> bool:
        return self._non_finite.is_tracing and self._dropped.isdisjoint([SAMPLES, SampleOrigin.name])

    def _follow_skip(self, skip: Skip) -> None:
        traced = self._find_traced_origin(skip)
        self._close_sample()  # its measurements would be those of the skipped batch
        self._non_finite.add_skip(skip.event, self._last_batch.call, traced)
        if self._is_tracing:
            self._begin_sample_if_due()

    def _find_traced_origin(self, skip: Skip) -> Origin | None:
        return self.sample.find_origin_of_skip(skip.losses) if self.sample and self._is_tracing else None

    def _repeat_in_fork(self, call: ModelCall, step: int) -> None:
        """The model's code may have side effects, so it never runs again in the job. A fork cannot use a GPU."""
        if torch.cuda.is_initialized() or not all(x.is_cpu for x in call.model.parameters()):
            return
        report = self._writer.reserve_for_fork(self._steps)
        self._is_repeating_batch = True
        try:
            start_in_fork(lambda: _copy_shared_tensors(call), lambda: self._repeat(call, step), report)
        finally:
            self._is_repeating_batch = False

    def _repeat(self, call: ModelCall, step: int) -> Origin | None:
        self._last_batch.stop_expecting()
        self._close_sample()
        self._compiled_depth = 0
        self._begin_sample(range(step, step + 1), [SampleOrigin])
        if not (sample := self.sample):
            return None
        with self.interceptor.side_pass(sample.run_operator):
            self._connect()
            outputs = call.repeat()
        return sample.find_origin_of(outputs)

    # Errors and files

    def _contain_errors(self, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            self.handle_error(error)

    def _handle_error_in_operator(self, error: Exception) -> None:
        is_of_probe = self.sample and self.sample.reader and not isinstance(error, NotTraining)
        self.handle_error(ProbeFailed(self.sample.reader.name, error) if is_of_probe else error)  # type: ignore[union-attr]

    def handle_error(self, error: Exception) -> None:
        """Give up the sample, and drop the part of convcheck that has failed."""
        part, error = error.args if isinstance(error, ProbeFailed) else (SAMPLES if self.sample else LOSSES, error)
        try:
            self._close_sample()
            raise_if_from_signal_handler(error)
            if not isinstance(error, NotTraining) and part not in self._dropped:
                self._dropped.add(part)
                self._write_losses([Unprobed(probe=part, step=self._steps, reason=_explain(error), rerun=False)])
            if part == LOSSES:
                self._stop()
        except Exception as second_error:
            raise_if_from_signal_handler(second_error)
            say(f"watching has stopped, and the job goes on. {describe_internal_error(second_error)}")
            self._stop()

    def _stop(self) -> None:
        self.has_stopped, self.sample, self.skips.is_open = True, None, False
        self._last_batch.stop_expecting()
        self._connect()

    def _write_losses(self, events: Sequence[Event]) -> None:
        self._writer.write(self._steps, "losses", TraceBuffer(events))


def _copy_shared_tensors(call: ModelCall) -> None:
    """A fork gets no copy of shared memory, so it must make its own before the job changes it."""
    for x in [*call.model.parameters(), *call.model.buffers(), *leaves((call.args, call.kwargs))]:
        if is_plain(x) and x.is_shared():
            x.data = x.data.clone()


def _explain(error: Exception) -> str:
    if is_out_of_memory(error):
        return "that would not fit in memory"
    is_expected = isinstance(error, Unreadable | CannotRepeat)
    return str(error) if is_expected else describe_internal_error(error).splitlines()[0]
