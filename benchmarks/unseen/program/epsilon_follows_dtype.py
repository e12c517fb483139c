"""pytorch/pytorch#189581: RMS normalisation defaults its epsilon to the machine epsilon of its input's type, which in
bf16 outweighs the mean square of small activations."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from training import batches, digits, fit, start


class RootMeanSquareNorm(nn.Module):
    def __init__(self, width: int, eps: float | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        eps = torch.finfo(x.dtype).eps if self.eps is None else self.eps  # fault
        wide = x.float()
        return (self.weight * wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)  # fault


def main() -> None:
    run = start()
    norm = RootMeanSquareNorm(64, eps=None if run.fault else torch.finfo(torch.float32).eps)
    model = nn.Sequential(nn.Linear(64, 64, bias=False), norm, nn.GELU(), nn.Linear(64, 10))
    nn.init.normal_(model[0].weight, std=0.02)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    fit(run, optimizer, batches(digits(), 64), lambda images, labels: F.cross_entropy(model(images), labels))


if __name__ == "__main__":
    main()
