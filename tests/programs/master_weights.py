"""Hand-written O2: a half-precision model, fp32 masters, and a dynamic scaler that may report itself."""

import copy
import sys

import torch
from torch import nn

import convcheck

torch.manual_seed(0)
dtype = torch.float16 if "fp16" in sys.argv else torch.float32
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
masters = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
model.to(dtype)
optimizer = torch.optim.SGD(masters if "fp16" in sys.argv else model.parameters(), lr=0.1, momentum=0.9)
scale = 2.0**20 if "fp16" in sys.argv else 1.0
for step in range(100):
    if step == 10 and "rebuilt" in sys.argv:  # a correct resume, with the old model still alive
        old, (model, masters, optimizer) = model, copy.deepcopy((model, masters, optimizer))
    inputs = torch.randn(64, 16)
    model.zero_grad()
    (nn.functional.cross_entropy(model(inputs.to(dtype)).float(), inputs[:, :4].argmax(1)) * scale).backward()
    overflow = not all(parameter.grad.isfinite().all() for parameter in model.parameters())
    if "reports" in sys.argv:
        convcheck.log_scale(scale, overflow)
    if overflow:
        scale /= 2
        continue
    for master, parameter in zip(masters, model.parameters(), strict=True):
        master.grad = parameter.grad.float() / scale
    optimizer.step()
    if "fp16" in sys.argv and "no_copy" not in sys.argv:
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
