"""Remembers the model's latest inputs, so that a forward pass whose loss was inf or NaN can be repeated."""

from __future__ import annotations

import gc
import sys
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from convcheck.observe.model import wrapped_attribute
from convcheck.observe.numerics.generators import preserve_rng_state
from convcheck.observe.shards import communicates_in_backward
from convcheck.observe.watching.interceptor import CannotRepeat
from convcheck.observe.watching.losses import Reading, is_loss
from convcheck.observe.wrapping import skip_frames_of

_MAX_OTHER_MODULES = 64
"""The hook is removed if this many modules run before the model does, as in an evaluation."""


class _Call(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocasts: dict[str, torch.dtype]


class LastBatch:
    """Uses a global hook that removes itself at the model's call. A hook on the model would be saved with it."""

    def __init__(self) -> None:
        self._hook: Any = None
        self._other_modules = 0
        self._call: _Call | None = None
        self._suspects: list[tuple[Reading, _Call]] = []
        """The calls of this step whose loss is not known to be finite."""
        skip_frames_of(self._remember)

    def expect(self) -> None:
        if self._hook is None:
            self._hook, self._other_modules = nn.modules.module.register_module_forward_pre_hook(self._remember), 0

    def stop_expecting(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _remember(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        self._other_modules += 1
        is_model = torch.is_grad_enabled() and bool(module._modules or module._parameters)
        if is_model:
            kwargs = sys._getframe(1).f_locals.get("kwargs", {})  # torch does not pass them to a global hook
            autocasts = {x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)}
            self._call = _Call(module, args, kwargs, autocasts)
        if is_model or self._other_modules >= _MAX_OTHER_MODULES:
            self.stop_expecting()

    def pair_with(self, loss: Reading) -> None:
        suspects = [*self._suspects, *([(loss, self._call)] if self._call else [])]
        self._suspects = [x for x in suspects if not x[0].is_ready or x[0].is_known_non_finite][-_MAX_OTHER_MODULES:]
        self._call = None

    def find_unused_loss(self) -> torch.Tensor | None:
        """If no backward pass has followed the model's last call, return the newest number that autograd tracks."""
        tracked = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.grad_fn) if self._call else ()
        losses = [x for x in tracked if is_loss(x)]
        return max(losses, key=lambda x: x.grad_fn._sequence_nr(), default=None)  # type: ignore[union-attr]

    def forget(self) -> None:
        self._suspects = []

    def has_non_finite_loss(self) -> bool:
        """On a GPU the loss has usually arrived by the time of the update. If it has not, this does not wait."""
        return any(loss.is_known_non_finite for loss, _ in self._suspects)

    def repeat(self) -> Any:
        """Call the model again in eager mode, and then restore its buffers and the random generators."""
        model, args, kwargs, autocasts = next(call for loss, call in self._suspects if loss.is_known_non_finite)
        while inner := wrapped_attribute(model):
            model = getattr(model, inner)
        if any(map(communicates_in_backward, model.modules())):
            raise CannotRepeat("another forward pass of a sharded model would run collectives")
        self.stop_expecting()
        with ExitStack() as stack:
            for buffer in model.buffers():
                stack.callback(buffer.detach().copy_, buffer.detach().clone())
            for context in (preserve_rng_state(), torch.enable_grad(), torch.compiler.set_stance("force_eager")):
                stack.enter_context(context)  # type: ignore[arg-type]
            for device, dtype in autocasts.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            return model(*args, **kwargs)
