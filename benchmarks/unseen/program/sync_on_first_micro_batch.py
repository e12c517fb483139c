"""modelscope/FunASR#3472: under gradient accumulation DDP reduces after the first micro-batch instead of the last, so
each rank keeps the gradients of its other micro-batches to itself."""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from networks import mlp
from torch.nn.parallel import DistributedDataParallel
from training import clusters, evaluate, show, split, start

MICRO_BATCHES = 2


def main() -> None:
    run = start()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    model = network = mlp(32, 64, 10)
    if ranks > 1:
        dist.init_process_group("gloo", os.environ.get("INIT_METHOD"), rank=rank, world_size=ranks)
        model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data, held_out = split(clusters(3584), 64)
    for step, batch in enumerate(data, 1):
        optimizer.zero_grad()
        total = torch.zeros(())
        for index in range(MICRO_BATCHES):
            inputs, labels = (x.chunk(MICRO_BATCHES)[index].chunk(ranks)[rank] for x in batch)
            reduces = (index if run.fault else index + 1) % MICRO_BATCHES == 0  # fault
            with nullcontext() if reduces or ranks == 1 else model.no_sync():  # fault
                with run.autocast():
                    loss = F.cross_entropy(model(inputs), labels) / MICRO_BATCHES
                loss.backward()
            total += loss.detach()
        optimizer.step()
        if rank == 0:
            show(step, total)
    if rank == 0:
        evaluate(run, held_out, lambda inputs, labels: F.cross_entropy(network(inputs), labels))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
