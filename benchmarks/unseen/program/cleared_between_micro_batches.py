"""pytorch/torchtitan#3575: gradients are cleared before each micro-batch, not once for each update, so only the last
micro-batch is learned from."""

import torch
import torch.nn.functional as F
from networks import mlp
from training import batches, digits, show, start

MICRO_BATCHES = 4


def main() -> None:
    run = start()
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scaler = run.new_scaler()
    for step, (images, labels) in enumerate(batches(digits(), 128), 1):
        total = torch.zeros(())
        for inputs, targets in zip(images.chunk(MICRO_BATCHES), labels.chunk(MICRO_BATCHES), strict=True):
            if run.fault:
                optimizer.zero_grad()  # fault
            with run.autocast():
                loss = F.cross_entropy(model(inputs), targets) / MICRO_BATCHES
            scaler.scale(loss).backward()
            total += loss.detach()
        scaler.step(optimizer)
        scaler.update()
        if not run.fault:
            optimizer.zero_grad()
        show(step, total)


if __name__ == "__main__":
    main()
