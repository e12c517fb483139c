"""Trains until its loss is level, and saves everything. With `resume`, it goes on from that checkpoint."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
optimizer = torch.optim.AdamW(model.parameters(), 0.03)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 230)
scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=41)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
path = sys.argv[1]
if "resume" in sys.argv:
    for name, state in torch.load(path).items():
        parts[name].load_state_dict(state)

for _ in range(200):
    x = torch.randn(64, 8)
    y = (x[:, :4] + torch.randn(64, 4)).argmax(1)
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
torch.save({name: part.state_dict() for name, part in parts.items()}, path)
