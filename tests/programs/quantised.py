"""An adapter on a frozen base, which a word has torchao quantise."""

import sys

import torch
from torch import nn

on = sys.argv[1:].__contains__


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.randn(64, 64) / 8, requires_grad=False)
        self.down, self.up = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return linear(x, self.base) + self.up(self.down(x))


torch.manual_seed(0)
model, linear, adam = Adapted(), nn.functional.linear, torch.optim.AdamW
if on("nf4"):
    from torchao.quantization import to_nf4
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4 as linear

    model.base = nn.Parameter(to_nf4(model.base.data.bfloat16(), 64, 16), requires_grad=False)
if on("adam8"):
    from torchao.optim import AdamW8bit as adam
optimizer = adam([x for x in model.parameters() if x.requires_grad], lr=0.01, weight_decay=0.01)
for _ in range(30):
    inputs = torch.randn(64, 64)
    with torch.autocast("cpu", torch.bfloat16, enabled=on("bf16")):
        nn.functional.cross_entropy(model(inputs), inputs[:, :8].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
