"""Intercepts single ATen operators by registering Python kernels with torch's dispatcher.

Unlike a dispatch mode, a registered kernel costs other operators nothing, applies in every thread, and does not change
what torch.compile traces. A registration lasts as long as the `torch.library.Library` that it was made with.

An interceptor is called as `interceptor(next_kernel, *args, **kwargs)`, and calls `next_kernel` to run the operator.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from convcheck.observe.wrapping import Probing, entry_point, pass_through, uncompiled

Interceptor = Callable[..., Any]
TapCallback = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]
"""Receives the overload and its arguments before the operator runs, in the thread that calls it."""


class NextKernel:
    """The kernel that torch would have run for this call without the interceptor."""

    def __init__(self, kernel: Callable[..., Any], keys: Any) -> None:
        self._kernel, self._keys = kernel, keys

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return pass_through(self._kernel, self._keys, *args, **kwargs)

    def for_overload(self, overload: Any) -> NextKernel:
        """Return the kernel of another overload for the same device. This is valid only below autograd."""
        return NextKernel(overload.redispatch, self._keys)


def new_library() -> torch.library.Library:
    return torch.library.Library("aten", "IMPL")


def intercept_above_autograd(
    library: torch.library.Library, overload: Any, interceptor: Interceptor, devices: Iterable[str] = ("CPU", "CUDA")
) -> None:
    """Intercept an operator before torch decomposes it or records it for backward. Inference mode bypasses this."""
    for device in devices:
        if device == "CPU" or torch.backends.cuda.is_built():
            key = f"Autograd{device}"
            _register(library, overload, key, interceptor, torch.library.get_kernel(overload, key))


def intercept_below_autograd(library: torch.library.Library, overload: Any, interceptor: Interceptor) -> None:
    """Intercept an operator just above the device's kernel. This needs the private names of the "kernels" feature.

    Every call goes through the BackendSelect dispatch key, where torch itself has kernels only for factory functions.
    """
    try:
        _register(library, overload, "BackendSelect", interceptor, None)
    except RuntimeError:  # the operator already has an interceptor, which must keep running
        with warnings.catch_warnings(action="ignore"):
            earlier = torch.library.get_kernel(overload, "BackendSelect")
            _register(library, overload, "BackendSelect", interceptor, earlier)


def intercept_cpu_autocast(library: torch.library.Library, overload: Any, interceptor: Interceptor) -> None:
    """Intercept an operator that the CPU's autocast leaves alone, whenever that autocast is enabled."""
    _register(library, overload, "AutocastCPU", interceptor, None)


def _register(library: torch.library.Library, overload: Any, key: str, interceptor: Interceptor, replaced: Any) -> None:
    """Register the interceptor. `replaced` is the key's current kernel, or None to continue at the keys below."""
    below = None if replaced is not None else torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, key))

    @uncompiled
    @entry_point
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if replaced is None:
            return interceptor(NextKernel(overload.redispatch, keys & below), *args, **kwargs)
        return interceptor(NextKernel(replaced.call_boxed, keys), *args, **kwargs)

    library.impl(overload, kernel, key, with_keyset=True, allow_override=replaced is not None)


class OperatorTap:
    """Reports the program's calls of some operators without changing them, for as long as this object is alive."""

    def __init__(self, overloads: Iterable[Any], callback: TapCallback) -> None:
        self._library = new_library()
        for overload in overloads:
            intercept_below_autograd(self._library, overload, functools.partial(_report_and_run, overload, callback))


def _report_and_run(overload: Any, callback: TapCallback, next_kernel: NextKernel, /, *args: Any, **kwargs: Any) -> Any:
    if not Probing.active:
        callback(overload, args, kwargs)
    return next_kernel(*_wrap_numbers(overload, args), **kwargs)


def _wrap_numbers(overload: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Wrap scalars in tensors again. torch wraps the 0.5 of `x.mul_(0.5)`, but unwraps it for a Python kernel."""
    first = next(filter(torch.is_tensor, args), None)

    def wrap(value: Any, argument: Any) -> Any:
        if first is None or not isinstance(value, (int, float)) or not isinstance(argument.type, torch.TensorType):
            return value
        # A 0-dim tensor promotes types as the number would, unless the other operand is 0-dim too.
        is_exact = first.ndim and first.is_floating_point()
        return torch.tensor(value, dtype=torch.float64 if is_exact else torch.result_type(first, value), device="cpu")

    return tuple(map(wrap, args, overload._schema.arguments))
