"""An fp32 program that knows nothing of convcheck. With `bf16` or `fp16`, it is as a careful user would edit it."""

import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

given = dict(word.partition("=")[::2] for word in sys.argv[1:])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(16, 32), nn.Linear(32, 4)
        self.middle = nn.Sequential(nn.GELU(), nn.Linear(32, 32), nn.GELU())

    def forward(self, x):
        x = self.first(x)
        if "checkpoint" in given:
            x = checkpoint(self.middle, x, use_reentrant=given["checkpoint"] == "reentrant")
        else:
            x = self.middle(x)
        if "masked_exp" in given:
            scores = (x + 12).masked_fill(torch.arange(32) == 0, -torch.inf)
            weights = scores.exp() if given["masked_exp"] == "widened" else (1.5 * scores).exp2()
            x = x * weights / weights.sum(-1, keepdim=True)
        return {"logits": self.head(x) * (1 if self.training else float(given.get("eval_gain", 1)))}


def logits_of(x):
    dtype = torch.bfloat16 if "bf16" in given else torch.float16
    with torch.autocast("cpu", dtype, enabled="bf16" in given or "fp16" in given):
        logits = model(x)["logits"]
    return logits if "half_loss" in given else logits.float()


def evaluate():
    model.eval()
    x, y = (part[-int(given.get("held_out", 256)) :].split(int(given.get("eval_batch", 128))) for part in data)
    with torch.inference_mode() if "inference" in given else torch.no_grad():
        print("held out", [functional.cross_entropy(logits_of(a), b).item() for a, b in zip(x, y, strict=True)])
    model.train()


torch.manual_seed(0)
inputs = torch.randn(4096, 16)
data = inputs, inputs[:, :4].argmax(1)
model = Net()
if "compiled" in given:
    logits_of = torch.compile(logits_of, backend="aot_eager")
if "hook" in given:
    model.head.bias.register_hook(lambda gradient: print("hook", gradient.norm().item()))
optimizer = None if "no_optimizer" in given else torch.optim.AdamW(model.parameters(), float(given.get("lr", 0.01)))
if "stale" in given:
    model = Net()
scaler = torch.amp.GradScaler("cpu", enabled="fp16" in given)

for step, batch in enumerate(torch.arange(3840).split(64)[: int(given.get("steps", 60))], 1):
    model.zero_grad()
    for part in batch.chunk(2):
        loss = functional.cross_entropy(logits_of(inputs[part]), data[1][part]) * float(given.get("weight", 0.5))
        scaler.scale(loss).backward()
    if optimizer and "clip_scaled" not in given:
        scaler.unscale_(optimizer)
    if "by_value" in given:
        nn.utils.clip_grad_value_(model.parameters(), 0.5)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if optimizer:
        scaler.step(optimizer)
        scaler.update()
    else:
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-0.5)
    if step % 5 == 0:
        evaluate()
