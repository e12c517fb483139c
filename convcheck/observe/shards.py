"""Reads the part of a tensor that this rank holds. Nothing here communicates."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_SHARDING_WRAPPERS = ("FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine")
_MOST_IN_AN_ADDEND = 2**17
"""Elements. They are written to the trace at every step. Norms and biases, which have such gradients, have fewer."""


class Unreadable(Exception):
    """The program lays out its tensors in a way that convcheck cannot read. The message says which."""


@dataclass(frozen=True, eq=False)
class Part:
    """The elements of a whole tensor that one rank holds: all combinations of these positions, in their order."""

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
        """Two ranks' parts of a tensor are the same or have no element in common, so their first one tells."""
        return ",".join(f"{int(x[0])}+{len(x)}" for x in self.positions) if self.count else "none"

    def indices(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        """Where these of its elements lie in the flattened whole."""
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
    """Whether computing with it may communicate."""
    return is_dtensor(tensor) or hasattr(tensor, "ds_tensor")


def communicates_in_backward(module: nn.Module) -> bool:
    """Whether even a backward that keeps its gradients to itself would run collectives."""
    is_wrapped = any(kind.__name__ in _SHARDING_WRAPPERS for kind in type(module).__mro__)
    return is_wrapped or any(map(is_distributed, module._parameters.values()))


def local_tensor(tensor: Any) -> torch.Tensor:
    """Its memory on this rank. Arithmetic on a whole DTensor could communicate."""
    found: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else getattr(tensor, "ds_tensor", tensor)
    part = _of_zero_3(tensor)
    return found if part is None else found[: part.count]  # the last rank's is padded


def whole_shape(tensor: torch.Tensor) -> list[int]:
    return list(getattr(tensor, "ds_shape", tensor.shape))


def part_of(tensor: Any) -> Part | None:
    """None for a tensor that this rank holds whole."""
    if not is_dtensor(tensor):
        return _of_zero_3(tensor)
    if all(_split_dimension(x) is None for x in tensor.placements):
        return None
    part = Part(tuple(tensor.shape), tuple(_positions(tensor, dimension) for dimension in range(tensor.ndim)))
    if part.count != local_tensor(tensor).numel():
        raise Unreadable(f"a DTensor's shards do not lie where its placements, {tensor.placements}, say")
    return part


def _of_zero_3(tensor: Any) -> Part | None:
    if getattr(tensor, "ds_tensor", None) is None:
        return None
    size = tensor.ds_tensor.ds_numel
    start = size * torch.distributed.get_rank(tensor.ds_process_group)
    return Part.of_flat(tensor.ds_numel, start, max(min(size, tensor.ds_numel - start), 0))


def _split_dimension(placement: Any) -> int | None:
    """Strided shards have a dimension too, and in some releases they are no Shard."""
    return getattr(placement, "dim", None)


def _positions(tensor: Any, dimension: int) -> range | torch.Tensor:
    """torch splits the positions as it has split the tensor, so uneven and strided shards need no rule of ours."""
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


def share_of_sum(tensor: Any) -> float | None:
    """The factor on each rank's values in a sum over its mesh that gives the whole. None if no sum gives it."""
    share = 1.0
    for at, placement in enumerate(tensor.placements):
        reduction = getattr(placement, "reduce_op", None) if type(placement).__name__ == "Partial" else None
        if placement.is_replicate() or reduction == "avg":
            share /= tensor.device_mesh.size(at)
        elif reduction != "sum" and _split_dimension(placement) is None:
            return None
    return share


def addend(gradient: Any) -> torch.Tensor:
    """For a gradient that is not laid out as its parameter: the whole is the sum of this over all ranks.

    Under sequence parallelism a norm's gradient is such a pending sum, until the optimizer reduces it.
    """
    share, part, values = share_of_sum(gradient), part_of(gradient), local_tensor(gradient).detach().reshape(-1).float()
    if share is None or gradient.numel() > _MOST_IN_AN_ADDEND:
        raise Unreadable(
            f"a gradient of shape {list(gradient.shape)} is still {gradient.placements} at the optimizer's step, "
            "and measuring it would take a collective"
        )
    if part:
        values = values.new_zeros(gradient.numel()).index_copy_(0, part.indices(0, part.count, values.device), values)
    meshes: float = torch.distributed.get_world_size() / gradient.device_mesh.size()
    return values * (share / meshes)


def loss_of_rank(loss: Any) -> torch.Tensor:
    """Its mean over the ranks of its mesh is the whole."""
    return local_tensor(loss) * local_loss_factor(loss) if is_dtensor(loss) else torch.as_tensor(loss)


def local_loss_factor(loss: Any) -> float:
    """The factor on its local value that gives `loss_of_rank`."""
    return float((share_of_sum(loss) or math.nan) * loss.device_mesh.size()) if is_dtensor(loss) else 1.0


def model_parallel_ranks(roots: list[nn.Module]) -> list[int]:
    """The ranks that compute one model with this one, and so may share its batch. Empty if there are none."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    sharded_modules = (x for root in roots for x in root.modules() if isinstance(x, fsdp))
    under_fsdp = {id(parameter) for module in sharded_modules for parameter in module.parameters()}
    parameters: list[Any] = [x for root in roots for x in root.parameters() if is_dtensor(x)]
    ranks: set[int] = set()
    for mesh, placements, is_under in {(x.device_mesh, x.placements, id(x) in under_fsdp) for x in parameters}:
        # FSDP puts its own dimensions first: any that replicate, and then the one that shards.
        splits = [at for at, x in enumerate(placements) if _split_dimension(x) is not None]
        own = min(splits, default=mesh.ndim - 1) + 1 if is_under else 0
        ranks.update(mesh.mesh[tuple(mesh.get_coordinate()[:own])].reshape(-1).tolist())
    return sorted(ranks) if len(ranks) > 1 else []


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
