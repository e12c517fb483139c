"""Computes norms and checksums of tensors without making the host wait for a GPU.

Calling `.item()` on each measurement would stall the GPU hundreds of times in a step. Instead, an event holds tensors,
marked with `later`, and `fetch` copies all of them to the host in one transfer when the event is written.
"""

from __future__ import annotations

import ctypes
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch

from convcheck.observe import private
from convcheck.observe.numerics.memory import without_nan_fill
from convcheck.observe.shards import local_tensor
from convcheck.observe.tensors import HALF, dtype_name, inner_tensors, leaves, map_leaves

_FOREACH_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_COARSEST_FIRST = sorted(HALF, key=lambda dtype: -torch.finfo(dtype).eps)
_SAMPLED_ELEMENTS = 2048
"""Elements sampled from each tensor. This is ample to distinguish rounded values from unrounded ones."""


@dataclass
class NamedValues:
    """A vector that `fetch` turns into a mapping from names to numbers."""

    names: list[str]
    values: torch.Tensor

    def extend(self, other: NamedValues) -> None:
        if other.names:
            # An empty `self.values` is replaced, because even copying an empty tensor to a GPU synchronises with it.
            self.values = torch.cat([self.values.to(other.values), other.values]) if self.names else other.values
            self.names += other.names


