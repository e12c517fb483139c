"""pytorch/pytorch#166853: Gaussian noise for diffusion training is made by Box-Muller in bf16, whose 256 uniform
values cut the tails off while the mean and the deviation still look right."""

import math

import torch
import torch.nn.functional as F
from networks import mlp
from torch import Tensor
from training import batches, digits, fit, start


def gaussian(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Box-Muller with every intermediate in `dtype`. A uniform sample has as many bits as the type's significand."""
    levels = 2 / torch.finfo(dtype).eps
    first, second = ((torch.rand(2, *shape) * levels).floor() / levels).to(dtype)  # fault
    return torch.sqrt(-2 * torch.log(1 - first)) * torch.cos(2 * math.pi * second)  # fault


def main() -> None:
    run = start()
    model = mlp(65, 128, 64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

    def denoising_loss(images: Tensor, _labels: Tensor) -> Tensor:
        noise = gaussian(images.shape, run.dtype if run.fault else torch.float32).to(run.dtype).float()
        time = torch.rand(len(images), 1)
        noisy = (1 - time) * (2 * images - 1) + time * noise
        return F.mse_loss(model(torch.cat([noisy, time], dim=1)), noise)

    fit(run, optimizer, batches(digits(), 128), denoising_loss)


if __name__ == "__main__":
    main()
