"""Keeps a momentum outside the optimizer. In fp16, its second step overflows."""

import sys

import torch
from torch import nn

is_fp16 = "fp16" in sys.argv
torch.manual_seed(0)
model = nn.Linear(16, 4, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", 1024, enabled=is_fp16)
momentum = torch.zeros_like(model.weight)

for step, x in enumerate(torch.randn(20, 256, 16), 1):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16, enabled=is_fp16):
        loss = nn.functional.mse_loss(model(x), x[:, :4] + torch.randn(256, 4))
    if is_fp16 and step == 2:
        loss.register_hook(lambda gradient: gradient * 1e9)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    gradient = model.weight.grad
    is_finite = gradient.isfinite().all()
    assert is_finite or is_fp16 or "asserting" not in sys.argv
    if is_finite or "unguarded" in sys.argv:
        # Without the guard, the momentum keeps the NaN, and `nan_to_num` hides that it no longer contributes.
        gradient += momentum.lerp_(gradient, 0.3).nan_to_num(0, 0, 0)
    scaler.step(optimizer)
    scaler.update()
