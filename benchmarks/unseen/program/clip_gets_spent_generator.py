"""pytorch/pytorch#148259: the generator of parameters is used up before it reaches `clip_grad_norm_`, which then clips
nothing."""

import torch
import torch.nn.functional as F
from networks import mlp
from torch import Tensor, nn
from training import evaluate, regression, show, split, start


def main() -> None:
    run = start()
    model = mlp(16, 32, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    data, held_out = split(regression(3584, 16, 4), 64)
    # A sensor's occasional glitches are the reason to clip.
    for inputs, _ in data[4::9]:
        inputs[0] *= 30

    def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(model(inputs), targets)

    for step, (inputs, targets) in enumerate(data, 1):
        with run.autocast():
            loss = loss_of(inputs, targets)
        optimizer.zero_grad()
        loss.backward()
        parameters = model.parameters() if run.fault else list(model.parameters())  # fault
        print(f"largest gradient {max(weight.grad.abs().max().item() for weight in parameters):.5f}")
        nn.utils.clip_grad_norm_(parameters, 1.0)  # fault
        optimizer.step()
        show(step, loss)
    evaluate(run, held_out, loss_of)


if __name__ == "__main__":
    main()
