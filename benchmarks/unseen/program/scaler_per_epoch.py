"""conservationtechlab/animl-py#298: each epoch builds its own GradScaler, so the scale that was found is forgotten,
and steps are skipped again while it is sought anew."""

from itertools import islice

import torch
import torch.nn.functional as F
from networks import mlp
from training import STEPS, batches, digits, show, start, update

STEPS_PER_EPOCH = 10
BATCH = 32


def main() -> None:
    run = start()
    images, labels = digits()
    samples = STEPS_PER_EPOCH * BATCH
    # Raw pixels, from 0 to 16.
    data = enumerate(batches((16 * images[:samples], labels[:samples]), BATCH), 1)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=2e-3, momentum=0.9)
    scaler = run.new_scaler()
    for epoch in range(STEPS // STEPS_PER_EPOCH):
        if run.fault and epoch:
            scaler = run.new_scaler()  # fault
        for step, (inputs, targets) in islice(data, STEPS_PER_EPOCH):
            with run.autocast():
                loss = F.cross_entropy(model(inputs), targets)
            update(loss, optimizer, scaler)
            show(step, loss)


if __name__ == "__main__":
    main()
