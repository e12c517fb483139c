"""Shards the model with FSDP2."""

from __future__ import annotations

import torch
from torch import distributed, nn


def shard(model: nn.Module, device: torch.device, compute_in: torch.dtype | None) -> None:
    """Each block is a unit of its own. Gradients are reduced in fp32, and BatchNorm stays in it, as at apex's O2."""
    # Imported only now, since it takes a second.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(compute_in, torch.float32)
    for module in model.modules() if compute_in else ():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy())
    blocks = [block for module in model.modules() if isinstance(module, nn.ModuleList) for block in module]
    for unit in (*reversed(blocks), model):
        if not isinstance(unit, (nn.ModuleList, nn.ModuleDict)) and not hasattr(unit, "set_requires_gradient_sync"):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
