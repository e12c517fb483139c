"""One call of an ATen operator, which can be made again on wider copies of its tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from convcheck.numerics.operators import HALF, is_dense
from convcheck.observe.nested import leaves, map_leaves

_FLOATS = (*HALF, torch.float32, torch.float64)
Pick = Callable[[torch.Tensor], torch.Tensor]


def is_plain(x: object) -> bool:
    """A tensor whose storage holds its values."""
    return isinstance(x, torch.Tensor) and type(x) in (torch.Tensor, nn.Parameter) and is_dense(x) and x.numel() > 0


def is_float(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in _FLOATS and is_plain(x)


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in HALF else x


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
    def has_half(self) -> bool:
        return any(x.dtype in HALF for x in self.inputs) or self.kwargs.get("dtype") in HALF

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

    def again(self, pick: Pick = widened) -> list[torch.Tensor]:
        """Its outputs in fp32, with `pick(x)` for each floating-point x. It writes to none of the program's tensors."""

        def wide(name: str, value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return torch.float32 if value in HALF else value
            if not isinstance(value, torch.Tensor):
                return False if name == "half_to_float" else value
            picked = pick(value) if is_float(value) else widened(value)
            # BatchNorm's schema does not say that it writes to its running statistics.
            return picked.clone() if name in self._written_names or name.startswith("running_") else picked

        named = {name: map_leaves(functools.partial(wide, name), value) for name, value in self.named.items()}
        values = list(named.values())
        result = self.operator(*values[: len(self.args)], **{name: named[name] for name in self.kwargs})
        return _outputs(self._written_in(named), result)


def _outputs(written: list[torch.Tensor], result: Any) -> list[torch.Tensor]:
    return written + [x for x in leaves(result) if torch.is_tensor(x) and all(x is not y for y in written)]
