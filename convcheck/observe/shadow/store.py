"""The shadows, by storage, so that views and in-place operators need no care of their own."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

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
    checksum: str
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
        flat, shadow = _flat(x), whole.shadow
        if whole.dtype != x.dtype or len(flat) != len(shadow.exact):
            return None
        # A Triton kernel or numpy writes to a tensor unseen, and that is no rounding error.
        if x.numel() * _MOST_OF_IT >= len(flat) and _checksum(flat) != whole.checksum:
            return None
        self._wholes[x.untyped_storage()] = whole
        return Shadow(_like(shadow.exact, x), _like(shadow.noisy, x), shadow.error, shadow.blame)

    def put(self, x: torch.Tensor, shadow: Shadow, from_set_up: bool) -> None:
        flat, old = _flat(x), self._wholes.pop(x.untyped_storage(), None)
        if old and old.dtype == x.dtype and len(old.shadow.exact) == len(flat):
            lanes = old.shadow.exact, old.shadow.noisy
        elif x.numel() == len(flat):
            lanes = shadow.exact.new_empty(len(flat)), shadow.exact.new_empty(len(flat))
        else:
            lanes = widened(flat).clone(), widened(flat).clone()
        _like(lanes[0], x).copy_(shadow.exact)
        _like(lanes[1], x).copy_(shadow.noisy)
        # The rest of the storage keeps its error, which may be the larger.
        worst = old.shadow if old and x.numel() < len(flat) and old.shadow.error > shadow.error else shadow
        whole = _Whole(Shadow(*lanes, worst.error, worst.blame), x.dtype, _checksum(flat), from_set_up)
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


def _flat(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)


def _like(flat: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(x.shape, x.stride(), x.storage_offset())


def _checksum(flat: torch.Tensor) -> str:
    """As text, in which NaN equals NaN. A sum alone misses a factor on a softmax's gradient, which sums to zero."""
    return repr(torch.stack([flat.sum(dtype=torch.float32), flat.abs().sum(dtype=torch.float32)]).tolist())
