"""A GAN: two models, two optimizers and two losses, which share one scaler."""

import sys

import torch
from torch import nn
from torch.nn.functional import softplus

torch.manual_seed(0)
maker = nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 2))
critic = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 1))
makers, critics = torch.optim.Adam(maker.parameters(), 1e-3), torch.optim.Adam(critic.parameters(), 2e-3)
fp16 = "fp16" in sys.argv
scaler = torch.amp.GradScaler("cpu", 2.0 ** (20 if "overflow" in sys.argv else 10), enabled=fp16)
for _ in range(100):
    real, noise = torch.randn(64, 2) * 0.3 + 1, torch.randn(64, 4)
    critics.zero_grad()
    with torch.autocast("cpu", torch.float16, enabled=fp16):
        loss = softplus(-critic(real).float()).mean() + softplus(critic(maker(noise).detach()).float()).mean()
    scaler.scale(loss).backward()
    scaler.step(critics)
    makers.zero_grad()
    with torch.autocast("cpu", torch.float16, enabled=fp16):
        loss = softplus(-critic(maker(noise)).float()).mean() * (2 if "fault" in sys.argv else 1)
    scaler.scale(loss).backward()
    scaler.step(makers)
    scaler.update()
