"""Walks the lists, tuples and dicts in which programs pass tensors around."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch


def leaves(value: Any) -> list[Any]:
    if isinstance(value, (dict, list, tuple)):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [value]


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_leaves(change, item)
        return changed
    if isinstance(value, (list, tuple)):
        items = [map_leaves(change, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return change(value)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)
