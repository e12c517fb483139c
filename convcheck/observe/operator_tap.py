"""Hears of a few ATen operators from the dispatcher, where it changes neither their results nor a compiled graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from convcheck.observe.measure import digest
from convcheck.observe.numerics.blame import Probing, ours, theirs
from convcheck.observe.numerics.uncompiled import uncompiled

Hear = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]
"""Gets the overload and its arguments, before it runs, in whichever thread calls it."""


class OperatorTap:
    """It lasts as long as this object. It needs the private names of "kernels"."""

    def __init__(self, overloads: Iterable[Any], hear: Hear) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for overload in overloads:
            try:
                self._register(overload, hear, None)
            except RuntimeError:  # it has an interceptor already, which must go on running
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._register(overload, hear, torch.library.get_kernel(overload, "BackendSelect"))

    def _register(self, overload: Any, hear: Hear, earlier: Any) -> None:
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        @uncompiled
        @ours
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if not Probing.active:
                hear(overload, args, kwargs)
            args = _with_tensors_for_numbers(overload, args)
            if earlier is None:
                return theirs(overload.redispatch, keys & below, *args, **kwargs)
            return theirs(earlier.call_boxed, keys, *args, **kwargs)

        self._library.impl(overload, kernel, "BackendSelect", with_keyset=True, allow_override=earlier is not None)


def _with_tensors_for_numbers(overload: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """In `x.mul_(0.5)` torch wraps the number in a tensor. A Python kernel gets it bare, and cannot pass that on."""
    lead = next(filter(torch.is_tensor, args), None)

    def wrapped(value: Any, argument: Any) -> Any:
        if lead is None or not isinstance(value, (int, float)) or not isinstance(argument.type, torch.TensorType):
            return value
        # A tensor with no dimensions takes part as the number would, unless the others have none either.
        is_exact = lead.ndim and lead.is_floating_point()
        return torch.tensor(value, dtype=torch.float64 if is_exact else torch.result_type(lead, value), device="cpu")

    return tuple(map(wrapped, args, overload._schema.arguments))


def generator_state(generator: torch.Generator | None, device: torch.device) -> str | None:
    """Equal states give equal draws, and reading one does not wait for a GPU as reading the draws would."""
    if device.type == "cpu":
        return digest([(generator or torch.default_generator).get_state()])
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return None
    return digest([generator.get_state() if generator else torch.cuda.get_rng_state(device)])
