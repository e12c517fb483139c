"""The shadows, by storage, so that views and in-place operators need no care of their own."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary, WeakSet

import torch

from convcheck.observe.shadow.call import NARROW, widened
from convcheck.observe.shadow.sites import Site
from convcheck.observe.tensors import is_plain, storage_checksum, view_like, whole_storage

_BUDGET = 768 * 2**20
"""Bytes. Beyond it the large shadows that were used longest ago are dropped, and start afresh from the real values."""
_AFTER_DROPPING = _BUDGET * 3 // 4
"""So that the next shadow need not look through them all again."""
_SMALL = 2**20
"""Bytes. Constants such as rotary frequencies are smaller, and are never dropped."""
_MOST_OF_IT = 8
"""A read of at least one part in so many of a storage pays for checking the whole of it."""
_clock = itertools.count()


@dataclass(frozen=True)
class Blame:
    """Where a shadow's error comes from."""

    dtype: torch.dtype
    rounded: Site
    magnified: Site | None = None
    peak: float = 0.0


@dataclass
class Shadow:
    versions: tuple[torch.Tensor, ...]
    """Of one tensor, in fp32. The local lane keeps two, and the fp32 lane one."""
    error: float = 0.0
    blame: Blame | None = None
    """None for a matmul's own result."""

    @property
    def exact(self) -> torch.Tensor:
        """What fp32 would have made of the values at which its lane started."""
        return self.versions[0]

    @property
    def noisy(self) -> torch.Tensor:
        """In the local lane: the same, had the results of the last matmuls been rounded otherwise."""
        return self.versions[1]


@dataclass
class _Whole:
    shadow: Shadow
    dtype: torch.dtype
    checksum: int
    from_set_up: bool
    last_use: int

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for x in self.shadow.versions)


class Budget:
    """The memory that all stores share."""

    def __init__(self) -> None:
        self.stores: list[Store] = []
        self.reserved = 0
        """Bytes that are held outside the stores."""
        self._bytes_at_most = 0

    def make_room(self, needed: int) -> None:
        self._bytes_at_most += needed
        if self._bytes_at_most + self.reserved <= _BUDGET:  # those that have died are counted out only when it matters
            return
        held = [(whole, storage, store) for store in self.stores for storage, whole in store.wholes.items()]
        self._bytes_at_most = needed + sum(whole.bytes for whole, _, _ in held)
        for whole, storage, store in sorted(held, key=lambda entry: entry[0].last_use):
            if self._bytes_at_most + self.reserved > _AFTER_DROPPING and whole.bytes > _SMALL:
                self._bytes_at_most -= store.wholes.pop(storage).bytes
                store.evicted.add(storage)


class Store:
    def __init__(self, budget: Budget) -> None:
        self.wholes: WeakKeyDictionary[torch.UntypedStorage, _Whole] = WeakKeyDictionary()
        self.evicted: WeakSet[torch.UntypedStorage] = WeakSet()
        """Those whose shadow was dropped for lack of memory."""
        self._budget = budget
        budget.stores.append(self)

    def holds(self, x: torch.Tensor) -> bool:
        return is_plain(x) and x.untyped_storage() in self.wholes

    def get(self, x: torch.Tensor) -> Shadow | None:
        if not self.holds(x):
            return None
        flat, whole = whole_storage(x), self.wholes[x.untyped_storage()]
        if whole.dtype != x.dtype or len(flat) != len(whole.shadow.exact):
            return None
        # A Triton kernel or numpy writes to a tensor unseen, and that is no rounding error.
        if x.numel() * _MOST_OF_IT >= len(flat) and storage_checksum(flat) != whole.checksum:
            self.drop(x)
            return None
        whole.last_use = next(_clock)
        return replace(whole.shadow, versions=tuple(view_like(each, x) for each in whole.shadow.versions))

    def put(self, x: torch.Tensor, shadow: Shadow, from_set_up: bool = False) -> None:
        """The store may take the shadow's tensors for its own."""
        flat, old = whole_storage(x), self.wholes.pop(x.untyped_storage(), None)
        if old and old.dtype == x.dtype and len(old.shadow.exact) == len(flat):
            memory = old.shadow.versions
        elif x.numel() == len(flat):
            exact, others = _memory_for(shadow.exact, x), shadow.versions[1:]
            memory = exact, *(torch.empty_like(exact) if y is shadow.exact else _memory_for(y, x) for y in others)
        else:
            memory = tuple(widened(flat, NARROW).clone() for _ in shadow.versions)
        for each, values in zip(memory, shadow.versions, strict=True):
            if (place := view_like(each, x)).data_ptr() != values.data_ptr():
                place.copy_(values)
        # The rest of the storage keeps its error, which may be the larger.
        worst = old.shadow if old and x.numel() < len(flat) and old.shadow.error > shadow.error else shadow
        whole = _Whole(replace(worst, versions=memory), x.dtype, storage_checksum(flat), from_set_up, next(_clock))
        self._budget.make_room(whole.bytes)
        self.wholes[x.untyped_storage()] = whole

    def drop(self, *tensors: torch.Tensor) -> None:
        for x in filter(is_plain, tensors):
            self.wholes.pop(x.untyped_storage(), None)

    def drop_all_but_constants(self) -> None:
        self.wholes = WeakKeyDictionary({key: x for key, x in self.wholes.items() if x.from_set_up})
        self.evicted = WeakSet()


def _memory_for(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Their own, if they lie in it as x lies in its."""
    flat = whole_storage(values)
    return flat if len(flat) == x.numel() and values.stride() == x.stride() else values.new_empty(x.numel())
