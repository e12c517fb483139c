"""starVLA/starVLA#210: under gradient accumulation the scheduler is stepped after every micro-batch, so the schedule
runs out in a fraction of the updates that it was made for."""

import math

import torch
import torch.nn.functional as F
from networks import mlp
from training import STEPS, batches, digits, show, start

MICRO_BATCHES = 2
WARM_UP = 4


def warm_cosine(step: int) -> float:
    if step < WARM_UP:
        return (step + 1) / WARM_UP
    return 0.05 + 0.95 * (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))) / 2


def main() -> None:
    run = start()
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_cosine)
    scaler = run.new_scaler()
    for count, (images, labels) in enumerate(batches(digits(), 32, STEPS * MICRO_BATCHES), 1):
        with run.autocast():
            loss = F.cross_entropy(model(images), labels)
        scaler.scale(loss / MICRO_BATCHES).backward()
        is_last = count % MICRO_BATCHES == 0
        if is_last:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            show(count // MICRO_BATCHES, loss)
        if is_last or run.fault:
            scheduler.step()  # fault


if __name__ == "__main__":
    main()
