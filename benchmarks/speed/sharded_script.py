"""40 steps of a stack of MLP blocks: in one process, or on two ranks with `fsdp` or `tp`."""

import sys

import torch
from torch import distributed, nn

layout = sys.argv[1]
torch.manual_seed(0)
blocks = [nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(3)]
model, part, parts = nn.Sequential(*blocks), 0, 1
if layout != "alone":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2,))
if layout == "tp":
    for block in blocks:
        parallelize_module(block, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
if layout == "fsdp":
    part, parts = distributed.get_rank(), 2
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(40):
    inputs = torch.randn(256, 512).chunk(parts)[part]
    nn.functional.cross_entropy(model(inputs), inputs[:, :8].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
if distributed.is_initialized():
    distributed.destroy_process_group()
