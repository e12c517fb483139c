"""lightly-ai/lightly#1528: the backward of a contrastive loss's all-gather keeps only the local rank's gradient, so
features never learn from being other ranks' negatives."""

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from networks import mlp
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from training import batches, digits, show, start, update

BATCH = 64
TEMPERATURE = 0.2


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, sum_over_ranks: bool) -> Tensor:
        ctx.sum_over_ranks = sum_over_ranks
        parts = [torch.empty_like(features) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, features.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.sum_over_ranks:
            gradient = gradient.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(gradient)
        return gradient.chunk(dist.get_world_size())[dist.get_rank()], None  # fault


def main() -> None:
    run = start()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    model = mlp(outputs=16)
    if ranks > 1:
        dist.init_process_group("gloo")
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    scaler = run.new_scaler()
    mine = torch.arange(BATCH).chunk(ranks)[rank]
    augmentation = torch.Generator().manual_seed(2)
    for step, (images, _) in enumerate(batches(digits(), BATCH), 1):
        views = images[:, None] + 0.15 * torch.randn(BATCH, 2, 64, generator=augmentation)
        with run.autocast():
            features = F.normalize(model(views[mine]).float(), dim=-1)
        everyone = Gather.apply(features, not run.fault) if ranks > 1 else features
        loss = sum(F.cross_entropy(features[:, v] @ everyone[:, 1 - v].T / TEMPERATURE, mine) for v in (0, 1)) / 2
        update(loss, optimizer, scaler)
        if rank == 0:
            show(step, loss)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
