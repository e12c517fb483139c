"""A classifier with a Gaussian noise layer, for noise_layer.yaml."""

import math

import torch
from torch import nn


class GaussianNoise(nn.Module):
    """Draws by the Box-Muller method, which takes the logarithm of a uniform sample in (0, 1]."""

    def __init__(self, sigma: float, in_fp32: bool) -> None:
        super().__init__()
        self.sigma, self.in_fp32 = sigma, in_fp32

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x
        # Integer draws on the CPU are the same on every machine.
        uniform = (torch.randint(2**24, (2, *x.shape)) / 2**24).to(x.device, torch.float32 if self.in_fp32 else x.dtype)
        sample = 1 - uniform[0]  # in fp16, one in 4,000 comes out as 0
        noise = (-2 * sample.log()).sqrt() * (2 * math.pi * uniform[1]).cos()
        return x + self.sigma * noise.to(x.dtype)


def classifier(noise_in_fp32: bool = False) -> nn.Module:
    model = nn.Sequential(nn.Flatten())
    model.add_module("hidden", nn.Linear(3 * 8 * 8, 64))
    model.add_module("noise", GaussianNoise(0.1, noise_in_fp32))
    model.add_module("activation", nn.GELU())
    model.add_module("head", nn.Linear(64, 10))
    return model
