"""Intercepts an operator before torch takes it apart, or records it for backward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from convcheck.observe.numerics.blame import ours, theirs
from convcheck.observe.numerics.uncompiled import uncompiled


def autograd_keys() -> list[str]:
    return ["AutogradCPU", "AutogradCUDA"] if torch.backends.cuda.is_built() else ["AutogradCPU"]


def intercept(library: torch.library.Library, overload: Any, key: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets torch's own kernel as its first argument. torch.compile calls it only with tensors of its own."""
    original = torch.library.get_kernel(overload, key)

    @uncompiled
    @ours
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(theirs, original.call_boxed, keys), *args, **kwargs)

    library.impl(overload, kernel, key, with_keyset=True, allow_override=True)


def intercept_in_inference(library: torch.library.Library, overload: Any, wrapper: Callable[..., Any]) -> None:
    """At a key that every call passes, and that torch uses only for operators that make a tensor from nothing."""

    @uncompiled
    @ours
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        original = functools.partial(theirs, overload.redispatch, keys.remove(torch.DispatchKey.BackendSelect))
        return wrapper(original, *args, **kwargs) if torch.is_inference_mode_enabled() else original(*args, **kwargs)

    library.impl(overload, kernel, "BackendSelect", with_keyset=True)
