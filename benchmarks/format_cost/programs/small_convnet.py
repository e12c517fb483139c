"""A convolutional network with BatchNorm classifies noisy 8x8 images."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.format_cost.task import Task, constants


def task() -> Task:
    blocks = [(nn.Conv2d(x, y, 3, 2, 1, bias=False), nn.BatchNorm2d(y), nn.ReLU()) for x, y in ((1, 8), (8, 16))]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(64, 10))
    templates = constants(10, 1, 8, 8)

    def batch() -> tuple[Tensor, ...]:
        labels = torch.randint(10, (32,))
        return templates[labels] + 2 * torch.randn(32, 1, 8, 8), labels

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(images), labels)

    return Task(model, batch, loss, steps=600)
