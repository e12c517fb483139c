"""huggingface/diffusers#2321: the moving average of the weights is copied into the live model for each evaluation and
never taken out again, so training is set back every time."""

import torch
import torch.nn.functional as F
from networks import mlp
from torch import Tensor, nn
from training import batches, digits, show, start, update

STEPS_PER_EPOCH = 12
BATCH = 128


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def main() -> None:
    run = start()
    images, labels = digits()
    samples = STEPS_PER_EPOCH * BATCH
    model = mlp()
    average = snapshot(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scaler = run.new_scaler()
    for step, (inputs, targets) in enumerate(batches((images[:samples], labels[:samples]), BATCH), 1):
        with run.autocast():
            loss = F.cross_entropy(model(inputs), targets)
        update(loss, optimizer, scaler)
        show(step, loss)
        for name, tensor in model.state_dict().items():
            average[name].lerp_(tensor, (1 + step) ** -0.75)
        if step % STEPS_PER_EPOCH == 0:
            live = snapshot(model)
            model.load_state_dict(average)  # fault
            with torch.no_grad(), run.autocast():
                print(f"validation {F.cross_entropy(model(images[samples:]), labels[samples:]).item():.5f}")
            if not run.fault:
                model.load_state_dict(live)


if __name__ == "__main__":
    main()
