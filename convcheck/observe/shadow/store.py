"""The shadows, by storage, so that views and in-place operators need no care of their own."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from convcheck.numerics.memory import bits_sum, laid_out_as, whole_storage
from convcheck.observe.shadow.call import is_float, widened
from convcheck.observe.shadow.sites import Site

_BUDGET = 768 * 2**20
"""Bytes. Beyond it the large shadows that were used longest ago are dropped, and start afresh from the real values."""
_AFTER_DROPPING = _BUDGET * 3 // 4
"""So that the next shadow need not look through them all again."""
_SMALL = 2**20
"""Bytes. Constants such as rotary frequencies are smaller, and are never dropped."""
_MOST_OF_IT = 8
"""A read of at least one part in so many of a storage pays for checking the whole of it."""


@dataclass(frozen=True)
class Blame:
    """Where a shadow's error comes from."""

    dtype: torch.dtype
    rounded: Site
    magnified: Site | None = None
    peak: float = 0.0


@dataclass
class Shadow:
    exact: torch.Tensor
    """What fp32 would have made of the results of the last matmuls."""
    noisy: torch.Tensor
    """The same, had those results been rounded otherwise."""
    error: float
    blame: Blame | None
    """None for a matmul's own result."""


@dataclass
class _Whole:
    shadow: Shadow
    dtype: torch.dtype
    checksum: int
    from_set_up: bool

    @property
    def bytes(self) -> int:
        return 2 * self.shadow.exact.nbytes


class Store:
    def __init__(self) -> None:
        self._wholes: WeakKeyDictionary[torch.UntypedStorage, _Whole] = WeakKeyDictionary()
        """In the order of their last use."""
        self._bytes_at_most = 0

    def holds(self, x: torch.Tensor) -> bool:
        return is_float(x) and x.untyped_storage() in self._wholes

    def get(self, x: torch.Tensor) -> Shadow | None:
        if not is_float(x) or (whole := self._wholes.pop(x.untyped_storage(), None)) is None:
            return None
        flat, shadow = whole_storage(x), whole.shadow
        if whole.dtype != x.dtype or len(flat) != len(shadow.exact):
            return None
        # A Triton kernel or numpy writes to a tensor unseen, and that is no rounding error.
        if x.numel() * _MOST_OF_IT >= len(flat) and bits_sum(flat) != whole.checksum:
            return None
        self._wholes[x.untyped_storage()] = whole
        return Shadow(laid_out_as(shadow.exact, x), laid_out_as(shadow.noisy, x), shadow.error, shadow.blame)

    def put(self, x: torch.Tensor, shadow: Shadow, from_set_up: bool) -> None:
        """The store may take the shadow's tensors for its own."""
        flat, old = whole_storage(x), self._wholes.pop(x.untyped_storage(), None)
        if old and old.dtype == x.dtype and len(old.shadow.exact) == len(flat):
            lanes = old.shadow.exact, old.shadow.noisy
        elif x.numel() == len(flat):
            exact = _memory_for(shadow.exact, x)
            lanes = exact, torch.empty_like(exact) if shadow.noisy is shadow.exact else _memory_for(shadow.noisy, x)
        else:
            lanes = widened(flat).clone(), widened(flat).clone()
        for lane, values in zip(lanes, (shadow.exact, shadow.noisy), strict=True):
            if (place := laid_out_as(lane, x)).data_ptr() != values.data_ptr():
                place.copy_(values)
        # The rest of the storage keeps its error, which may be the larger.
        worst = old.shadow if old and x.numel() < len(flat) and old.shadow.error > shadow.error else shadow
        whole = _Whole(Shadow(*lanes, worst.error, worst.blame), x.dtype, bits_sum(flat), from_set_up)
        self._make_room(whole.bytes)
        self._wholes[x.untyped_storage()] = whole

    def drop(self, x: torch.Tensor) -> None:
        self._wholes.pop(x.untyped_storage(), None)

    def drop_all_but_constants(self) -> None:
        self._wholes = WeakKeyDictionary({key: x for key, x in self._wholes.items() if x.from_set_up})

    def _make_room(self, needed: int) -> None:
        self._bytes_at_most += needed
        if self._bytes_at_most <= _BUDGET:  # those that have died since are counted out only when it matters
            return
        self._bytes_at_most = needed + sum(x.bytes for x in self._wholes.values())
        for storage, whole in list(self._wholes.items()):
            if self._bytes_at_most > _AFTER_DROPPING and whole.bytes > _SMALL:
                self._bytes_at_most -= self._wholes.pop(storage).bytes


def _memory_for(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Their own, if they lie in it as x lies in its."""
    flat = whole_storage(values)
    return flat if len(flat) == x.numel() and values.stride() == x.stride() else values.new_empty(x.numel())
