"""Whether a copy of a module can run without touching anything that the program still uses.

A copy has tensors and containers of its own. It shares all else: globals, closures, classes and other objects. So
the code that it would run is read for any way to reach those. In doubt, the answer is no.
"""

from __future__ import annotations

import builtins
import dis
import enum
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from convcheck.observe.tensors import leaves

_LIBRARIES = ("torch", "torchvision", "einops", "math", "operator", "functools", "itertools", "typing")
_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, torch.dtype, torch.device)
_REACH_OUT = {
    "print",
    "open",
    "input",
    "next",
    "setattr",
    "delattr",
    "getattr",
    "exec",
    "eval",
    "globals",
    "vars",
    "type",
}
_REACH_OUT_BY_ATTRIBUTE = {"__class__", "__dict__", "__globals__", "manual_seed", "distributed", "save"}
_WRITES = {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_WRITING_METHODS = {
    "append",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
    "clear",
    "update",
    "setdefault",
    "reverse",
}


def is_pure(module: nn.Module) -> bool:
    return _Reading(module).is_safe_attribute("forward", writes=True) and all(map(is_pure, module.children()))


def from_library(value: Any) -> bool:
    if isinstance(value, FunctionType):  # functools.wraps copies __module__, but not the globals
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0] in _LIBRARIES and not isinstance(value, (torch.Tensor, torch.Generator))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class _Reading:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._seen: set[int] = set()

    def _is_safe(self, value: Any, writes: bool) -> bool:
        """Of something that the copy shares, in the hands of code that `writes` to objects or does not."""
        value = value.fget if isinstance(value, property) else value
        value = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
        if isinstance(value, _CONSTANTS):
            return True
        if isinstance(value, (tuple, list, dict)):
            frozen = isinstance(value, tuple) or not writes
            return frozen and all(
                self._is_safe(x, writes) for x in (value.values() if isinstance(value, dict) else value)
            )
        if isinstance(value, FunctionType) and from_library(value):
            return self._is_safe(getattr(value, "__wrapped__", None), writes)  # the program's, under torch.no_grad()
        if isinstance(value, FunctionType):
            return vars(value).keys() <= {"__wrapped__"} and self._is_pure_function(value)
        if inspect.isclass(value) and issubclass(value, torch.autograd.Function) and not writes:
            methods = [getattr(value, name) for name in ("forward", "setup_context", "backward")]
            return all(self._is_safe(method, writes) for method in methods)
        if inspect.isclass(value) and issubclass(value, nn.Module) and not writes:
            return True  # for super() and isinstance
        shareable = inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value)
        return shareable and not inspect.ismethod(value) and from_library(value)

    def _is_pure_function(self, function: FunctionType) -> bool:
        if id(function) in self._seen:
            return True
        self._seen.add(id(function))
        code = list(_instructions(function.__code__))
        attributes = {x.argval for x in code if x.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")}
        names = {x.argval for x in code if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if names & _REACH_OUT or attributes & _REACH_OUT_BY_ATTRIBUTE:
            return False
        for x in code:
            if x.opname in ("STORE_GLOBAL", "IMPORT_NAME") or (x.opname == "STORE_DEREF" and x.argval in cells):
                return False
        writes = any(x.opname in _WRITES for x in code) or bool(attributes & _WRITING_METHODS)
        shared = [
            function.__globals__.get(name)
            for name in names
            if name in function.__globals__ or not hasattr(builtins, name)
        ]
        shared += [cell.cell_contents for name, cell in cells.items() if name != "__class__"]
        shared += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return all(self._is_safe(x, writes) for x in shared) and all(
            self.is_safe_attribute(x, writes) for x in attributes
        )

    def is_safe_attribute(self, name: str, writes: bool) -> bool:
        """The name may well be another object's. Then it is none of the module's, and passes."""
        if name in vars(self._module):
            return all(torch.is_tensor(x) or self._is_safe(x, writes) for x in leaves(vars(self._module)[name]))
        # Every class's version, since one may call the next through super().
        versions = [vars(kind)[name] for kind in type(self._module).__mro__[:-1] if name in vars(kind)]
        return all(self._is_safe(version, writes) for version in versions)
