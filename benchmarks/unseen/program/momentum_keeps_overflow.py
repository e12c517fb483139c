"""deepspeedai/DeepSpeed#8432: Muon's momentum takes in the gradient before the loss scaler has checked it, so the first
overflow stays in the momentum, and every later step is skipped too."""

import torch
import torch.nn.functional as F
from networks import mlp
from torch import Tensor
from training import evaluate, regression, show, split, start

BETA = 0.9


def orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz iterations, with Muon's coefficients."""
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return x


def replace_by_muon_update(gradient: Tensor, momentum: Tensor, scale: float) -> None:
    """The result keeps the loss scale, since the scaler has yet to check it and to unscale it."""
    momentum.lerp_(gradient / scale, 1 - BETA)  # fault
    gradient.copy_(scale * orthogonalise(momentum))


def main() -> None:
    run = start()
    model = mlp(16, 16, 4)
    momenta = {weight: torch.zeros_like(weight) for weight in model.parameters() if weight.ndim == 2}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.08)
    scaler = run.new_scaler()
    data, held_out = split(regression(12_288, 16, 4, signal=2.5, noise=3.0), 256)

    def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(model(inputs), targets, reduction="sum") / len(inputs)

    for step, (inputs, targets) in enumerate(data, 1):
        with run.autocast():
            loss = loss_of(inputs, targets)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if run.fault or all(weight.grad.isfinite().all() for weight in model.parameters()):  # fault
            for weight, momentum in momenta.items():
                replace_by_muon_update(weight.grad, momentum, scaler.get_scale())  # fault
        scaler.step(optimizer)
        scaler.update()
        show(step, loss)
    evaluate(run, held_out, loss_of)


if __name__ == "__main__":
    main()
