"""Adds the rounding noise that turns a run into a twin.

A twin is a run of the reference whose matmuls have rounding errors of the size that a low-precision format would
cause. Each twin rounds differently, so the spread between twins shows how far rounding alone can move a signal.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch

from convcheck.core.formats import FORMATS, FP8_MANTISSA_BITS, FP32_TWIN_BITS
from convcheck.observe.tensors import HALF, is_dense, storage_checksum, view_like, whole_storage

_MAX_CACHED_BYTES = 512 * 2**20
"""The limit for the cache of rounded weights."""


class Twin:
    """Rounds to a format's mantissa, on a grid that is shifted for each twin. The range stays that of fp32."""

    def __init__(self, number_format: str, index: int, recasts: bool = False) -> None:
        self._format, self.index, self._recasts = number_format, index, recasts
        self._bits = min(FORMATS[number_format].mantissa_bits, FP32_TWIN_BITS)
        self._shifts: dict[int, float] = {}
        self._stopped = False
        self._cache: WeakKeyDictionary[torch.UntypedStorage, tuple[object, torch.Tensor]] = WeakKeyDictionary()
        self.in_fp8: Callable[[list[torch.Tensor]], list[str] | None] = lambda operands: None
        """Returns the dtype of each operand if the running matmul is to be rounded as fp8, or else None."""
        self.is_exact: Callable[[], bool] = lambda: False
        """Returns whether the case runs the running matmul in fp32."""
        self.in_set_up = False
        """Whether the program may still be preparing its data and weights, which are then left exact."""

    def rounds_matmul(self, operands: list[torch.Tensor]) -> bool:
        """A trainable operand ends the set-up. So does one on a GPU, where a case may use TF32 for any matmul."""
        self.in_set_up = self.in_set_up and all(x.is_cpu and not x.requires_grad for x in operands)
        return not self.in_set_up

    def stop(self) -> None:
        """Turn rounding off for the rest of the run."""
        self._stopped = True
        self._cache.clear()

    def round(self, tensor: torch.Tensor, fp8: str | None = None, size: int | None = None) -> torch.Tensor:
        """Round on the grid for tensors of `size` elements, which by default is the tensor's own."""
        if self._stopped or self.is_exact():
            return tensor
        if tensor.dtype in HALF:  # some values move by one ulp, as if they had been rounded differently
            return self.round(tensor.float(), fp8, size).to(tensor.dtype)
        if tensor.dtype != torch.float32:
            return tensor
        shift = self._shift(size or tensor.numel())
        dropped = FORMATS["fp32"].mantissa_bits - (FP8_MANTISSA_BITS[fp8] if fp8 else self._bits)
        # A NaN's bits may all be set, as CUDA's are. Rounding would carry into its sign, and leave a zero.
        rounded = (tensor * shift).nan_to_num_(math.nan, math.inf, -math.inf)
        rounded.view(torch.int32).add_(1 << (dropped - 1)).bitwise_and_(-1 << dropped)
        return rounded.div_(shift)

    def round_operand(self, tensor: torch.Tensor, fp8: str | None = None) -> torch.Tensor:
        if self._recasts and not fp8 and (weights := _find_weights_before_cast(tensor)) is not None:
            return self._recast(tensor, weights.detach())
        return self._round_weights(tensor) if _is_whole_parameter(tensor) and not fp8 else self.round(tensor, fp8)

    def round_added(self, tensor: torch.Tensor, result_size: int | None = None) -> torch.Tensor:
        """Round a tensor that is added and not multiplied: a bias, a recurrent state or a mask.

        A bias goes on the grid of the result, which has `result_size` elements. A real format has one grid for both, so
        small terms that are added to a large bias always round away. With two grids they would sometimes round up, and
        the twin would keep information that the format loses.
        """
        if not tensor.is_floating_point() or not is_dense(tensor) or not tensor.numel():
            return tensor
        # Round the underlying memory, because attention kernels need a mask's padded or broadcast strides.
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        memory = tensor.as_strided((span,), (1,))
        rounded = self.round(memory, size=result_size)
        # A mask's lowest finite value must not round to -inf, which would turn a fully masked row into NaN.
        return torch.where(rounded.isinf(), memory, rounded).as_strided(tensor.shape, tensor.stride())

    def _recast(self, operand: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Cast fp32 weights again with other errors. Noise on top of the first cast would leave its errors in."""
        cast = operand if operand._base is None else operand._base
        recast = self.round(weights).to(cast.dtype)
        # A cast that is older than the weights is a fault of the program's, which must remain.
        recast = torch.where(cast == weights.to(cast.dtype), recast, cast)
        return view_like(torch.empty_like(cast).copy_(recast), operand)

    def _round_weights(self, tensor: torch.Tensor) -> torch.Tensor:
        """Round and cache weights, which are used several times between updates and never change if frozen."""
        if self.is_exact():
            return tensor
        storage, flat = tensor.untyped_storage(), whole_storage(tensor)
        state = tensor._version, storage_checksum(flat)  # a change through `.data` leaves the version as it was
        cached_state, rounded = self._cache.get(storage, (None, flat))
        if cached_state != state:
            rounded = self.round(flat) if tensor.ndim > 1 else self.round_added(flat)
            if cached_state or flat.nbytes + sum(x.nbytes for _, x in self._cache.values()) <= _MAX_CACHED_BYTES:
                self._cache[storage] = state, rounded
        return view_like(rounded, tensor)

    def _shift(self, size: int) -> float:
        # The shift depends only on the tensor's size, so a weight rounds the same way in forward and backward and in
        # every step, as it does in real half precision. Shifts stay below 1 so that mask constants cannot overflow.
        if size not in self._shifts:
            self._shifts[size] = 2.0 ** -random.Random(f"{self._format}/{self.index}/{size}").random()
        return self._shifts[size]


def _find_weights_before_cast(operand: torch.Tensor) -> torch.Tensor | None:
    """Return the trainable fp32 weights of which the operand is a half-precision copy, or a view of such a copy."""
    cast = operand if operand._base is None else operand._base
    if cast.dtype not in HALF or cast.grad_fn is None or cast.grad_fn.name() != "ToCopyBackward0":
        return None
    weights = getattr(cast.grad_fn.next_functions[0][0], "variable", None)
    is_plain = type(weights) is torch.nn.Parameter and (weights.dtype, weights.device) == (torch.float32, cast.device)
    return weights if is_plain else None


def _is_whole_parameter(tensor: torch.Tensor) -> bool:
    """Return whether the tensor covers all of a CPU parameter. On a GPU, its checksum would make the host wait."""
    if type(tensor if tensor._base is None else tensor._base) is not torch.nn.Parameter:
        return False
    is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and is_dense(tensor) and not tensor.is_inference()
    return is_plain and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
