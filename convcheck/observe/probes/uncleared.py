"""Gradients that a step adds to, although they were meant for another.

It looks at the gradients, not at calls of zero_grad, since there are many ways to clear them. Where the program has
dropped, replaced or changed one, that costs no arithmetic. Only one that seems untouched is sampled.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from convcheck.observe.listener import Backward, Update
from convcheck.observe.measure import fetch, stack_on_one_device
from convcheck.observe.model import parameter_names
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.recording.trained import optimizer_tensors
from convcheck.observe.shards import local_tensor
from convcheck.observe.source import find_running_lines
from convcheck.observe.wrapping import Probing, around
from convcheck.trace.flaw_events import Uncleared
from convcheck.trace.watch import Watch

_SAMPLE = 256
"""Elements of each gradient: enough to tell it from zeros, and from another gradient."""
_SAME_DIRECTION = 0.99
"""A cosine. Unscaling and clipping keep a gradient's direction, and writing another over it does not."""
_LONGEST_WAIT = 16
"""Steps. An optimizer that has not stepped for so long is taken to be retired, and its gradients are let go."""


@dataclass(slots=True)
class _LeftOver:
    """A gradient that the program has not been seen to touch since a step."""

    tensor: torch.Tensor
    left_by: Literal["last step", "other optimizer"]
    step: int
    memory: weakref.ref[Any]
    version: int
    sample: torch.Tensor | None = None
    never_zero: torch.Tensor | bool = True
    """As each backward began. `.data.zero_()` shows only so, and so does an optimizer that clears as it steps."""
    added_to: torch.Tensor | bool = False

    def is_untouched(self) -> bool:
        gradient = self.tensor.grad
        return gradient is not None and gradient._version == self.version and _memory(gradient) is self.memory()


