"""Reads the shard of a DTensor or of a ZeRO-3 parameter that this rank holds.

Nothing here communicates, because a collective that only the observer runs could deadlock or change training. Each
rank records its own shards, and `convcheck.trace` merges them afterwards.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from convcheck.observe import private

_SHARDING_WRAPPERS = ("FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine")
_MAX_ADDEND_ELEMENTS = 2**17
"""The limit for an unreduced gradient, which is written whole at every step. Norm layers and biases are below it."""


class Unreadable(Exception):
    """The program stores its tensors in a way that convcheck cannot read. The message says how."""


@dataclass(frozen=True, eq=False)
class Part:
    """The elements of a tensor that one rank holds, given by the positions that it holds along each dimension."""

    shape: tuple[int, ...]
    positions: tuple[range | torch.Tensor, ...]

    @classmethod
    def of_flat(cls, elements: int, start: int, count: int) -> Part:
        return cls((elements,), (range(start, start + count),))

    @property
    def count(self) -> int:
        return math.prod(map(len, self.positions))

    @property
    def name(self) -> str:
        """An id made of the first positions and the counts, which suffice because parts are equal or disjoint."""
        return ",".join(f"{int(x[0])}+{len(x)}" for x in self.positions) if self.count else "none"

    def indices(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        """Return the indices in the flattened whole tensor of this part's elements from `start` to `stop`."""
        rest, found, stride = torch.arange(start, stop, device=device), 0, 1
        for size, along in reversed(list(zip(self.shape, self.positions, strict=True))):
            at, rest = rest % len(along), rest // len(along)
            found = found + stride * (at + along.start if isinstance(along, range) else along.to(device)[at])  # type: ignore[assignment]
            stride *= size
        return torch.as_tensor(found)


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_distributed(tensor: object) -> bool:
    """Return whether computing with the tensor may run a collective."""
    return is_dtensor(tensor) or hasattr(tensor, "ds_tensor")


def communicates_in_backward(module: nn.Module) -> bool:
    """Return whether even `torch.autograd.grad` through this module would run collectives."""
    is_wrapped = any(kind.__name__ in _SHARDING_WRAPPERS for kind in type(module).__mro__)
    return is_wrapped or any(map(is_distributed, module._parameters.values()))


def local_tensor(tensor: Any) -> torch.Tensor:
    """Return this rank's shard, or the tensor itself if it is not sharded."""
    shard: torch.Tensor = _unwrap_dtensor(tensor) if is_dtensor(tensor) else getattr(tensor, "ds_tensor", tensor)
    part = _part_of_zero_3(tensor)
    return shard if part is None else shard[: part.count]  # ZeRO pads the last rank's shard


def _unwrap_dtensor(tensor: Any) -> Any:
    if not private.find_missing("dtensor"):
        return tensor._local_tensor
    with torch.no_grad():
        return tensor.to_local()


def whole_shape(tensor: torch.Tensor) -> list[int]:
    return list(getattr(tensor, "ds_shape", tensor.shape))


def part_of(tensor: Any) -> Part | None:
    """Return which elements this rank holds, or None if it holds all of them."""
    if not is_dtensor(tensor):
        return _part_of_zero_3(tensor)
    if all(_split_dimension(x) is None for x in tensor.placements):
        return None
    part = Part(tuple(tensor.shape), tuple(_positions(tensor, dimension) for dimension in range(tensor.ndim)))
    if part.count != local_tensor(tensor).numel():
        raise Unreadable(f"the size of a DTensor's local shard does not match its placements, {tensor.placements}")
    return part


def _part_of_zero_3(tensor: Any) -> Part | None:
    if getattr(tensor, "ds_tensor", None) is None:
        return None
    size = tensor.ds_tensor.ds_numel
    start = size * torch.distributed.get_rank(tensor.ds_process_group)
    return Part.of_flat(tensor.ds_numel, start, max(min(size, tensor.ds_numel - start), 0))


