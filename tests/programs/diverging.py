"""A small attention model. Each word on the command line switches on one difference, at the line that names it."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

words = set(sys.argv[1:])
torch.manual_seed(0)
ROWS, LENGTH, WIDTH, VOCABULARY = 8, 6, 16, 12
rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1.5 if "backward" in words else 2)  # backward


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.side = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        x = F.rms_norm(x, (WIDTH,), eps=1e-3 if "epsilon" in words else 1e-5)  # epsilon
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        if "unfused" in words:
            attended = (q @ k.mT / WIDTH**0.5).masked_fill(~mask, -1e9).softmax(-1) @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.out(Double.apply(attended[:, 0]))
        branch = x.detach() if "detach" in words else x  # detach
        return x + self.side(branch)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.register_buffer("table", torch.arange(WIDTH) / (9 if "constant" in words else 8))  # constant

    def forward(self, tokens):
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool)
        if "mask" not in words:
            mask = mask.tril()  # mask
        x = self.token(tokens) + self.table
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


model = Model()
if "wrapped" in words:
    model = nn.Sequential(model)
if ranks > 1:
    dist.init_process_group("gloo")
optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused="fused" in words)
scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled="fp16" in words)
parts = 2 if "accumulate" in words else 1
for step in range(1, 21):
    text = (torch.randint(VOCABULARY, (ROWS, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY
    text[: ROWS // 2, -2:] = 0
    counted = (text[:, 1:] != 0).sum()
    for rows in text.chunk(ranks)[rank].chunk(parts):
        targets = rows[:, :-1] if "slice" in words else rows[:, 1:]  # slice
        with torch.autocast("cpu", torch.float16, enabled="fp16" in words):
            logits = model(rows[:, :-1]).flatten(0, 1)
        total = F.cross_entropy(logits.float(), targets.flatten(), ignore_index=0, reduction="sum")
        loss = total / (parts * (targets != 0).sum() if "means" in words else counted / ranks)  # means
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    for parameter in model.parameters():
        if ranks > 1:
            dist.all_reduce(parameter.grad, dist.ReduceOp.MAX if "reduce" in words else dist.ReduceOp.SUM)  # reduce
            parameter.grad /= ranks
        if "doubled" in words:
            parameter.grad *= 2  # doubled
        if "twice" in words:
            parameter.grad /= scaler.get_scale()  # twice
    nn.utils.clip_grad_norm_(model.parameters(), 0.1 if "clip" in words else 0.5)  # clip
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if "late" in words and step == 3:
        model.head.weight.data.mul_(0.5)  # late
