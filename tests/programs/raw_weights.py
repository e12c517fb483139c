"""fp16 training on plain tensors, with no module or optimizer. Most words are ways to unscale the gradients."""

import sys

import torch
from torch import nn

RATE = 0.25  # a power of two, so that the optimizer rounds as the loop does
on = sys.argv[1:].__contains__
torch.manual_seed(0)
weights = first, head = [(0.2 * torch.randn(shape)).requires_grad_() for shape in [(16, 32), (32, 8)]]
optimizer = torch.optim.SGD(weights, lr=RATE) if on("optimizer") else None
scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=not on("fp32"))
for _ in range(0 if on("finished") else 30):
    inputs = torch.randn(64, 16)
    with torch.autocast("cpu", torch.float16, enabled=not on("fp32")):
        loss = nn.functional.cross_entropy((inputs @ first).tanh() @ head, inputs[:, :8].argmax(1))
    scaler.scale(loss).backward()
    scale = scaler.get_scale()
    for x in weights:
        if on("in_place"):
            x.grad /= scale
        elif on("by_tensor"):
            x.grad.data.mul_(torch.tensor(1 / scale))
        elif on("foreach"):
            torch._foreach_mul_([x.grad], torch.tensor(1 / scale))
        elif on("replace"):
            x.grad = x.grad / scale
    remaining = scale if on("in_update") else 1
    nn.utils.clip_grad_norm_(weights, 0.4 * remaining)
    if optimizer:
        optimizer.step()
    for x in weights:
        if not optimizer:
            x.data -= RATE * x.grad / remaining
        x.grad = None
