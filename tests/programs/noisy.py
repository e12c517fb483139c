"""A program that convcheck cannot make repeat: each run of a verdict has other weights and batches."""

import os
import sys
import zlib
from pathlib import Path

import torch
from torch import nn

given = dict(word.partition("=")[::2] for word in sys.argv[1:])
# The run's purpose and plan stand in for the clock, so that the tests themselves repeat.
run = Path(os.environ["CONVCHECK_RUN"])
torch.manual_seed(zlib.crc32((run.name.partition("-")[0] + (run / "watch.json").read_text()).encode()))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        angles = 500 + x
        if "coarse_angles" in given:
            angles = angles.bfloat16()
        return self.head(nn.functional.silu(self.first(x + angles.sin())))


model = Net()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", float(given.get("scale", 1024)), enabled="fp16" in given)
dtype = torch.float16 if "fp16" in given else torch.bfloat16
while True:
    x = torch.randn(64, 16)
    with torch.autocast("cpu", dtype, enabled="fp16" in given or "bf16" in given):
        loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if "clip_scaled" not in given:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    scaler.step(optimizer)
    scaler.update()
