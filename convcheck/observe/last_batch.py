"""Remembers the model's latest inputs, so that a forward pass whose loss was inf or NaN can be repeated."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from convcheck.observe.model import wrapped_attribute
from convcheck.observe.numerics.generators import preserve_rng_state
from convcheck.observe.shards import communicates_in_backward
from convcheck.observe.wrapping import Probing, pass_through, skip_frames_of

_MAX_OTHER_MODULES = 64
"""The hook is removed if this many modules run before the model does, as in an evaluation."""


class CannotRepeat(Exception):
    """A side pass would change the job. The message says how."""


class ModelCall(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocasts: dict[str, torch.dtype]

    def repeat(self) -> Any:
        """Call the model again in eager mode, and then restore its buffers and the random generators."""
        model = self.model
        while inner := wrapped_attribute(model):
            model = getattr(model, inner)
        if any(map(communicates_in_backward, model.modules())):
            raise CannotRepeat("another forward pass of a sharded model would run collectives")
        with ExitStack() as stack:
            for buffer in model.buffers():
                stack.callback(buffer.detach().copy_, buffer.detach().clone())
            for context in (preserve_rng_state(), torch.enable_grad(), torch.compiler.set_stance("force_eager")):
                stack.enter_context(context)  # type: ignore[arg-type]
            for device, dtype in self.autocasts.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            return pass_through(model, *self.args, **self.kwargs)


class LastBatch:
    """Uses a global hook that removes itself at the model's call. A hook on the model would be saved with it.

    `on_forward` is called with the model before it runs, or with None if the hook has given up waiting for it.
    """

    def __init__(self, on_forward: Callable[[nn.Module | None], object]) -> None:
        self.call: ModelCall | None = None
        """The first module that has run with gradients since the last backward pass."""
        self.thread: int | None = None
        self._on_forward = on_forward
        self._other_modules = 0
        skip_frames_of(self._remember)
        # The hook comes and goes in every step, and a new handle would cost far more than the entry that it stands for.
        with nn.modules.module.register_module_forward_pre_hook(self._remember) as handle:
            self._hooks, self._hook_id = cast(dict[int, Any], handle.hooks_dict_ref()), handle.id

    def expect(self) -> None:
        """Wait for the next call of the model in this thread. If `call` is set, wait for that same model."""
        if self._hook_id not in self._hooks:
            self._hooks[self._hook_id] = self._remember
            self._other_modules, self.thread = 0, threading.get_ident()

    def stop_expecting(self) -> None:
        self._hooks.pop(self._hook_id, None)

    def _remember(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or Probing.active or threading.get_ident() != self.thread:
            return
        is_model = module is self.call.model if self.call else bool(module._modules or module._parameters)
        if is_model and torch.is_grad_enabled():
            self.stop_expecting()
            self._on_forward(module)
            kwargs = sys._getframe(1).f_locals.get("kwargs", {})  # torch does not pass them to a global hook
            autocasts = {x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)}
            self.call = ModelCall(module, args, kwargs, autocasts)
        elif not self.call:
            self._other_modules += 1
            if self._other_modules >= _MAX_OTHER_MODULES:
                self.stop_expecting()
                self._on_forward(None)
