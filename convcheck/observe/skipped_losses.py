"""Sees an inf or NaN loss that the program catches by itself, so that it never reaches `backward()`:

    if not torch.isfinite(loss):
        continue  # or raise

A program cannot do that without testing the loss, or reading it into Python. So this file listens to those calls
between a forward pass and its backward pass. If a value was not finite, and the model is then called again or the
program ends, the batch was skipped. A line that has never been followed by a backward pass belongs to an
evaluation, and does not count. Steps without such a call cost nothing, and the host never waits for a GPU: the value
is copied ahead of the program's own read.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch

from convcheck.observe import dispatch, wrapping
from convcheck.observe.last_batch import LastBatch
from convcheck.observe.measure import Reading
from convcheck.observe.phase import in_transform
from convcheck.observe.shards import local_tensor
from convcheck.observe.source import find_running_lines, is_observer_frame
from convcheck.observe.tensors import in_fake_mode, is_plain
from convcheck.observe.wrapping import Probing, skip_frames_of
from convcheck.trace.events import Call, SkippedLoss

TESTS = ("isfinite", "isnan", "isinf")
_READS = ("item", "__float__", "tolist", "numpy", "__ne__")
_BETWEEN = (torch.__path__[0], __file__, dispatch.__file__, wrapping.__file__)
"""The files whose frames lie between this one and the code that tests a value."""
_MAX_SUSPECTS = 16
_UNSURE_IN_A_ROW = 8
"""A value that may not be a loss counts only if it recurs this often, beyond what is usual, with no backward pass."""
_Line = tuple[str | None, str | None]
"""The source and the caller of a test."""


class _Suspect(NamedTuple):
    reading: Reading
    line: _Line
    step: int
    """The step of its forward pass. Lightning calls the optimizer even for a batch that it skips."""
    loss: torch.Tensor | None
    """The tensor without its graph, if it is one number that autograd tracks. Anything else may not be a loss."""


@dataclass(frozen=True)
class Skip:
    event: SkippedLoss
    losses: list[torch.Tensor]


class SkippedLosses:
    def __init__(self, last_batch: LastBatch) -> None:
        self.is_open = False
        """Whether a forward pass is waiting for its backward pass."""
        self._last_batch = last_batch
        self._callees: set[int] = set()
        """The ids of the model and of the compiled functions that have run since the last backward pass."""
        self._suspects: list[_Suspect] = []
        self._guards: set[_Line] = set()
        """The lines whose test has been followed by the backward pass of the same batch."""
        self._new_lines: set[_Line] = set()
        self._first_step = self._count = self._in_a_row = self._uncounted = 0
        self._usual_in_a_row: int | None = None
        """The most calls with such a value that a backward pass has followed, as when NaN targets are masked."""
        self._latest: SkippedLoss | None = None
        self._trains_in_eval_mode = False

    @property
    def awaits_next_batch(self) -> bool:
        """Whether it matters if the model is called again before the next backward pass."""
        return bool(self._suspects or self._new_lines)

    def find_non_finite_loss(self) -> Reading | None:
        return next((x.reading for x in self._suspects if x.loss is not None and x.reading.is_known_non_finite), None)

    def listen(self, report: Callable[[torch.Tensor], object]) -> None:
        """From now on, pass each value that the program tests to `report`, which is to call `note`."""

        def hear(tensor: torch.Tensor) -> None:
            if self.is_open and self._is_tested_by_program(tensor):
                report(tensor)

        def intercept(next_kernel: dispatch.NextKernel, tensor: torch.Tensor) -> Any:
            hear(tensor)
            return next_kernel(tensor)

        self._library = dispatch.new_library()
        for name in TESTS:  # torch.compile and TorchScript would not recognise a wrapper in Python
            dispatch.intercept_above_autograd(self._library, getattr(torch.ops.aten, name).default, intercept)
        for name in _READS:
            setattr(torch.Tensor, name, _HeardMethod(getattr(torch.Tensor, name), self, hear))

    def _is_tested_by_program(self, tensor: torch.Tensor) -> bool:
        if Probing.active or threading.get_ident() != self._last_batch.thread:
            return False
        if torch.compiler.is_compiling() or in_fake_mode() or in_transform() or not tensor.is_floating_point():
            return False
        caller: FrameType | None = sys._getframe()
        while caller and caller.f_code.co_filename.startswith(_BETWEEN):
            caller = caller.f_back
        return caller is not None and not is_observer_frame(caller)

    def note(self, tensor: torch.Tensor, step: int) -> None:
        call, is_tracked, value = self._last_batch.call, tensor.grad_fn is not None, local_tensor(tensor)
        if call and not call.model.training and not self._trains_in_eval_mode:  # an evaluation without `no_grad`
            return
        if not is_plain(value) or not (value.is_cpu or value.is_cuda) or value.element_size() == 1:
            return
        is_number = value.numel() == 1
        is_capturing = value.is_cuda and torch.cuda.is_current_stream_capturing()
        if is_capturing or not (is_tracked or (is_number and self._callees)):
            return
        value = value.detach()
        reading = Reading(value if is_number else value.amax())  # the -inf of a mask does not count
        self._suspects = [x for x in self._suspects if not x.reading.is_known_finite][-_MAX_SUSPECTS:]
        if (line := find_running_lines()) not in self._guards:
            self._new_lines.add(line)
        if not reading.is_known_finite:
            self._suspects.append(_Suspect(reading, line, step, value if is_number and is_tracked else None))

    def begin_forward(self, callee: object | None) -> Skip | None:
        """Call this before a model or a compiled function runs with gradients. None means that one may run unseen."""
        is_next_batch = callee is not None and (not self._callees or id(callee) in self._callees)
        if skip := self._count_skip(ends_run=False) if is_next_batch else None:
            self._callees.clear()
        if is_next_batch:
            self._new_lines.clear()
        if callee is not None:
            self._callees.add(id(callee))
        self.is_open = True
        return skip

    def begin_backward(self) -> None:
        if call := self._last_batch.call:
            self._trains_in_eval_mode = not call.model.training
        self._usual_in_a_row = max(self._usual_in_a_row or 0, self._uncounted)
        self._suspects, self._callees, self._last_batch.call, self.is_open = [], set(), None, False
        self._in_a_row = self._uncounted = 0
        self._guards.update(self._new_lines)
        self._new_lines.clear()
        self._last_batch.stop_expecting()  # checkpointing runs modules in the backward pass

    def begin_update(self) -> None:
        """A program may take its gradients without `backward()`. It may also step after it has skipped that call."""
        if self.is_open and not any(x.reading.is_known_non_finite for x in self._suspects):
            self.begin_backward()
        self.is_open = False

    def end_run(self) -> Skip | None:
        """Return the batch that the program has ended on. Otherwise, return the last skip with the final count."""
        self.is_open = False
        self._last_batch.stop_expecting()
        return self._count_skip(ends_run=True) or (Skip(self._latest, []) if self._latest else None)

    def _count_skip(self, ends_run: bool) -> Skip | None:
        suspects, self._suspects = [x for x in self._suspects if x.reading.is_known_non_finite], []
        has_raised = ends_run and hasattr(sys, "last_value")
        if self._usual_in_a_row is not None and not has_raised:  # there has been a backward pass
            suspects = [x for x in suspects if x.line in self._guards]
        if not suspects:
            return None
        losses = [x.loss for x in suspects if x.loss is not None]
        self._in_a_row, self._uncounted = self._in_a_row + 1, self._uncounted + 1
        usual = math.inf if self._usual_in_a_row is None else self._usual_in_a_row
        if not losses and not ends_run and self._in_a_row < _UNSURE_IN_A_ROW + 2 * usual:
            return None
        _, (source, caller), step, _ = next((x for x in suspects if x.loss is not None), suspects[-1])
        self._first_step, self._count, self._uncounted = self._first_step or step, self._count + self._uncounted, 0
        self._latest = SkippedLoss(
            step=step,
            first_step=self._first_step,
            count=self._count,
            in_a_row=self._in_a_row,
            ends_run=ends_run,
            test=Call(source=source, caller=caller) if source else None,
        )
        return Skip(self._latest, losses)


class _HeardMethod:
    """Reports a tensor when its method is looked up. A wrapper would show in the program's warnings and tracebacks."""

    def __init__(self, method: Any, skips: SkippedLosses, hear: Callable[[torch.Tensor], None]) -> None:
        self._method, self._skips, self._hear = method, skips, hear
        skip_frames_of(_HeardMethod.__get__)

    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self._method
        if self._skips.is_open and type(tensor) is torch.Tensor and tensor.numel() == 1:
            self._hear(tensor)
        return self._method.__get__(tensor, owner)
