"""A model of event counts whose loss is NaN in fp16: the larger rates exceed 65,504."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=256)

for _ in range(1000):
    x = torch.randn(256, 8)
    counts = 50_000 * (1 + 0.8 * x[:, :1].tanh())
    with torch.autocast("cpu", torch.float16):
        rates = 50_000 * (1 + model(x).tanh())
        loss = (rates / counts - (rates / counts).log() - 1).mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print(f"final loss {loss.item():.4f}")
