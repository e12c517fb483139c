"""The operators that tensor cores run: which of their tensors are in the low precision, and how much work they do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Operator:
    family: str
    operands: tuple[int, ...]
    """Positions of the arguments that are multiplied."""
    results: tuple[int, ...]
    """Positions of the results that have the operands' dtype."""
    multiply_adds: Callable[[Arguments, torch.Tensor], float]
    """From the arguments and the first result that there is."""


def _matmul(left: int) -> Operator:
    return Operator("matmul", (left, left + 1), (0,), lambda args, out: out.numel() * args[left].shape[-1])


def _attention(query: int, operands: tuple[int, ...], results: tuple[int, ...]) -> Operator:
    return Operator("attention", operands, results, lambda args, _: 2 * args[query].numel() * args[query + 1].shape[-2])


def _rnn(operands: tuple[int, ...], results: tuple[int, ...]) -> Operator:
    return Operator("rnn", operands, results, lambda args, out: 8 * args[0].numel() * out.shape[-1])


def _per_output(weight: torch.Tensor) -> int:
    return weight.numel() // max(weight.shape[0], 1)


_OPERATORS = {
    "mm": _matmul(0),
    "bmm": _matmul(0),
    "mv": _matmul(0),
    "addmm": _matmul(1),
    "addmv": _matmul(1),
    "addbmm": _matmul(1),
    "baddbmm": _matmul(1),
    "convolution": Operator("conv", (0, 1), (0,), lambda args, out: out.numel() * _per_output(args[1])),
    "convolution_backward": Operator(
        "conv", (0, 1, 2), (0, 1, 2), lambda args, _: 2 * args[0].numel() * _per_output(args[2])
    ),
    "mkldnn_rnn_layer": _rnn((0, 1, 2), (0, 1, 2)),
    "mkldnn_rnn_layer_backward": _rnn((0, 1, 2, 10), tuple(range(7))),
    "_cudnn_rnn": _rnn((0,), (0,)),
}
for _kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"):
    _OPERATORS[f"_scaled_dot_product_{_kernel}"] = _attention(0, (0, 1, 2), (0,))
    _OPERATORS[f"_scaled_dot_product_{_kernel}_backward"] = _attention(1, (0, 1, 2, 3), (0, 1, 2))


def tensor_core_operators() -> Iterator[tuple[Any, Operator]]:
    """Each such ATen overload that this torch has. Compiled code calls the `out` overloads of the matmuls."""
    for name, operator in _OPERATORS.items():
        if packet := getattr(torch.ops.aten, name, None):
            yield packet.default, operator
            if operator.family == "matmul":
                yield packet.out, operator
