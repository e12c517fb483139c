"""A program with no fp32 path. Each word is one way to come by weights in bf16."""

import io
import sys

import torch
from torch import nn

on = sys.argv[1:].__contains__


def build(**options):
    return nn.Sequential(nn.Linear(16, 32, **options), nn.LayerNorm(32, **options), nn.Linear(32, 8, **options))


if on("default"):
    torch.set_default_dtype(torch.bfloat16)
model = build(dtype=torch.bfloat16) if on("built") else build()
if on("cast"):
    model.bfloat16()
if on("loaded"):
    file = io.BytesIO()
    torch.save(
        {name: torch.empty_like(x, dtype=torch.bfloat16).copy_(x) for name, x in model.state_dict().items()}, file
    )
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
for _ in range(30):
    inputs = torch.randn(64, 16, dtype=torch.bfloat16)
    nn.functional.cross_entropy(model(inputs), inputs[:, :8].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.inference_mode():
        model[:2](inputs).to(torch.bfloat16) @ model[2].weight.t()
