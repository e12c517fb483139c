"""Measurements that stay on their device until one transfer fetches them all."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from convcheck.numerics.determinism import tensor_bytes


@dataclass
class Named:
    """A vector that is fetched as a mapping from names to numbers."""

    names: list[str]
    values: torch.Tensor


def norm(tensor: torch.Tensor) -> torch.Tensor:
    flat = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().reshape(-1)
    flat = flat.abs().float() if flat.is_complex() else flat.float()
    # torch.norm sums large CPU tensors naively, with an error that depends on the instruction set.
    return torch.dot(flat, flat).sqrt()


def norms(tensors: dict[str, torch.Tensor]) -> Named:
    values = list(tensors.values())
    if not values:
        return Named([], torch.zeros(0))
    if all(x.is_cuda and not x.is_sparse and x.dtype == torch.float32 for x in values):
        each = torch._foreach_norm([x.detach() for x in values])  # one kernel launch instead of hundreds
    else:
        each = tuple(norm(x) for x in values)
    return Named(list(tensors), torch.stack([value.to(each[0].device) for value in each]))


def distances(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> Named:
    """The norm of each difference. `before` is overwritten."""
    if not after or not all(x.is_cpu for x in after.values()):
        return norms({name: before[name].sub_(x) for name, x in after.items()})
    # One tensor at a time, so that its difference is still in the cache when its norm is taken.
    return Named(list(after), torch.stack([norm(before[name].sub_(x)) for name, x in after.items()]))


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    size = expected.detach().abs().max().float().clamp_min(1e-30) if expected.numel() else 1.0
    return norm((got.float() - expected.float()) / size) / norm(expected.float() / size).clamp_min(1e-30)


def fetch(record: Any) -> Any:
    """The same nested lists and mappings with numbers in place of tensors, by one transfer from each device."""
    leaves, shape = tree_flatten(record)
    waiting: dict[torch.device, list[tuple[int, torch.Tensor]]] = {}
    for at, leaf in enumerate(leaves):
        tensor = leaf.values if isinstance(leaf, Named) else leaf
        if isinstance(tensor, torch.Tensor):
            waiting.setdefault(tensor.device, []).append((at, tensor))
    for entries in waiting.values():
        numbers = iter(torch.cat([tensor.detach().reshape(-1).double() for _, tensor in entries]).tolist())
        for at, tensor in entries:
            values = [next(numbers) for _ in range(tensor.numel())]
            if isinstance(leaves[at], Named):
                leaves[at] = dict(zip(leaves[at].names, values, strict=True))
            else:
                leaves[at] = values[0] if len(values) == 1 else values
    return tree_unflatten(leaves, shape)


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """Equal only for bit-identical tensors, in any order."""
    dense = (x.to_dense() if x.is_sparse else x for x in tensors)
    return f"{sum(zlib.crc32(tensor_bytes(x)) for x in dense):x}"
