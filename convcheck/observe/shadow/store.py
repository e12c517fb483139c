"""Holds the shadows of both lanes within one memory budget.

Shadows are keyed by storage and not by tensor, so views and in-place operators need no special handling: the shadow of
a view is the same view of the storage's shadow.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from convcheck.core.formats import FP8_MANTISSA_BITS
from convcheck.observe.graph import Site
from convcheck.observe.measure import norm
from convcheck.observe.shadow.samples import Sample
from convcheck.observe.tensors import HALF, is_plain, storage_checksum, view_like, whole_storage, widen

FP8 = tuple(getattr(torch, name) for name in FP8_MANTISSA_BITS)
LOW_PRECISION = (*HALF, *FP8)
Finish = Callable[[Any], None]
"""The callback that a `prepare` method returns. It is called with the result of the real operator."""

_FILL_AFTER_EVICTION = 0.75
"""Eviction continues down to this share of the budget, so that the next shadow does not trigger it again."""
_NEVER_EVICTED_SHARE = 1 / 768
"""Constants such as rotary frequencies are smaller than this share of the budget, and must keep their shadows."""
_CHECKSUM_SHARE = 1 / 8
"""A storage's checksum is verified only when an operator reads at least this share of the storage."""
_clock = itertools.count()


def shadow_error(real: torch.Tensor, exact: torch.Tensor, min_norm: float = 0.0) -> float:
    """Return the relative error of `real`, from 0 to 1. It is inf if `real` is not finite where `exact` is."""
    gap, size = float(norm(real - exact)), float(norm(exact))
    if not math.isfinite(gap + size) or not size:
        finite = exact.isfinite()
        if not real[finite].isfinite().all():
            return math.inf
        real, exact = real[finite].double(), exact[finite].double()  # a mask's constant overflows when squared
        gap, size = float((real - exact).norm()), float(exact.norm())
    return gap / max(size, min_norm, gap) if gap else 0.0


@dataclass(frozen=True)
class Blame:
    """The operators that are responsible for the difference between a value and its shadow."""

    dtype: torch.dtype
    rounded: Site
    """The operator that rounded to `dtype`."""
    magnified: Site | None = None
    """A later operator that made the relative error much larger."""
    peak: float = 0.0
    """The relative error of that operator's output."""
    settled: float = 0.0
    """The relative error after the last operator that changed it noticeably."""
    sample: Sample | None = None
    """The random sample that was rounded, if it was one."""
    is_non_finite: bool = False
    """Whether the result of `rounded` has an inf or a NaN where its shadow has none."""


@dataclass
class Shadow:
    versions: tuple[torch.Tensor, ...]
    """The fp32 versions of one tensor: `exact`, and in the local lane also `noisy`."""
    error: float = 0.0
    blame: Blame | None = None
    """None if no operator is responsible, as for the result of a matmul."""

    @property
    def exact(self) -> torch.Tensor:
        """The value that fp32 computes from the real values at which the lane last started."""
        return self.versions[0]

    @property
    def noisy(self) -> torch.Tensor:
        """`exact`, as it would be if the last matmuls' results had been rounded differently."""
        return self.versions[1]


@dataclass
class _Entry:
    """The shadow of a whole storage."""

    shadow: Shadow
    dtype: torch.dtype
    checksum: int
    is_constant: bool
    last_use: int

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.shadow.versions)


class MemoryBudget:
    """Limits the memory of all stores together."""

    max_bytes = 768 * 2**20
    """Beyond this, the least recently used large shadows are evicted, and restart from real values."""

    def __init__(self) -> None:
        self.stores: list[Store] = []
        self.reserved = 0
        """Bytes that are held outside the stores."""
        self._upper_bound = 0
        """The bytes in the stores, including shadows that have been freed since the last exact count."""

    def make_room(self, needed: int) -> None:
        self._upper_bound += needed
        if self._upper_bound + self.reserved <= self.max_bytes:
            return
        held = [(entry, storage, store) for store in self.stores for storage, entry in store.entries.items()]
        self._upper_bound = needed + sum(entry.nbytes for entry, _, _ in held)
        for entry, storage, store in sorted(held, key=lambda item: item[0].last_use):
            is_too_full = self._upper_bound + self.reserved > _FILL_AFTER_EVICTION * self.max_bytes
            if is_too_full and entry.nbytes > _NEVER_EVICTED_SHARE * self.max_bytes:
                self._upper_bound -= store.entries.pop(storage).nbytes
                store.evicted.add(storage)


class Store:
    """Maps tensors to their shadows. A shadow is freed together with the real tensor's storage."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.entries: WeakKeyDictionary[torch.UntypedStorage, _Entry] = WeakKeyDictionary()
        self.evicted: WeakSet[torch.UntypedStorage] = WeakSet()
        """The storages whose shadows were dropped for lack of memory."""
        self._budget = budget
        budget.stores.append(self)

    def has(self, x: torch.Tensor) -> bool:
        return is_plain(x) and x.untyped_storage() in self.entries

    def get(self, x: torch.Tensor) -> Shadow | None:
        if not self.has(x):
            return None
        flat, entry = whole_storage(x), self.entries[x.untyped_storage()]
        if entry.dtype != x.dtype or len(flat) != len(entry.shadow.exact):
            return None
        # A Triton kernel or numpy can write to a tensor without an operator, and that is not a rounding error.
        if x.numel() >= _CHECKSUM_SHARE * len(flat) and storage_checksum(flat) != entry.checksum:
            self.drop([x])
            return None
        entry.last_use = next(_clock)
        return replace(entry.shadow, versions=tuple(view_like(version, x) for version in entry.shadow.versions))

    def put(self, x: torch.Tensor, shadow: Shadow, is_constant: bool = False) -> None:
        """Store the shadow of x. The store may keep the shadow's tensors without copying them."""
        flat, old = whole_storage(x), self.entries.pop(x.untyped_storage(), None)
        if old and old.dtype == x.dtype and len(old.shadow.exact) == len(flat):
            buffers = old.shadow.versions
        elif x.numel() == len(flat):
            exact, others = _flat_buffer(shadow.exact, x), shadow.versions[1:]
            buffers = exact, *(torch.empty_like(exact) if y is shadow.exact else _flat_buffer(y, x) for y in others)
        else:
            buffers = tuple(widen(flat, LOW_PRECISION).clone() for _ in shadow.versions)
        for buffer, values in zip(buffers, shadow.versions, strict=True):
            if (view := view_like(buffer, x)).data_ptr() != values.data_ptr():
                view.copy_(values)
        # The rest of the storage keeps its error, which may be the larger one.
        worst = old.shadow if old and x.numel() < len(flat) and old.shadow.error > shadow.error else shadow
        entry = _Entry(replace(worst, versions=buffers), x.dtype, storage_checksum(flat), is_constant, next(_clock))
        self._budget.make_room(entry.nbytes)
        self.entries[x.untyped_storage()] = entry

    def drop(self, tensors: Iterable[torch.Tensor]) -> None:
        for x in filter(is_plain, tensors):
            self.entries.pop(x.untyped_storage(), None)

    def drop_all_but_constants(self) -> None:
        self.entries = WeakKeyDictionary({storage: x for storage, x in self.entries.items() if x.is_constant})
        self.evicted = WeakSet()


def _flat_buffer(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Return memory for the shadow of x: the storage of `values` if it has the layout of x, and otherwise new."""
    flat = whole_storage(values)
    return flat if len(flat) == x.numel() and values.stride() == x.stride() else values.new_empty(x.numel())
