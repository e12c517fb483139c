"""Training with no optimizer. Each word switches on one way to write to the weights, or one fault."""

import random
import sys

import torch
from torch import nn

on = sys.argv[1:].__contains__
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
rate = 0.39 if on("fast") else 0.3
optimizers = {}
for _ in range(30):
    inputs = torch.randn(64, 16)
    with torch.autocast("cpu", torch.bfloat16, enabled=on("bf16")):
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :8].argmax(1))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.4)
    weights = list(model.parameters())
    if on("own_optimizers"):  # as Pyro does it
        for x in random.sample(weights, len(weights)):
            if x not in optimizers:
                optimizers[x] = torch.optim.SGD([x], lr=rate, fused=True)
            optimizers[x].step()
            x.grad = None
        continue
    with torch.no_grad():
        if on("foreach"):
            torch._foreach_add_(weights, [x.grad for x in weights], alpha=-rate)
        for x in weights[on("skip_first") :]:
            if on("data"):
                x.data.add_(x.grad, alpha=-rate)
            elif on("replace"):
                x.data = x.data - rate * x.grad
            elif not on("foreach"):
                x -= x.grad.mul_(rate) if on("in_place") else rate * x.grad
            x.grad = None