class UnclearedGradients(Probe):
    name = "uncleared gradients"

    def __init__(self, watch: Watch, emit: Emit) -> None:
        super().__init__(watch, emit)
        self._on = bool(self.plan.steps)
        self._tensors: weakref.WeakKeyDictionary[Optimizer, list[torch.Tensor]] = weakref.WeakKeyDictionary()
        self._stepped: set[int] = set()
        """The optimizers that have stepped since the last backward."""
        self._left: dict[int, _LeftOver] = {}
        self._resting: set[int] = set()
        """Tensors that have been sampled. They wait for the next planned step, so that ordinary steps stay cheap."""
        self._of_other: Uncleared | None = None
        self._lines: tuple[str | None, str | None] = None, None
        self._step = 1
        if self._on:
            self._watch_skips()
            self._watch_lines()

    def give_up(self, step: int, reason: str, rerun: bool = False, due: bool = True) -> None:
        super().give_up(step, reason, rerun, due)
        self._on, self._left = False, {}

    def _watch_lines(self) -> None:
        @around("backward", torch.autograd)
        def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
            if self._left and self._lines[0] is None:  # reentrant checkpointing nests backwards
                self._lines = find_running_lines()
            return original(*args, **kwargs)

    def _watch_skips(self) -> None:
        """A skipped step reaches no optimizer, and an inf that is left over makes every later step skip too."""

        @around("step", torch.amp.GradScaler)
        def step(original: Any, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            result = original(scaler, optimizer, *args, **kwargs)
            while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
                optimizer = optimizer.optimizer  # type: ignore[attr-defined]
            if self._on and scaler.is_enabled() and not Probing.active and id(optimizer) not in self._stepped:
                tensors = self._tensors.get(optimizer) or optimizer_tensors(optimizer)
                self._judge(self._step, tensors)
                self._mark_spent(optimizer, tensors)
            return result

    def backward_begins(self, backward: Backward) -> None:
        if not self._on:
            return
        self._step = backward.step
        # Where both stepped after this backward, the slower of the two accumulates on purpose.
        if self._of_other and len(self._stepped) == 1:
            self.emit(self._of_other)
        self._of_other = None
        if self.is_due(backward.step):
            self._resting.clear()
            self.done(backward.step)
        self._drop_touched()
        if self._stepped:
            for optimizer, tensors in self._tensors.items():
                if id(optimizer) not in self._stepped:
                    self._mark([x for x in tensors if id(x) not in self._left], "other optimizer")
            self._stepped.clear()
        if not self._left:
            return
        self._lines = None, None
        with self.running(backward.step):
            for left in self._left.values():
                left.sample = _sample(left.tensor)
                left.never_zero = left.sample.any() & left.never_zero

    def _drop_touched(self) -> None:
        for key, left in list(self._left.items()):
            if not left.is_untouched() or self._step - left.step > _LONGEST_WAIT:
                del self._left[key]
                if left.sample is not None:
                    self._resting.add(key)

    def backward_ends(self, backward: Backward) -> None:
        if not self._left:
            return
        with self.running(backward.step):
            for key, left in list(self._left.items()):
                gradient, sample = left.tensor.grad, _sample(left.tensor)
                if gradient is None or left.sample is None or sample.shape != left.sample.shape:
                    del self._left[key]  # an optimizer has stepped within backward, or FSDP has resharded
                    continue
                left.added_to = (sample != left.sample).any() | left.added_to
                left.sample, left.memory, left.version = sample, weakref.ref(_memory(gradient)), gradient._version

    def update_begins(self, update: Update) -> None:
        if self._on and self._left:
            self._judge(update.step, _receivers(update))

    def update_ends(self, update: Update) -> None:
        if self._on:
            self._mark_spent(update.optimizer, _receivers(update))

    def _mark_spent(self, optimizer: Optimizer, tensors: list[torch.Tensor]) -> None:
        self._tensors[optimizer] = tensors
        self._stepped.add(id(optimizer))
        self._mark(tensors, "last step")

    def _mark(self, tensors: list[torch.Tensor], left_by: Literal["last step", "other optimizer"]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._resting and (gradient := tensor.grad) is not None:
                memory = weakref.ref(_memory(gradient))
                self._left[id(tensor)] = _LeftOver(tensor, left_by, self._step, memory, gradient._version)

    def _judge(self, step: int, tensors: list[torch.Tensor]) -> None:
        marked = [self._left.pop(id(x)) for x in tensors if id(x) in self._left]
        sampled = [left for left in marked if left.sample is not None]
        if not sampled:
            return
        self._resting.update(id(left.tensor) for left in sampled)
        with self.running(step):
            if not (kept := _still_there(sampled)):
                return
            left_by = kept[0].left_by
            names = parameter_names()
            listed = [names.get(id(x.tensor), f"a tensor of shape {list(x.tensor.shape)}") for x in kept]
            event = Uncleared(step=step, tensors=listed, left_by=left_by, source=self._lines[0], caller=self._lines[1])
            if left_by == "last step":
                self.emit(event)
            else:
                self._of_other = event


def _receivers(update: Update) -> list[torch.Tensor]:
    """Backward adds to the model's own parameters, also where the optimizer holds their masters."""
    return [x.held if x.parameter is None else x.parameter for x in update.trained.values()]


def _memory(gradient: torch.Tensor) -> object:
    """Tells a gradient from one that replaces it. torch refuses to swap a tensor that is itself weakly referenced."""
    own = local_tensor(gradient)
    return own.untyped_storage() if type(own) is torch.Tensor and own.layout == torch.strided else own


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.grad is None:
        return torch.zeros(0, device="cpu")
    gradient = local_tensor(tensor.grad).detach()
    if gradient.is_sparse:
        gradient = gradient.coalesce().values().sum(0)
    flat = (gradient.real if gradient.is_complex() else gradient).reshape(-1)
    # An odd stride, so that it does not follow one column.
    sample: torch.Tensor = flat[:: (len(flat) // _SAMPLE) | 1].to(torch.float64, copy=True)
    return sample


def _still_there(sampled: list[_LeftOver]) -> list[_LeftOver]:
    """Those that backward added to, if the optimizer is about to get what backward left."""
    rows = []
    for left in sampled:
        then, now = left.sample, _sample(left.tensor)
        if then is not None and then.shape == now.shape:
            is_left = torch.as_tensor(left.never_zero & left.added_to).double()
            rows.append(
                (left, stack_on_one_device([is_left, (then * now).sum(), then.square().sum(), now.square().sum()]))
            )
    numbers = fetch([row for _, row in rows])
    kept = [(left, row) for (left, _), row in zip(rows, numbers, strict=True) if row[0]]
    product, then_squared, now_squared = (sum(row[at] for _, row in kept) for at in (1, 2, 3))
    # Both comparisons are false of an inf or a NaN, which is still there too.
    if now_squared == 0 or product < _SAME_DIRECTION * (then_squared * now_squared) ** 0.5:
        return []
    return [left for left, _ in kept]
