"""Measurements that stay on their device until one transfer fetches them all."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch

from convcheck.observe import private
from convcheck.observe.shards import local_tensor
from convcheck.observe.tensors import HALF, dtype_name, inner_tensors, leaves, map_leaves

_FOREACH_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_COARSEST_FIRST = sorted(HALF, key=lambda dtype: -torch.finfo(dtype).eps)
_SAMPLE = 1024
"""Elements of each tensor. Far fewer tell values that were rounded from values that were not."""


@dataclass
class Named:
    """A vector that is fetched as a mapping from names to numbers."""

    names: list[str]
    values: torch.Tensor

    def extend(self, other: Named) -> None:
        if other.names:
            # Even an empty tensor makes the host wait, when it is sent to a GPU.
            self.values = torch.cat([self.values.to(other.values), other.values]) if self.names else other.values
            self.names += other.names


class Noted:
    """One number that the observer needs too. It gets its value when its event is written, with no further wait."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values
        self.value: float | None = None


def later(value: torch.Tensor | Named | Noted) -> Any:
    """Stands in an event for the number, the list or the mapping that it becomes when the event is written."""
    return value


def norm(tensor: torch.Tensor) -> torch.Tensor:
    flat = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().reshape(-1)
    flat = flat.abs().float() if flat.is_complex() else flat.float()
    if not flat.is_cpu:  # cuBLAS's dot takes no more than 2^31 elements
        size: torch.Tensor = torch.linalg.vector_norm(flat)
        return size
    # torch.norm sums large CPU tensors naively, with an error that depends on the instruction set.
    return torch.dot(flat, flat).sqrt()


def stack_on_one_device(values: Sequence[torch.Tensor]) -> torch.Tensor:
    """A model may lie on several devices."""
    device = values[0].device
    return torch.stack([x if x.device == device else x.to(device) for x in values])


def _in_one_launch(tensors: Iterable[torch.Tensor]) -> bool:
    """On a GPU, a kernel launch for each of hundreds of tensors would cost more than the measuring."""
    plain = all(x.is_cuda and not x.is_sparse and x.dtype in _FOREACH_DTYPES for x in tensors)
    return plain and not private.find_missing("foreach")


def _by_dtype(tensors: dict[str, torch.Tensor]) -> Iterable[list[str]]:
    """A list of mixed dtypes or devices would send torch down its slow path."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault((tensor.dtype, tensor.device), []).append(name)
    return groups.values()


@torch.no_grad()
def norms(tensors: dict[str, torch.Tensor]) -> Named:
    if not tensors:
        return Named([], torch.zeros(0, device="cpu"))
    if not _in_one_launch(tensors.values()):
        return Named(list(tensors), stack_on_one_device([norm(x) for x in tensors.values()]))
    return _each_norm(tensors, 2)


def _each_norm(tensors: dict[str, torch.Tensor], order: int) -> Named:
    sizes: dict[str, torch.Tensor] = {}
    for names in _by_dtype(tensors):
        sizes.update(zip(names, torch._foreach_norm([tensors[x] for x in names], order, torch.float32), strict=True))
    return Named(list(tensors), stack_on_one_device([sizes[name] for name in tensors]))


def keep(kept: dict[str, torch.Tensor], tensors: dict[str, torch.Tensor]) -> None:
    """Copies the tensors, in fp32 at least. The memory of the last call is used again."""
    for name, tensor in tensors.items():
        if name not in kept:
            kept[name] = torch.empty_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
    if _in_one_launch(tensors.values()):
        for names in _by_dtype(tensors):
            torch._foreach_copy_([kept[x] for x in names], [tensors[x] for x in names])
    else:
        for name, tensor in tensors.items():
            kept[name].copy_(tensor)


@torch.no_grad()
def distances(
    before: dict[str, torch.Tensor], after: dict[str, torch.Tensor], with_sums: bool, in_place: bool
) -> tuple[Named, Named]:
    """The norm of each difference, and its absolute sum. `before` is spent; if `in_place`, it holds the differences."""
    if not after:
        return norms({}), norms({})
    if _in_one_launch(after.values()):
        for names in _by_dtype(after):
            torch._foreach_sub_([before[x] for x in names], [after[x] for x in names])
        differences = {name: before[name] for name in after}
        return norms(differences), _each_norm(differences, 1) if with_sums else norms({})
    sizes, sums = [], []
    for name, x in after.items():  # one at a time, so that each difference is measured while it is in the cache
        difference = before[name].sub_(x) if in_place else before[name] - x
        sizes.append(norm(difference))
        if with_sums:
            sums.append((difference.abs() if in_place or x.is_complex() else difference.abs_()).sum().float())
    return Named(list(after), stack_on_one_device(sizes)), Named(
        list(after), stack_on_one_device(sums)
    ) if sums else norms({})


def spacings(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """At least the norm of the gaps between each tensor's elements and the next numbers of its dtype."""
    found: dict[str, torch.Tensor] = {}
    for names in _by_dtype(tensors):
        sizes = norms({name: tensors[name] for name in names}).values * torch.finfo(tensors[names[0]].dtype).eps
        found.update(zip(names, sizes.unbind(), strict=True))
    return found


