"""wkentaro/pytorch-fcn#57: a validation in mid-epoch leaves the model in eval mode, so it trains without dropout
until the next epoch begins."""

import torch
import torch.nn.functional as F
from torch import nn
from training import batches, digits, show, start, update

STEPS_PER_EPOCH = 20
VALIDATE_EVERY = 12
BATCH = 64


def main() -> None:
    run = start()
    images, labels = digits()
    samples = STEPS_PER_EPOCH * BATCH
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = run.new_scaler()
    for step, (inputs, targets) in enumerate(batches((images[:samples], labels[:samples]), BATCH), 1):
        if step % STEPS_PER_EPOCH == 1:
            model.train()
        with run.autocast():
            loss = F.cross_entropy(model(inputs), targets)
        update(loss, optimizer, scaler)
        show(step, loss)
        if step % VALIDATE_EVERY == 0:
            model.eval()  # fault
            with torch.no_grad(), run.autocast():
                print(f"validation {F.cross_entropy(model(images[samples:]), labels[samples:]).item():.5f}")
            if not run.fault:
                model.train()


if __name__ == "__main__":
    main()
