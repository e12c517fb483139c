"""Rounding twins: fp32 arithmetic with rounding noise of a half-precision format's size."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

import torch

from convcheck.formats import FORMATS, FP8_MANTISSA_BITS
from convcheck.numerics.operators import HALF, is_dense


class Twin:
    """Rounds to the format's mantissa on a grid of its own. It keeps fp32's range, so nothing underflows."""

    def __init__(self, number_format: str, index: int) -> None:
        self._name = f"{number_format}/{index}"
        self._bits = FORMATS[number_format].mantissa_bits
        self._shifts: dict[int, float] = {}
        self.in_fp8: Callable[[list[torch.Tensor]], list[str] | None] = lambda operands: None
        """For a matmul that is to be rounded as fp8 would, the dtype of each operand."""

    def round(self, tensor: torch.Tensor, fp8: str | None = None) -> torch.Tensor:
        if tensor.dtype in HALF:  # moves some values to a neighbour: other rounding
            return self.round(tensor.float(), fp8).to(tensor.dtype)
        if tensor.dtype != torch.float32:
            return tensor
        shift = self._shift(tensor.numel())
        dropped = FORMATS["fp32"].mantissa_bits - (FP8_MANTISSA_BITS[fp8] if fp8 else self._bits)
        # A NaN's bits may all be set, as CUDA's are. Rounding would carry into its sign, and leave a zero.
        rounded = (tensor * shift).nan_to_num_(math.nan, math.inf, -math.inf)
        rounded.view(torch.int32).add_(1 << (dropped - 1)).bitwise_and_(-1 << dropped)
        return rounded.div_(shift)

    def round_added(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a bias, a state or a mask. Attention kernels need a mask's strides as they are: padded, or broadcast."""
        if not tensor.is_floating_point() or not is_dense(tensor) or not tensor.numel():
            return tensor
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        memory = tensor.as_strided((span,), (1,))
        rounded = self.round(memory)
        # The lowest number masks a whole row to equal weights, where -inf would give NaN.
        return torch.where(rounded.isinf(), memory, rounded).as_strided(tensor.shape, tensor.stride())

    def _shift(self, size: int) -> float:
        # A site is known by its size. A weight then rounds alike in forward and backward, and from one step to the
        # next, as it does in real half precision. Shifts stay below 1 so that mask constants cannot overflow.
        if size not in self._shifts:
            self._shifts[size] = 2.0 ** -random.Random(f"{self._name}/{size}").random()
        return self._shifts[size]
