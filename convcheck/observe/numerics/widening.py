"""Runs one call of a torch function in fp32, as `keep_fp32:` needs, and joins its result to half-precision code."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from convcheck.observe.tensors import HALF, has_half_tensor, is_plain, leaves, map_leaves, map_tensors
from convcheck.observe.wrapping import pass_through

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
OnCast = Callable[[str, torch.dtype], None]
"""Receives the name of a function, and the dtype to which its arguments are cast."""

_AUTOCAST_DEVICES = ("cpu", "cuda")
_CASTS_TO_HALF = ("half", "bfloat16")
_CASTS = (*_CASTS_TO_HALF, "to", "type", "type_as")
_ARITHMETIC = re.compile(r"__([ri]?(add|sub|mul|(true|floor)?div|mod|pow|matmul)|neg|abs|setitem|eq|ne|[lg][te])__")
_MATMUL = re.compile(r"linear|matmul|mm$|mv$|conv|attention|einsum|dot$|lstm|gru|rnn")


@dataclass
class _Copy:
    original: torch.Tensor
    wide: torch.Tensor
    version: int
    """The version of `wide` when it last had the values of `original`."""


class Widener:
    """Gives functions fp32 copies of their half-precision arguments, and writes in-place changes back.

    Each tensor is cast once until `forget`, as by `x = x.float()` at the top of a block. Its gradients from several
    uses are therefore added up in fp32.
    """

    def __init__(self, find_unrounded: Callable[[torch.Tensor], torch.Tensor | None] = lambda tensor: None) -> None:
        """`find_unrounded` returns the fp32 values of a weight, if it is a rounded copy."""
        self._find_unrounded = find_unrounded
        self.replaced: set[torch.dtype] = set()
        """The half-precision dtypes that the calls would have used."""
        self._copies: dict[tuple[int, bool], _Copy] = {}

    def forget(self) -> None:
        """Drop the copies. Call this before any other code can change their originals."""
        self._copies.clear()

    def call(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        name = getattr(function, "__name__", "")
        if name in _CASTS_TO_HALF:
            self.replaced.add(getattr(torch, name))
            function = torch.Tensor.float
        args, kwargs = map_leaves(self.widen, (args, kwargs))
        with self._defaults_in_fp32():
            result = pass_through(function, *args, **kwargs)
        # These update their running statistics without raising their versions.
        unversioned = leaves((args[1:], kwargs)) if name in ("batch_norm", "instance_norm") else []
        for copy in list(self._copies.values()):
            is_statistic = not copy.wide.requires_grad and any(x is copy.wide for x in unversioned)
            if is_statistic or copy.wide._version != copy.version:
                self._write_back(copy)
        if name == "type" and has_half_tensor(result):  # the dtype was given as a tensor class, or by its name
            return pass_through(args[0].float)
        return result

    def _write_back(self, copy: _Copy) -> None:
        pass_through(copy.original.copy_, copy.wide)
        copy.version = copy.wide._version
        for key, other in list(self._copies.items()):  # a copy of another view of that memory is now out of date
            are_plain = other is not copy and is_plain(other.original) and is_plain(copy.original)
            if are_plain and other.original.untyped_storage() is copy.original.untyped_storage():
                del self._copies[key]

    def widen(self, value: Any) -> Any:
        """Return fp32 in place of a half-precision tensor or dtype, and any other value as it is."""
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not isinstance(dtype, torch.dtype) or dtype not in HALF:
            return value
        self.replaced.add(dtype)
        if value is dtype:
            return torch.float32
        key = id(value), (with_gradients := torch.is_grad_enabled())
        if key not in self._copies:
            # A tensor that is made in inference mode has no version.
            with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
                wide = pass_through(value.float)
                if (unrounded := self._find_unrounded(value)) is not None:
                    pass_through(wide.detach().copy_, unrounded)
            self._copies[key] = _Copy(value, wide, wide._version)
        return self._copies[key].wide

    @contextmanager
    def _defaults_in_fp32(self) -> Iterator[None]:
        """Set autocast's flags directly, because leaving a `torch.autocast` block can clear its cache."""
        devices, default = list(filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)), torch.get_default_dtype()
        for device in devices:
            self.replaced.add(torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, False)
        if default in HALF:
            torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            for device in devices:
                torch.set_autocast_enabled(device, True)
            if default in HALF:
                torch.set_default_dtype(default)


def needs_widening(function: Function, args: Args, kwargs: Kwargs) -> bool:
    """Return False for a call that rounds nothing, such as `x.shape` or `x.register_hook(...)`."""
    name = getattr(function, "__name__", "")
    if name in _CASTS:
        return name != "type" or len(args) + len(kwargs) > 1
    if name == "__getitem__" or _is_view(name):
        reinterprets_bits = any(isinstance(x, torch.dtype) for x in leaves((args, kwargs)))
        # A view is exact, but its backward adds gradients up. A view of a buffer must go on sharing its memory.
        has_backward = torch.is_grad_enabled() and getattr(next(iter(args), None), "requires_grad", False)
        return has_backward and not reinterprets_bits
    if getattr(function, "__qualname__", "").startswith("Tensor") or name.startswith("__"):
        return bool(_ARITHMETIC.fullmatch(name)) or _returns_tensors(name)
    # Autograd's functions and collectives need the program's own tensors.
    return not str(getattr(function, "__module__", "")).startswith(("torch.autograd", "torch.distributed"))


def _list_schemas(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, x)._schema for x in packet.overloads()] if packet and hasattr(packet, "overloads") else []


@functools.cache
def _is_view(name: str) -> bool:
    return any(x.alias_info and not x.alias_info.is_write for schema in _list_schemas(name) for x in schema.returns)


@functools.cache
def _returns_tensors(name: str) -> bool:
    changes_only_metadata = name in ("requires_grad_", "detach_", "set_", "resize_", "t_") or "squeeze_" in name
    returned = (str(x.type) for schema in _list_schemas(name) for x in schema.returns)
    return not changes_only_metadata and any("Tensor" in x for x in returned)


def call_with_one_dtype(function: Function, args: Args, kwargs: Kwargs, on_cast: OnCast) -> Any:
    """Make a call outside the kept places, where an fp32 result of theirs may meet half-precision tensors.

    If torch refuses that mix, do as autocast does: a matmul runs in half precision, and anything else in fp32.
    """
    try:
        return pass_through(function, *args, **kwargs)
    except RuntimeError as error:
        dtypes = {x.dtype for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        half = next((x for x in HALF if x in dtypes), None)
        is_mixed = torch.float32 in dtypes and "type" in str(error).lower()
        if half is None or not is_mixed or not needs_widening(function, args, kwargs):
            raise
    name = getattr(function, "__name__", "")
    if not _MATMUL.search(name):
        on_cast(name, torch.float32)
        return Widener().call(function, args, kwargs)
    on_cast(name, half)
    args, kwargs = map_tensors(lambda x: pass_through(x.to, half) if x.dtype == torch.float32 else x, (args, kwargs))
    return pass_through(function, *args, **kwargs)


def store_in_fp32(module: nn.Module) -> None:
    """Cast a module's own weights and buffers in place, because an optimizer may already hold them.

    A sharded or quantised tensor, or a view of a flat buffer, belongs to a library and stays as it is.
    """
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        is_own = type(tensor) in (torch.Tensor, nn.Parameter) and is_plain(tensor)
        if is_own and tensor.dtype in HALF and tensor.nbytes == tensor.untyped_storage().nbytes():
            tensor.data = tensor.data.float()
