"""Lists the ATen operators that run on tensor cores, with their low-precision tensors and their amount of work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Operator:
    family: str
    operands: tuple[int, ...]
    """Positions of the arguments that are multiplied. Each is a tensor, a list of them, or None."""
    results: tuple[int, ...]
    """Positions of the results that are rounded as the operands are."""
    multiply_adds: Callable[[Arguments, Any], float]
    """Computes the number of multiply-adds from the arguments and the result."""
    kernel: str = ""
    """For attention, the kernel's name as users know it."""
    added: tuple[int, ...] = ()
    """Positions of the further arguments that autocast puts in the low precision: biases, states and masks."""
    result_size: Callable[[Arguments], int] | None = None
    """For an operator that adds a bias to its result, computes the result's number of elements from the arguments."""


def _matmul(left: int, family: str = "matmul") -> Operator:
    def work(args: Arguments, out: torch.Tensor) -> float:
        return float(out.numel() * args[left].shape[-1])

    def size(args: Arguments) -> int:
        return int(args[left].shape[:-1].numel() * (1 if family == "vector" else args[left + 1].shape[-1]))

    return Operator(family, (left, left + 1), (0,), work, added=tuple(range(left)), result_size=size)


def _grouped_work(args: Arguments, out: torch.Tensor) -> float:
    left, right = args[:2]
    if left.ndim == right.ndim == 2:  # the groups split the dimension that is summed over
        return float(left.numel() * right.shape[-1])
    return float(out.numel() * left.shape[-1])


def _foreach_work(args: Arguments, outs: list[torch.Tensor]) -> float:
    return sum(out.numel() * left.shape[-1] for left, out in zip(args[0], outs, strict=True))


def _convolution_work(inputs: torch.Tensor, weight: torch.Tensor, outputs: torch.Tensor, transposed: bool) -> int:
    return (inputs if transposed else outputs).numel() * weight.shape[1:].numel()


