"""A typical short training script: 40 steps of a small conv net."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
images = torch.randn(512, 3, 16, 16)
labels = images.mean((2, 3)).argmax(1)
model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.GELU(), nn.Conv2d(32, 32, 3), nn.GELU(), nn.AdaptiveAvgPool2d(1))
model.extend([nn.Flatten(), nn.Linear(32, 3)])
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for _ in range(40):
    batch = torch.randint(512, (64,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
    optimizer.step()
print("finished", *sys.argv[1:])
