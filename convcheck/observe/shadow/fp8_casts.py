"""Measures what each cast to fp8 loses to underflow and saturation, and follows the values to their matmul.

Emulated fp8 casts its operands back to a wider dtype before the matmul. They can then be recognised as fp8 only by
tracking their values from the cast.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from convcheck.observe.dispatch_mode import OperatorCall
from convcheck.observe.graph import Site, SiteMap
from convcheck.observe.measure import norm, relative_error
from convcheck.observe.numerics.operators import find_operator
from convcheck.observe.shadow.store import FP8, Finish
from convcheck.observe.tensors import dtype_name, is_plain, leaves
from convcheck.trace.shadow_events import Fp8, Fp8Operand

_FP8_MAXIMA = {torch.finfo(dtype).max for dtype in FP8}
_CASTS = ("_to_copy", "copy")
_KEEP_VALUES = (*_CASTS, "mul", "div", "clone", "cat", "stack", "_unsafe_view", "constant_pad_nd", "index", "neg")
"""The operators that only scale or rearrange values."""
_STRAIGHT_THROUGH_TOLERANCE = 0.01
"""In half precision, `x + (rounded - x)` is closer than this to `rounded`, while x itself is farther away."""


@dataclass(frozen=True)
class _Cast:
    dtype: torch.dtype
    site: Site | None = None
    """None if the cast was not observed."""
    underflow: float = 0.0
    saturation: float = 0.0


class Fp8Casts:
    def __init__(self, sites: SiteMap) -> None:
        self._sites = sites
        self._casts: WeakKeyDictionary[torch.UntypedStorage, _Cast] = WeakKeyDictionary()
        """The cast that each storage's values have been through."""
        self._clamped_norms: WeakKeyDictionary[torch.UntypedStorage, float] = WeakKeyDictionary()
        """For each storage, the norm of the excess that a clamp to fp8's range has removed."""
        self._straight_through: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
        """Maps the `rounded - x` of a straight-through estimator to `rounded`."""
        self._worst_operands: dict[object, tuple[Site, _Cast]] = {}
        self.called_modules: set[int] = set()
        """The ids of the modules that have run."""

    def applies_to(self, call: OperatorCall) -> bool:
        return bool(self._casts or self._clamped_norms) or call.involves(FP8) or _is_clamp_to_fp8_range(call)

    def record_matmul(self, call: OperatorCall) -> str | None:
        """Record a matmul that has at least two fp8 operands, and return the dtype of the first.

        A single fp8 operand is a quantised weight, which is part of the model and not of its training precision.
        """
        if (operator := find_operator(call.operator)) is None:
            return None
        # The backward of a convolution or of attention has three or more operands, and multiplies them in pairs.
        casts = [cast for x in leaves([call.args[index] for index in operator.operands]) if (cast := self._cast_of(x))]
        if len(casts) < 2:
            return None
        site = self._sites.current_site(call.name)
        for cast in casts:
            key = (id(site.module), site.place.phase, cast.dtype)
            worst = self._worst_operands.get(key, (site, cast))[1]
            self._worst_operands[key] = site, max(worst, cast, key=lambda x: max(x.underflow, x.saturation))
        return dtype_name(casts[0].dtype)

    def prepare(self, call: OperatorCall) -> Finish:
        inputs = call.inputs[1:] if call.family == "copy" else call.inputs
        if not inputs or not all(map(is_plain, inputs)):
            return lambda _: self._drop(call.written)
        is_clamp = _is_clamp_to_fp8_range(call)
        clamped_norm = _excess_norm(inputs[0], max(map(abs, _clamp_limits(call)))) if is_clamp else 0.0

        def follow_values(result: Any) -> None:
            output = next(filter(is_plain, call.outputs(result)), None)
            if output is None:
                return
            storage, cast = output.untyped_storage(), self._find_output_cast(call, inputs, output)
            clamped_before = self._clamped_norms.get(inputs[0].untyped_storage(), 0.0)
            rounded = next((x for x in inputs if self._cast_of(x) and x.shape == output.shape), None)
            self._drop(call.written)
            if cast:
                self._casts[storage] = cast
            elif is_clamp or (clamped_before and call.family in _CASTS):
                self._clamped_norms[storage] = math.hypot(clamped_norm, clamped_before)
            elif call.family == "sub" and rounded is not None:
                self._straight_through[storage] = rounded

        return follow_values

    def take_events(self, step: int) -> Iterator[Fp8]:
        worst, self._worst_operands = self._worst_operands, {}
        operands = [
            Fp8Operand(
                matmul=self._sites.to_place(matmul),
                dtype=dtype_name(cast.dtype),
                cast=self._sites.to_place(cast.site) if cast.site else None,
                underflow=cast.underflow,
                saturation=cast.saturation,
                bypassed=self._find_bypassed_layers(matmul),
            )
            for matmul, cast in worst.values()
        ]
        if operands:
            yield Fp8(step=step, operands=operands)

    def _find_bypassed_layers(self, matmul: Site) -> list[str]:
        inner: Iterator[nn.Module] = matmul.module.modules() if matmul.module is not None else iter(())
        layers = (x for x in inner if id(x) not in self.called_modules and list(x.parameters(recurse=False)))
        return [str(self._sites.to_place(replace(matmul, module=x)).module) for x in layers]

    def _cast_of(self, x: Any) -> _Cast | None:
        if not is_plain(x):
            return None
        return self._casts.get(x.untyped_storage()) or (_Cast(x.dtype) if x.dtype in FP8 else None)

    def _find_output_cast(self, call: OperatorCall, inputs: list[torch.Tensor], output: torch.Tensor) -> _Cast | None:
        """Return the cast whose values the output holds: this very operator, or one that an input went through."""
        if call.family in _CASTS and output.dtype in FP8 and inputs[0].dtype not in FP8:
            return replace(self._measure_cast(inputs[0], output), site=self._sites.current_site(call.name))
        if call.family in ("add", "sub"):
            candidates = (self._straight_through.get(x.untyped_storage()) for x in inputs)
            rounded = next((x for x in candidates if x is not None and x.shape == output.shape), None)
            is_same = rounded is not None and relative_error(output, rounded) < _STRAIGHT_THROUGH_TOLERANCE
            return self._cast_of(rounded) if is_same else None
        largest = max(x.numel() for x in inputs)  # a smaller input is a scale
        casts = (self._cast_of(x) for x in inputs if x.numel() == largest or call.family == "index")
        return next(filter(None, casts), None) if call.family in _KEEP_VALUES else None

    def _measure_cast(self, values: torch.Tensor, in_fp8: torch.Tensor) -> _Cast:
        limits, wide = torch.finfo(in_fp8.dtype), values.float()
        clamped_norm = self._clamped_norms.get(values.untyped_storage(), 0.0)
        total = math.hypot(float(norm(wide)), clamped_norm)
        if not 0 < total < math.inf:
            return _Cast(in_fp8.dtype)
        underflow = float(norm((in_fp8.float() - wide).where(wide.abs() < limits.tiny, 0)))
        saturation = math.hypot(clamped_norm, _excess_norm(wide, limits.max))
        return _Cast(in_fp8.dtype, None, underflow / total, saturation / total)

    def _drop(self, tensors: list[torch.Tensor]) -> None:
        for storage in (x.untyped_storage() for x in tensors if is_plain(x)):
            for table in (self._casts, self._clamped_norms, self._straight_through):
                table.pop(storage, None)


def _clamp_limits(call: OperatorCall) -> list[float]:
    return [x for name, x in call.arguments.items() if name.startswith(("min", "max")) and isinstance(x, (int, float))]


def _is_clamp_to_fp8_range(call: OperatorCall) -> bool:
    is_clamp = call.family.startswith(("clamp", "hardtanh")) and bool(_clamp_limits(call))
    return is_clamp and all(abs(limit) in _FP8_MAXIMA for limit in _clamp_limits(call))


def _excess_norm(values: torch.Tensor, limit: float) -> float:
    """Return the norm of the amounts by which the values' magnitudes exceed the limit."""
    return float(norm((values.float().abs() - limit).clamp_min(0)))
