"""Trains one model for 3 steps, and then another for 50."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(32, 4)
optimizers = []  # keeps the first stage alive
for width, steps in ((8, 3), (16, 50)):
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    optimizers.append(optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
