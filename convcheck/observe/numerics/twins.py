"""Rounding twins: fp32 arithmetic with rounding noise of a half-precision format's size."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch

from convcheck.core.formats import FORMATS, FP8_MANTISSA_BITS
from convcheck.observe.tensors import HALF, is_dense, storage_checksum, view_like, whole_storage

_MOST_KEPT = 512 * 2**20
"""Bytes of rounded weights."""


class Twin:
    """Rounds to the format's mantissa on a grid of its own. It keeps fp32's range, so nothing underflows."""

    def __init__(self, number_format: str, index: int) -> None:
        self._name = f"{number_format}/{index}"
        self._bits = FORMATS[number_format].mantissa_bits
        self._shifts: dict[int, float] = {}
        self._stopped = False
        self._kept: WeakKeyDictionary[torch.UntypedStorage, tuple[object, torch.Tensor]] = WeakKeyDictionary()
        self.in_fp8: Callable[[list[torch.Tensor]], list[str] | None] = lambda operands: None
        """For a matmul that is to be rounded as fp8 would, the dtype of each operand."""

    def stop(self) -> None:
        """From now on it rounds nothing."""
        self._stopped = True
        self._kept.clear()

    def round(self, tensor: torch.Tensor, fp8: str | None = None) -> torch.Tensor:
        if self._stopped:
            return tensor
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

    def round_operand(self, tensor: torch.Tensor, fp8: str | None = None) -> torch.Tensor:
        return self._round_weights(tensor) if _is_whole_parameter(tensor) and not fp8 else self.round(tensor, fp8)

    def round_added(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a bias, a state or a mask."""
        is_bias = tensor.ndim == 1 and _is_whole_parameter(tensor)
        return self._round_weights(tensor) if is_bias else self._round_memory(tensor)

    def _round_weights(self, tensor: torch.Tensor) -> torch.Tensor:
        """They are multiplied several times between two changes, and frozen ones never change."""
        storage, flat = tensor.untyped_storage(), whole_storage(tensor)
        state = tensor._version, storage_checksum(flat)  # a change through `.data` leaves the version as it was
        then, rounded = self._kept.get(storage, (None, flat))
        if then != state:
            rounded = self.round(flat) if tensor.ndim > 1 else self._round_memory(flat)
            if then or flat.nbytes + sum(x.nbytes for _, x in self._kept.values()) <= _MOST_KEPT:
                self._kept[storage] = state, rounded
        return view_like(rounded, tensor)

    def _round_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        """Attention kernels need a mask's strides as they are: padded, or broadcast."""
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


def _is_whole_parameter(tensor: torch.Tensor) -> bool:
    """Or a view of all of one. Only on a CPU, since a GPU would make the host wait for its checksum."""
    if type(tensor if tensor._base is None else tensor._base) is not torch.nn.Parameter:
        return False
    is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and is_dense(tensor) and not tensor.is_inference()
    return is_plain and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