def _convolution_size(args: Arguments) -> int:
    inputs, weight, _, stride, padding, dilation, transposed, output_padding, groups = args[:9]

    def length(axis: int) -> int:
        # A list of one number applies to every axis.
        step, pad, gap, extra = (x[axis % len(x)] for x in (stride, padding, dilation, output_padding or [0]))
        size, reach = inputs.shape[2 + axis], gap * (weight.shape[2 + axis] - 1) + 1
        return int((size - 1) * step - 2 * pad + reach + extra if transposed else (size + 2 * pad - reach) // step + 1)

    channels = weight.shape[1] * groups if transposed else len(weight)
    return int(len(inputs) * channels * math.prod(map(length, range(inputs.ndim - 2))))


def _attention(kernel: str, backward: bool, longest_key: int | None = None, mask: int | None = None) -> Operator:
    """`longest_key` is the position of the maximum key length, in kernels that take packed sequences."""
    query = int(backward)

    def work(args: Arguments, _: Any) -> float:
        keys = args[query + 1].shape[-2] if longest_key is None else args[longest_key] or args[query + 1].shape[1]
        return float((4 if backward else 2) * args[query].numel() * keys)  # as if attention were written with matmuls

    added = () if mask is None else (mask,)
    return Operator("attention", tuple(range(query + 3)), (0, 1, 2) if backward else (0,), work, kernel, added)


def _rnn(
    operands: tuple[int, ...],
    results: tuple[int, ...],
    weights: Callable[[Arguments], Any],
    n: int,
    added: tuple[int, ...],
) -> Operator:
    def work(args: Arguments, _: Any) -> float:
        return float(n * args[0].shape[:-1].numel() * sum(x.numel() for x in weights(args) if x.ndim == 2))

    return Operator("rnn", operands, results, work, added=added)


_CONVOLUTION = Operator(
    "conv",
    (0, 1),
    (0,),
    lambda args, out: _convolution_work(args[0], args[1], out, args[6]),
    added=(2,),
    result_size=_convolution_size,
)
_SUMMED_MATMULS = Operator(
    "matmul",
    (1, 2),
    (0,),
    lambda args, _: args[1].numel() * args[2].shape[-1],
    added=(0,),
    result_size=lambda args: args[1].shape[-2] * args[2].shape[-1],
)

OPERATORS = {
    "mm": _matmul(0),
    "bmm": _matmul(0),
    "addmm": _matmul(1),
    "_addmm_activation": _matmul(1),
    "baddbmm": _matmul(1),
    "addbmm": _SUMMED_MATMULS,
    "mv": _matmul(0, "vector"),
    "addmv": _matmul(1, "vector"),
    "_scaled_mm": _matmul(0),
    "_scaled_mm_v2": _matmul(0),
    "_grouped_mm": Operator("matmul", (0, 1), (0,), _grouped_work),
    "_scaled_grouped_mm": Operator("matmul", (0, 1), (0,), _grouped_work),
    "_scaled_grouped_mm_v2": Operator("matmul", (0, 1), (0,), _grouped_work),
    "_foreach_mm": Operator("matmul", (0, 1), (0,), _foreach_work),
    "convolution": _CONVOLUTION,
    "_convolution": _CONVOLUTION,
    "convolution_backward": Operator(
        "conv",
        (0, 1, 2),
        (0, 1, 2),
        lambda args, _: sum(args[10][:2]) * _convolution_work(args[1], args[2], args[0], args[7]),
    ),
    "mkldnn_rnn_layer": _rnn((0, 1, 2), (0, 1, 2), lambda args: args[1:3], 1, (3, 4, 5, 6)),
    "mkldnn_rnn_layer_backward": _rnn((0, 1, 2, 10), tuple(range(7)), lambda args: args[1:3], 2, (3, 4, 5, 6, 11, 12)),
    "_cudnn_rnn": _rnn((0, 1, 3), (0, 1, 2), lambda args: args[1], 1, (4, 5)),
    "_cudnn_rnn_backward": _rnn((0, 1, 3, 7), (0, 1, 2, 3), lambda args: args[1], 2, (4, 5, 8, 9)),
    "_scaled_dot_product_flash_attention_for_cpu": _attention("flash", False, mask=5),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention("flash", True, mask=8),
    "_scaled_dot_product_flash_attention": _attention("flash", False),
    "_scaled_dot_product_flash_attention_backward": _attention("flash", True),
    "_scaled_dot_product_efficient_attention": _attention("memory-efficient", False, mask=3),
    "_scaled_dot_product_efficient_attention_backward": _attention("memory-efficient", True, mask=4),
    "_scaled_dot_product_cudnn_attention": _attention("cuDNN", False, mask=3),
    "_scaled_dot_product_cudnn_attention_backward": _attention("cuDNN", True, mask=8),
    "_flash_attention_forward": _attention("flash", False, 6),
    "_flash_attention_backward": _attention("flash", True, 9),
    "_efficient_attention_forward": _attention("memory-efficient", False, 7, mask=3),
    "_efficient_attention_backward": _attention("memory-efficient", True, 9, mask=4),
    "_cudnn_attention_forward": _attention("cuDNN", False, 7, mask=3),
    "_cudnn_attention_backward": _attention("cuDNN", True, 12, mask=8),
}


def find_operator(overload: Any) -> Operator | None:
    return OPERATORS.get(overload.overloadpacket.__name__.removesuffix("_"))


def tensor_core_operators() -> Iterator[tuple[Any, Any, Operator]]:
    """Yield each listed overload that this torch has, its out-of-place form, and its description."""
    for name, operator in OPERATORS.items():
        if (packet := getattr(torch.ops.aten, name, None)) is None:
            continue
        for form in packet.overloads():
            # torch generates the `out` forms of the other families, and they call the plain one.
            if form != "deprecated" and (not form.endswith("out") or operator.family in ("matmul", "vector")):
                plain = form.removesuffix("out").removesuffix("_") or "default"
                yield getattr(packet, form), getattr(packet, plain), operator
        if in_place := getattr(torch.ops.aten, f"{name}_", None):
            yield in_place.default, packet.default, operator
