"""tenstorrent/tt-metal#45968: batch normalisation takes the variance as E[x^2] - E[x]^2 in bf16, which cancels to
nothing, or to less, in a channel whose mean is far larger than its deviation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from training import clusters, fit_and_evaluate, split, start

OFFSET = 8
"""The features are raw readings, which nobody has centred."""


class BatchNorm(nn.Module):
    def __init__(self, width: int, fault: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.fault = fault

    def forward(self, x: Tensor) -> Tensor:
        if self.fault:
            mean = x.mean(0)
            variance = x.square().mean(0) - mean.square()  # fault
        else:
            variance, mean = torch.var_mean(x.float(), 0, correction=0)
        return (self.weight * (x - mean) * torch.rsqrt(variance + 1e-5) + self.bias).to(x.dtype)


def main() -> None:
    run = start()
    model = nn.Sequential(nn.Linear(32, 32, bias=False), BatchNorm(32, run.fault), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    features, labels = clusters(6144)
    fit_and_evaluate(run, model, F.cross_entropy, optimizer, *split((features + OFFSET, labels), 128))


if __name__ == "__main__":
    main()