def _split_dimension(placement: Any) -> int | None:
    """Return the dimension that a placement shards. In some releases a strided shard is not a `Shard` instance."""
    return getattr(placement, "dim", None)


def _positions(tensor: Any, dimension: int) -> range | torch.Tensor:
    """Return this rank's positions along a dimension. Letting torch shard an `arange` also handles uneven shards."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    size = tensor.shape[dimension]
    splits = [_split_dimension(x) in (dimension, dimension - tensor.ndim) for x in tensor.placements]
    if not any(splits):
        return range(size)
    placements = [x if splits[at] else Replicate() for at, x in enumerate(tensor.placements)]
    positions = torch.arange(size).view([size if at == dimension else 1 for at in range(tensor.ndim)])
    return (
        local_tensor(distribute_tensor(positions, tensor.device_mesh, placements, src_data_rank=None)).reshape(-1).cpu()
    )


def _factor_in_sum(tensor: Any) -> float | None:
    """Return the factor that makes the ranks' local values sum to the whole, or None if no such factor exists."""
    share = 1.0
    for at, placement in enumerate(tensor.placements):
        reduction = getattr(placement, "reduce_op", None) if type(placement).__name__ == "Partial" else None
        if placement.is_replicate() or reduction == "avg":
            share /= tensor.device_mesh.size(at)
        elif reduction != "sum" and _split_dimension(placement) is None:
            return None
    return share


def gradient_addend(gradient: Any) -> torch.Tensor:
    """Return this rank's term of a gradient that is not reduced yet. The terms of all ranks sum to the gradient.

    Under sequence parallelism, a norm layer's gradient stays `Partial` like this until the optimizer reduces it.
    """
    share, part, values = (
        _factor_in_sum(gradient),
        part_of(gradient),
        local_tensor(gradient).detach().reshape(-1).float(),
    )
    if share is None or gradient.numel() > _MAX_ADDEND_ELEMENTS:
        raise Unreadable(
            f"a gradient of shape {list(gradient.shape)} is still {gradient.placements} at the optimizer's step, "
            "and measuring it would take a collective"
        )
    if part:
        values = values.new_zeros(gradient.numel()).index_copy_(0, part.indices(0, part.count, values.device), values)
    meshes: float = torch.distributed.get_world_size() / gradient.device_mesh.size()
    return values * (share / meshes)


def local_loss(loss: Any) -> torch.Tensor:
    """Return this rank's loss, scaled so that its mean over the ranks of its mesh is the whole loss."""
    return local_tensor(loss) * local_loss_factor(loss) if is_dtensor(loss) else torch.as_tensor(loss)


def local_loss_factor(loss: Any) -> float:
    """Return the factor that `local_loss` applies to the local value."""
    return float((_factor_in_sum(loss) or math.nan) * loss.device_mesh.size()) if is_dtensor(loss) else 1.0


def model_parallel_ranks(roots: list[nn.Module]) -> list[int]:
    """Return the ranks of this rank's model-parallel group, which may share a batch, or [] if there is no group."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    sharded_modules = (x for root in roots for x in root.modules() if isinstance(x, fsdp))
    under_fsdp = {id(parameter) for module in sharded_modules for parameter in module.parameters()}
    parameters: list[Any] = [x for root in roots for x in root.parameters() if is_dtensor(x)]
    ranks: set[int] = set()
    for mesh, placements, is_under_fsdp in {(x.device_mesh, x.placements, id(x) in under_fsdp) for x in parameters}:
        # FSDP's mesh dimensions come first: any that replicate, and then the one that shards.
        splits = [at for at, x in enumerate(placements) if _split_dimension(x) is not None]
        own = min(splits, default=mesh.ndim - 1) + 1 if is_under_fsdp else 0
        ranks.update(mesh.mesh[tuple(mesh.get_coordinate()[:own])].reshape(-1).tolist())
    return sorted(ranks) if len(ranks) > 1 else []


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
