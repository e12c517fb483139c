"""Finds the tensors in a batch or an output that is an object, such as a graph, a dataclass or a distribution.

No library is known by name. An object is read through its instance attributes, so none of its own code runs: a lazy
operator is not evaluated, and a property draws no random numbers.
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from convcheck.observe.tensors import HALF, has_half_tensor, leaves, map_tensors
from convcheck.observe.wrapping import pass_through

_NOT_OPENED = (torch.Tensor, nn.Module, torch.optim.Optimizer, Dataset, DataLoader, type, types.ModuleType)
_MOST_OBJECTS = 256
"""An argument may refer to the whole program, as a trainer or a logger does, so the search is limited."""
_MOST_ITEMS, _MOST_LEVELS = 256, 3
"""An attribute with more items or levels than this is a vocabulary or a dataset, and not a part of one batch."""


def find_tensors(value: Any) -> list[torch.Tensor]:
    """Return the tensors in nested lists, tuples and dicts, followed by any further ones inside their objects."""
    direct = [x for x in leaves(value) if isinstance(x, torch.Tensor)]
    inner = {id(x): x for _, held in _find_objects(value) for x in leaves(held) if isinstance(x, torch.Tensor)}
    for tensor in direct:
        inner.pop(id(tensor), None)
    return direct + list(inner.values())


def widen_to_fp32(value: Any) -> Any:
    """Return the value with its half-precision tensors cast to fp32.

    Lists, tuples and dicts are copied. An object is changed in place, because the program may already hold it, as it
    does a TensorDict that a module writes to.
    """

    @functools.cache  # a tensor that is held twice must remain one tensor
    def widen(x: torch.Tensor) -> Any:
        # `pass_through` makes the cast count as the program's, so that the shadow step follows the values through it.
        return pass_through(x.float) if x.dtype in HALF else x

    for holder, attributes in _find_objects(value):
        kind: type = type(holder)
        for name, attribute in attributes.items():
            if not has_half_tensor(attribute):
                continue
            if name in _list_slots(kind):
                object.__setattr__(holder, name, map_tensors(widen, attribute))
            else:
                vars(holder)[name] = map_tensors(widen, attribute)
    return map_tensors(widen, value) if has_half_tensor(value) else value


def _find_objects(value: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each object that the value leads to, with its attributes. The nearest come first."""
    waiting = leaves(value)
    seen: set[int] = set()
    for candidate in waiting:
        if id(candidate) in seen or not (attributes := _read_attributes(candidate)):
            continue
        seen.add(id(candidate))
        yield candidate, attributes
        if len(seen) == _MOST_OBJECTS:
            return
        waiting += leaves(attributes)


def _read_attributes(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    if not _may_hold_data(kind):
        return {}
    attributes = dict(vars(value)) if kind.__dictoffset__ else {}
    for name in _list_slots(kind):
        with contextlib.suppress(AttributeError):  # a slot may be empty
            attributes[name] = object.__getattribute__(value, name)
    return {name: x for name, x in attributes.items() if _is_searchable(x, _MOST_LEVELS)}


@functools.cache
def _may_hold_data(kind: type) -> bool:
    # A key-value cache holds activations, and the model writes to it again in the dtype that it left there.
    return not issubclass(kind, _NOT_OPENED) and not any(x.__name__.endswith("Cache") for x in kind.__mro__)


@functools.cache
def _list_slots(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _is_searchable(value: Any, levels: int) -> bool:
    if type(value) in weakref.ProxyTypes:  # even `isinstance` raises on a proxy whose object is gone
        return False
    if not isinstance(value, (dict, list, tuple)):
        return True
    items = value.values() if isinstance(value, dict) else value
    return levels > 0 and len(value) <= _MOST_ITEMS and all(_is_searchable(x, levels - 1) for x in items)
