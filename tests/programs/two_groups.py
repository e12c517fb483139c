"""One loss, and an optimizer for each half of the model."""

import sys

import torch
from torch import nn

import convcheck

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
optimizers = [torch.optim.AdamW(model[0].parameters(), 0.01), torch.optim.SGD(model[2].parameters(), 0.05, 0.9)]
scaler = torch.amp.GradScaler("cpu", 2.0**20, growth_interval=5, enabled="fp16" in sys.argv)
for _ in range(1, 100):
    inputs = torch.randn(64, 16)
    for optimizer in optimizers[: 1 if "no_zero_grad" in sys.argv else 2]:
        optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16, enabled="fp16" in sys.argv):
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1))
    scaler.scale(loss).backward()
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    if "guarded" not in sys.argv or all(x.grad.isfinite().all() for x in model.parameters()):
        for optimizer in reversed(optimizers) if "reversed" in sys.argv else optimizers:
            scaler.step(optimizer)
    scaler.update()
    convcheck.log(rate=optimizers[0].param_groups[0]["lr"])
