"""Intercepts an operator before torch takes it apart, or records it for backward."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from convcheck.observe.wrapping import Probing, entry_point, pass_through, uncompiled


def autograd_keys() -> list[str]:
    return ["AutogradCPU", "AutogradCUDA"] if torch.backends.cuda.is_built() else ["AutogradCPU"]


def intercept(library: torch.library.Library, overload: Any, key: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets torch's own kernel as its first argument. torch.compile calls it only with tensors of its own."""
    original = torch.library.get_kernel(overload, key)

    @uncompiled
    @entry_point
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(pass_through, original.call_boxed, keys), *args, **kwargs)

    library.impl(overload, kernel, key, with_keyset=True, allow_override=True)


def intercept_in_inference(library: torch.library.Library, overload: Any, wrapper: Callable[..., Any]) -> None:
    """At a key that every call passes, and that torch uses only for operators that make a tensor from nothing."""

    @uncompiled
    @entry_point
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        original = functools.partial(pass_through, overload.redispatch, keys.remove(torch.DispatchKey.BackendSelect))
        return wrapper(original, *args, **kwargs) if torch.is_inference_mode_enabled() else original(*args, **kwargs)

    library.impl(overload, kernel, "BackendSelect", with_keyset=True)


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
        @entry_point
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if not Probing.active:
                hear(overload, args, kwargs)
            args = _with_tensors_for_numbers(overload, args)
            if earlier is None:
                return pass_through(overload.redispatch, keys & below, *args, **kwargs)
            return pass_through(earlier.call_boxed, keys, *args, **kwargs)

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