def find_coarsest_dtype(tensors: list[torch.Tensor]) -> str:
    """The coarsest dtype that holds all of their values exactly."""
    device = tensors[0].device
    flat = (x.detach().reshape(-1).real for x in tensors)
    samples = [x[:: max(len(x) // _SAMPLE, 1)].to(device, torch.float32) for x in flat]
    sample = torch.cat(samples).cpu().nan_to_num(0, 0, 0)
    return dtype_name(next((dtype for dtype in _COARSEST_FIRST if (sample.to(dtype) == sample).all()), torch.float32))


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    wanted = expected.detach().float()
    size = torch.stack(wanted.aminmax()).abs().max().clamp_min(1e-30) if wanted.numel() else 1.0
    return norm((got.detach().float() - wanted).div_(size)) / norm(wanted / size).clamp_min(1e-30)


def fetch(record: Any) -> Any:
    """Nested events, lists and mappings as plain data, with numbers in place of tensors: one transfer a device."""
    record = _as_data(record)
    waiting: dict[torch.device, list[torch.Tensor]] = {}
    for leaf in leaves(record):
        tensor = leaf.values if isinstance(leaf, (Named, Noted)) else leaf
        if isinstance(tensor, torch.Tensor):
            waiting.setdefault(tensor.device, []).append(local_tensor(tensor).detach().reshape(-1).double())
    numbers = {device: iter(torch.cat(tensors).tolist()) for device, tensors in waiting.items()}

    def fetched(leaf: Any) -> Any:
        if isinstance(leaf, Named):
            return {name: next(numbers[leaf.values.device]) for name in leaf.names}
        if isinstance(leaf, Noted):
            leaf.value = next(numbers[leaf.values.device])
            return leaf.value
        if not isinstance(leaf, torch.Tensor):
            return leaf
        values = [next(numbers[leaf.device]) for _ in range(local_tensor(leaf).numel())]
        return values[0] if len(values) == 1 else values

    return map_leaves(fetched, record)


def _as_data(value: Any) -> Any:
    def fields(leaf: Any) -> Any:
        return _as_data(dict(vars(leaf))) if is_dataclass(leaf) and not isinstance(leaf, Named) else leaf

    return map_leaves(fields, value)


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """Equal only for bit-identical tensors, in any order."""
    return f"{sum(_checksum(x) for tensor in tensors for x in inner_tensors(local_tensor(tensor))):x}"


def _checksum(tensor: torch.Tensor) -> int:
    dense = (tensor.to_dense() if tensor.is_sparse else tensor).detach().cpu().contiguous()
    # Read through ctypes because numpy may be absent, and has no bf16.
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
