"""L-BFGS, which evaluates a closure several times in each step."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(256, 8)
targets = inputs[:, :1].sin() + 0.1 * torch.randn(256, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.LBFGS(model.parameters(), lr=0.05, max_iter=2, history_size=1)


def closure():
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in sys.argv):
        loss = nn.functional.mse_loss(model(inputs).float(), targets)
    (loss * (2 if "fault" in sys.argv else 1)).backward()
    return loss


for _ in range(100):
    optimizer.step(closure)