class FetchedNumber:
    """A number in an event that the observer also needs. `fetch` sets `value` in the same transfer as the event."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values
        self.value: float | None = None


class Reading:
    """A number on its way from a GPU to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copied = None
        if tensor.is_cuda:
            self._value: torch.Tensor | float = tensor.detach().to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(tensor.device).record_event()
        else:
            self._value = tensor.item()

    @property
    def is_ready(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    @property
    def is_known_finite(self) -> bool:
        return self.is_ready and math.isfinite(self.wait())

    @property
    def is_known_non_finite(self) -> bool:
        return self.is_ready and not math.isfinite(self.wait())

    def wait(self) -> float:
        if self._copied is not None:
            self._copied.synchronize()
        return float(self._value)


def later(value: torch.Tensor | NamedValues | FetchedNumber) -> Any:
    """Mark a tensor in an event, which `fetch` will replace by a number, a list or a mapping.

    The function only returns its argument. It exists so that a tensor passes the type check for the event's field.
    """
    return value


def norm(tensor: torch.Tensor) -> torch.Tensor:
    """Return the 2-norm, computed in fp32."""
    flat = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().reshape(-1)
    flat = flat.abs().float() if flat.is_complex() else flat.float()
    if not flat.is_cpu:  # cuBLAS's dot takes no more than 2^31 elements
        size: torch.Tensor = torch.linalg.vector_norm(flat)
        return size
    # torch.norm sums large CPU tensors naively, with an error that depends on the instruction set.
    return torch.dot(flat, flat).sqrt()


@torch.no_grad()
def find_non_finite(tensors: Iterable[torch.Tensor | None]) -> list[int]:
    """Return the positions of the tensors that contain inf or NaN, as shown by their sums. This waits for a GPU."""
    local = {at: local_tensor(x) for at, x in enumerate(tensors) if x is not None}
    sums = [x.sum(dtype=torch.promote_types(x.dtype, torch.float32)).real for x in local.values()]
    finite = stack_on_one_device(sums).isfinite().tolist() if sums else []
    return [at for at, is_finite in zip(local, finite, strict=True) if not is_finite]


def sample_evenly(tensor: torch.Tensor, limit: int) -> torch.Tensor:
    """Return at most `limit` evenly spaced elements. Tensors of the same size are sampled at the same positions."""
    flat = tensor.detach().reshape(-1)
    stride = max(math.ceil(len(flat) / limit), 1)
    while math.gcd(stride, len(flat)) > 1:  # a stride that shares a factor with a dimension would miss some columns
        stride += 1
    return flat[::stride]


def stack_on_one_device(values: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack tensors on the device of the first one, since a model may span several devices."""
    device = values[0].device
    return torch.stack([x if x.device == device else x.to(device) for x in values])


def _can_use_foreach(tensors: Iterable[torch.Tensor]) -> bool:
    """Return whether foreach operators apply. On a GPU they save hundreds of kernel launches, which dominate."""
    plain = all(x.is_cuda and not x.is_sparse and x.dtype in _FOREACH_DTYPES for x in tensors)
    return plain and not private.find_missing("foreach")


def _group_by_dtype(tensors: dict[str, torch.Tensor]) -> Iterable[list[str]]:
    """Group the names by dtype and device, because a mixed list makes a foreach operator take its slow path."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault((tensor.dtype, tensor.device), []).append(name)
    return groups.values()


@torch.no_grad()
def norms(tensors: dict[str, torch.Tensor]) -> NamedValues:
    if not tensors:
        return NamedValues([], torch.zeros(0, device="cpu"))
    if not _can_use_foreach(tensors.values()):
        return NamedValues(list(tensors), stack_on_one_device([norm(x) for x in tensors.values()]))
    return _foreach_norms(tensors, 2)


def _foreach_norms(tensors: dict[str, torch.Tensor], order: int) -> NamedValues:
    sizes: dict[str, torch.Tensor] = {}
    for names in _group_by_dtype(tensors):
        sizes.update(zip(names, torch._foreach_norm([tensors[x] for x in names], order, torch.float32), strict=True))
    return NamedValues(list(tensors), stack_on_one_device([sizes[name] for name in tensors]))


@without_nan_fill()
def copy_tensors(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return copies of the tensors, in fp32 or wider."""
    copies = {
        name: torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for name, x in tensors.items()
    }
    if _can_use_foreach(tensors.values()):
        for names in _group_by_dtype(tensors):
            torch._foreach_copy_([copies[x] for x in names], [tensors[x] for x in names])
    else:
        for name, tensor in tensors.items():
            copies[name].copy_(tensor)
    return copies


@torch.no_grad()
def measure_changes(
    before: dict[str, torch.Tensor], after: dict[str, torch.Tensor], with_sums: bool, in_place: bool
) -> tuple[NamedValues, NamedValues]:
    """Return the 2-norm of each tensor's change and, if `with_sums`, its 1-norm.

    This may overwrite `before`. With `in_place`, `before` is guaranteed to hold the differences afterwards.
    """
    if not after:
        return norms({}), norms({})
    if _can_use_foreach(after.values()):
        for names in _group_by_dtype(after):
            torch._foreach_sub_([before[x] for x in names], [after[x] for x in names])
        differences = {name: before[name] for name in after}
        return norms(differences), _foreach_norms(differences, 1) if with_sums else norms({})
    sizes, sums = [], []
    for name, x in after.items():  # one at a time, so that each difference is measured while it is in the cache
        difference = before[name].sub_(x) if in_place else before[name] - x
        sizes.append(norm(difference))
        if with_sums:
            sums.append((difference.abs() if in_place or x.is_complex() else difference.abs_()).sum().float())
    named_sums = NamedValues(list(after), stack_on_one_device(sums)) if with_sums else norms({})
    return NamedValues(list(after), stack_on_one_device(sizes)), named_sums


def measure_ulps(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return, for each tensor, an upper bound on the norm of a change of one ulp in every element."""
    found: dict[str, torch.Tensor] = {}
    for names in _group_by_dtype(tensors):
        sizes = norms({name: tensors[name] for name in names}).values * torch.finfo(tensors[names[0]].dtype).eps
        found.update(zip(names, sizes.unbind(), strict=True))
    return found


def find_coarsest_dtype(tensors: list[torch.Tensor]) -> str:
    """Return the name of the coarsest dtype that represents a sample of the tensors' values exactly."""
    device = tensors[0].device
    samples = [sample_evenly(x, _SAMPLED_ELEMENTS).real.to(device, torch.float32) for x in tensors]
    sample = torch.cat(samples).cpu().nan_to_num(0, 0, 0)
    return dtype_name(next((dtype for dtype in _COARSEST_FIRST if (sample.to(dtype) == sample).all()), torch.float32))


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the norm of the difference over the norm of `expected`, rescaled first so that neither overflows."""
    wanted = expected.detach().float()
    size = torch.stack(wanted.aminmax()).abs().max().clamp_min(1e-30) if wanted.numel() else 1.0
    return norm((got.detach().float() - wanted).div_(size)) / norm(wanted / size).clamp_min(1e-30)


def fetch(record: Any) -> Any:
    """Convert an event to plain data, with numbers in place of tensors. This takes one transfer for each device."""
    record = _convert_dataclasses(record)
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for leaf in leaves(record):
        tensor = leaf.values if isinstance(leaf, (NamedValues, FetchedNumber)) else leaf
        if isinstance(tensor, torch.Tensor):
            by_device.setdefault(tensor.device, []).append(local_tensor(tensor).detach().reshape(-1).double())
    numbers = {device: iter(torch.cat(tensors).tolist()) for device, tensors in by_device.items()}

    def replace_leaf(leaf: Any) -> Any:
        if isinstance(leaf, NamedValues):
            return {name: next(numbers[leaf.values.device]) for name in leaf.names}
        if isinstance(leaf, FetchedNumber):
            leaf.value = next(numbers[leaf.values.device])
            return leaf.value
        if not isinstance(leaf, torch.Tensor):
            return leaf
        values = [next(numbers[leaf.device]) for _ in range(local_tensor(leaf).numel())]
        return values[0] if len(values) == 1 else values

    return map_leaves(replace_leaf, record)


def _convert_dataclasses(value: Any) -> Any:
    def fields(leaf: Any) -> Any:
        if is_dataclass(leaf) and not isinstance(leaf, NamedValues):
            return _convert_dataclasses(dict(vars(leaf)))
        return leaf

    return map_leaves(fields, value)


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """Return a checksum of the tensors' bits that does not depend on the order of the tensors."""
    return f"{sum(_checksum(x) for tensor in tensors for x in inner_tensors(local_tensor(tensor))):x}"


def _checksum(tensor: torch.Tensor) -> int:
    dense = (tensor.to_dense() if tensor.is_sparse else tensor).detach().cpu().contiguous()
    # Read through ctypes because numpy may be absent, and has no bf16.
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
