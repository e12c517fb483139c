"""Follows values from their cast to fp8 to the matmuls that take them.

An emulated matmul widens its operands first, so their dtype does not tell. Where they came from does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from convcheck.observe.measure import norm, relative_error
from convcheck.observe.numerics.operators import find_operator
from convcheck.observe.shadow.call import FP8, Call, Finish
from convcheck.observe.shadow.sites import Site, Sites
from convcheck.observe.tensors import dtype_name, is_plain, leaves
from convcheck.trace.shadow_events import Fp8, Fp8Operand

_LARGEST = {torch.finfo(dtype).max for dtype in FP8}
_CASTS = ("_to_copy", "copy")
_KEEPS_VALUES = (*_CASTS, "mul", "div", "clone", "cat", "stack", "_unsafe_view", "constant_pad_nd", "index", "neg")
"""But for a scale, and for their order."""
_SAME = 0.01
"""Half precision rounds `x + (rounded - x)` by less than this, and fp8 rounds x by more."""


@dataclass(frozen=True)
class _Cast:
    dtype: torch.dtype
    site: Site | None = None
    """None for one that was not seen."""
    underflow: float = 0.0
    saturation: float = 0.0


class Float8:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._casts: WeakKeyDictionary[torch.UntypedStorage, _Cast] = WeakKeyDictionary()
        self._cut_off: WeakKeyDictionary[torch.UntypedStorage, float] = WeakKeyDictionary()
        """The norm of what a clamp to fp8's range has taken from each."""
        self._differences: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
        """For the first half of a straight-through estimator, the rounded values that its second half gives."""
        self._operands: dict[object, tuple[Site, _Cast]] = {}

    def concerns(self, call: Call) -> bool:
        if self._casts or self._cut_off or call.kwargs.get("dtype") in FP8 or _is_clamp_to_range(call):
            return True
        return any(x.dtype in FP8 for x in call.inputs)

    def matmul(self, call: Call) -> str | None:
        """Notes a matmul whose operands have all been fp8, and returns the first one's dtype.

        One such operand alone is a quantised weight, which is part of the model.
        """
        if (operator := find_operator(call.operator)) is None:
            return None
        # A convolution's or attention's backward has several products in one, each of two of its operands.
        found = [self._cast_of(x) for x in leaves([call.args[at] for at in operator.operands])]
        casts = [cast for cast in found if cast]
        if len(casts) < 2:
            return None
        here = self._sites.here(call.name)
        for cast in casts:
            key = (id(here.module), here.place.phase, cast.dtype)
            worst = self._operands.get(key, (here, cast))[1]
            self._operands[key] = here, max(worst, cast, key=lambda x: max(x.underflow, x.saturation))
        return dtype_name(casts[0].dtype)

    def before(self, call: Call) -> Finish:
        sources = call.inputs[1:] if call.family == "copy" else call.inputs
        if not sources or not all(map(is_plain, sources)):
            return lambda _: self._forget(call.written)
        cut_off = _beyond(sources[0], max(map(abs, _limits(call)))) if _is_clamp_to_range(call) else None

        def finish(result: Any) -> None:
            output = next(filter(is_plain, call.outputs(result)), None)
            if output is None:
                return
            storage, cast = output.untyped_storage(), self._of_result(call, sources, output)
            earlier = self._cut_off.get(sources[0].untyped_storage())
            rounded = next((x for x in sources if self._cast_of(x) and x.shape == output.shape), None)
            self._forget(call.written)
            if cast:
                self._casts[storage] = cast
            elif cut_off is not None or (earlier and call.family in _CASTS):
                self._cut_off[storage] = math.hypot(cut_off or 0.0, earlier or 0.0)
            elif call.family == "sub" and rounded is not None:
                self._differences[storage] = rounded

        return finish

    def taken(self, step: int) -> Iterator[Fp8]:
        operands, self._operands = list(self._operands.values()), {}
        if operands:
            yield Fp8(step=step, operands=[self._described(*operand) for operand in operands])

    def _described(self, matmul: Site, cast: _Cast) -> Fp8Operand:
        return Fp8Operand(
            matmul=self._sites.named(matmul),
            dtype=dtype_name(cast.dtype),
            cast=self._sites.named(cast.site) if cast.site else None,
            underflow=cast.underflow,
            saturation=cast.saturation,
        )

    def _cast_of(self, x: Any) -> _Cast | None:
        if not is_plain(x):
            return None
        return self._casts.get(x.untyped_storage()) or (_Cast(x.dtype) if x.dtype in FP8 else None)

    def _of_result(self, call: Call, sources: list[torch.Tensor], output: torch.Tensor) -> _Cast | None:
        if call.family in _CASTS and output.dtype in FP8 and sources[0].dtype not in FP8:
            return replace(self._measured(sources[0], output), site=self._sites.here(call.name))
        if call.family in ("add", "sub"):
            waiting = (self._differences.get(x.untyped_storage()) for x in sources)
            rounded = next((x for x in waiting if x is not None and x.shape == output.shape), None)
            return self._cast_of(rounded) if rounded is not None and relative_error(output, rounded) < _SAME else None
        largest = max(x.numel() for x in sources)
        casts = (self._cast_of(x) for x in sources if x.numel() == largest or call.family == "index")
        return next(filter(None, casts), None) if call.family in _KEEPS_VALUES else None

    def _measured(self, values: torch.Tensor, cast: torch.Tensor) -> _Cast:
        limits, wide = torch.finfo(cast.dtype), values.float()
        cut_off = self._cut_off.get(values.untyped_storage(), 0.0)
        size = math.hypot(float(norm(wide)), cut_off)
        if not 0 < size < math.inf:
            return _Cast(cast.dtype)
        too_small = float(norm((cast.float() - wide).where(wide.abs() < limits.tiny, 0)))
        return _Cast(cast.dtype, None, too_small / size, math.hypot(cut_off, _beyond(wide, limits.max)) / size)

    def _forget(self, tensors: list[torch.Tensor]) -> None:
        for storage in (x.untyped_storage() for x in tensors if is_plain(x)):
            for table in (self._casts, self._cut_off, self._differences):
                table.pop(storage, None)


def _limits(call: Call) -> list[float]:
    return [x for name, x in call.named.items() if name.startswith(("min", "max")) and isinstance(x, (int, float))]


def _is_clamp_to_range(call: Call) -> bool:
    is_clamp = call.family.startswith(("clamp", "hardtanh")) and bool(_limits(call))
    return is_clamp and all(abs(limit) in _LARGEST for limit in _limits(call))


def _beyond(values: torch.Tensor, largest: float) -> float:
    return float(norm((values.float().abs() - largest).clamp_min(0)))
