"""One call of an ATen operator, which can be made again on wider copies of its tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from convcheck.core.formats import FP8_MANTISSA_BITS
from convcheck.observe.numerics.operators import find_operator
from convcheck.observe.tensors import HALF, is_plain, leaves, map_leaves

_FLOATS = (*HALF, torch.float32, torch.float64)
FP8 = tuple(getattr(torch, name) for name in FP8_MANTISSA_BITS)
NARROW = (*HALF, *FP8)
Dtypes = tuple[torch.dtype, ...]
Pick = Callable[[torch.Tensor], torch.Tensor]
Finish = Callable[[Any], None]
"""Is given the real result, once the real operator has run."""

_STEPS = {"floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "floor_divide", "remainder", "fmod", "heaviside"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "bucketize", "searchsorted"}
_KINKED = ("threshold", "hardtanh", "leaky_relu", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "elu")
_BY_A_MASK = {f"{name}_backward" for name in (*_KINKED, "_prelu_kernel", "rrelu_with_noise")}


def is_float(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in _FLOATS and is_plain(x)


def widened(x: torch.Tensor, narrow: Dtypes = HALF) -> torch.Tensor:
    return x.float() if x.dtype in narrow else x


def as_real(x: torch.Tensor) -> torch.Tensor:
    """Rotary embeddings and Fourier layers view real tensors as complex ones."""
    return torch.view_as_real(x) if x.is_complex() and not x.is_conj() else x


@functools.cache
def _signature(operator: Any) -> tuple[tuple[str, ...], frozenset[str]]:
    """The names of its arguments, and of those that it writes to."""
    arguments = operator._schema.arguments
    written = (x.name for x in arguments if x.alias_info and x.alias_info.is_write)
    return tuple(x.name for x in arguments), frozenset(written)


class Call:
    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.name: str = operator.overloadpacket.__name__
        names, self._written_names = _signature(operator)
        self.named = dict(zip(names, args, strict=False)) | kwargs
        self.written = self._written_in(self.named)
        self.inputs = [x for x in leaves(self.named) if isinstance(x, torch.Tensor)]

    @property
    def family(self) -> str:
        """The name that its in-place and foreach forms share with it."""
        return self.name.removeprefix("_foreach_").removesuffix("_")

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def is_matmul(self) -> bool:
        return find_operator(self.operator) is not None

    @property
    def is_discontinuous(self) -> bool:
        if self.family in _STEPS or self.family in _COMPARISONS or self.kwargs.get("rounding_mode"):
            return True
        dtype = self.args[0].dtype if self.name == "copy_" else self.kwargs.get("dtype") if self.inputs else None
        return (
            self.name in ("copy_", "_to_copy")
            and dtype is not None
            and not (dtype.is_floating_point or dtype.is_complex)
        )

    @property
    def smooth_inputs(self) -> list[torch.Tensor]:
        """Without those that only say on which side of a kink each element lies."""
        return self.inputs[:1] if self.name in _BY_A_MASK else self.inputs

    def has_any(self, dtypes: Dtypes) -> bool:
        return any(x.dtype in dtypes for x in self.inputs) or self.kwargs.get("dtype") in dtypes

    def _written_in(self, named: dict[str, Any]) -> list[torch.Tensor]:
        return [x for name in named if name in self._written_names for x in leaves(named[name]) if torch.is_tensor(x)]

    def outputs(self, result: Any) -> list[torch.Tensor]:
        return _outputs(self.written, result)

    def inputs_of(self, output: int) -> list[torch.Tensor]:
        """A foreach operator makes each output from one tensor of each list."""
        if not self.name.startswith(("_foreach_", "_fused_")):
            return self.inputs
        lists = [x for x in self.named.values() if isinstance(x, list) and x and torch.is_tensor(x[0])]
        alone = [x for x in self.named.values() if torch.is_tensor(x)]
        return [each[output % len(each)] for each in lists] + alone

    def again(self, pick: Pick = widened, narrow: Dtypes = HALF) -> list[torch.Tensor]:
        """Its outputs in fp32, with `pick(x)` for each tensor x. It writes to none of the program's tensors."""

        def wide(name: str, value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return torch.float32 if value in narrow else value
            if not isinstance(value, torch.Tensor):
                return False if name == "half_to_float" else value
            picked = pick(value)
            # BatchNorm's schema does not say that it writes to its running statistics.
            return picked.clone() if name in self._written_names or name.startswith("running_") else picked

        named = {name: map_leaves(functools.partial(wide, name), value) for name, value in self.named.items()}
        values = list(named.values())
        result = self.operator(*values[: len(self.args)], **{name: named[name] for name in self.kwargs})
        return _outputs(self._written_in(named), result)


def _outputs(written: list[torch.Tensor], result: Any) -> list[torch.Tensor]:
    return written + [x for x in leaves(result) if torch.is_tensor(x) and all(x is not y for y in written)]
