"""A small classifier. Each word switches on one piece of half-precision arithmetic, faulty or healthy."""

import sys

import torch
from torch import nn
from torch.nn import functional

on = set(sys.argv[1:]).__contains__
device = "cuda" if on("cuda") else "cpu"
half = torch.float16 if on("fp16") else torch.bfloat16 if on("bf16") else torch.float32
half_weights = any(map(on, ("kahan", "dither", "masters", "nearest")))


def kind(word):
    if not on(word):
        return torch.float32
    return torch.bfloat16 if on("always") else half


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head, self.table = nn.Linear(16, 32), nn.Linear(32, 4), nn.Embedding(1000, 32)
        self.register_buffer("frequencies", 100 ** -(torch.arange(32) / 32), persistent=False)
        self.offsets = (torch.arange(32) / 300).to(device, kind("constant"))
        nn.init.ones_(self.first.bias)

    def forward(self, x):
        x = self.first(x)
        x = x + self.offsets.to(x.dtype)
        self.last_seen = x.detach()  # no constant
        positions = torch.arange(len(x), device=device) + 900
        angles = positions.to(kind("angles"))[:, None] / 8 * self.frequencies.to(kind("angles"))
        if on("outer"):  # autocast takes it for a layer's matmul
            angles = positions.float()[:, None] @ self.frequencies[None] / 8
        x = x + angles.sin().to(x.dtype) + self.table(positions.to(kind("indices")).long()).to(x.dtype) / 10
        if on("stall"):
            total = torch.zeros_like(x)
            for _ in range(400):
                total += x.detach()
            x = x + total / 400
        if on("squares"):
            x = 1000 * x
            x = x * (x * x).mean(-1, keepdim=True).rsqrt()
        if on("masked"):  # it overflows to minus infinity, which is as good
            mask = torch.full_like(x, torch.finfo(x.dtype).min).triu(8)
            x = (x + mask + mask).softmax(-1)
        if on("unseen"):  # as a custom kernel would, it writes behind the dispatcher's back
            x = x.float() * 1.1
            x.detach().numpy()[:] *= -1
        return self.head(functional.dropout(x.relu(), 0.1, self.training))


class Signs(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 3e-3})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            square = state.setdefault("square", torch.zeros_like(p, dtype=kind("state")))
            square.mul_(0.999).add_(p.grad.float().square(), alpha=0.001)
            change = -self.param_groups[0]["lr"] * p.grad.float().sign()
            if on("dither"):
                p.copy_(p.float() + change + (torch.rand_like(change) - 0.5) * p.float().abs() / 128)
            elif on("masters"):
                p.copy_(state.setdefault("master", p.float()).add_(change))
            elif on("kahan"):
                remainder, before = state.setdefault("remainder", torch.zeros_like(p)).add_(change), p.clone()
                remainder.add_(before.sub_(p.add_(remainder)))
            else:
                p.add_(change)


torch.manual_seed(0)
model = Net().to(device)
if half_weights:
    for parameter in model.parameters():
        parameter.data = parameter.data.to(half)
average = {name: x.to(kind("average"), copy=True) for name, x in model.state_dict().items()}
optimizer = Signs(model.parameters())
scaler = torch.amp.GradScaler(device, 256.0, enabled=on("fp16"))
autocast = torch.autocast(device, torch.float16 if on("fp16") else torch.bfloat16, enabled=half != torch.float32)
for step in range(1, 21):
    inputs = torch.randn(64, 16).to(device)
    with autocast:
        loss = functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if on("clipped"):
        scaler.unscale_(optimizer)
        total = sum((1000 * p.grad.norm()).to(half) ** 2 for p in model.parameters()) ** 0.5
        for p in model.parameters():
            p.grad.mul_((100 / total).clamp(max=1))
    scaler.step(optimizer)
    scaler.update()
    for name, x in model.state_dict().items():
        if on("in_two_parts"):
            average[name].mul_(0.99).add_(x, alpha=0.01)
        else:
            average[name] = (0.999 * average[name].float() + 0.001 * x).to(kind("average"))
    if step == 5:
        with torch.inference_mode(), autocast:
            scores = model.eval()(inputs).to(kind("overflow"))
        print("mean", scores.mean().item(), "total", scores.abs().repeat(1000, 1).sum().tolist())
        model.train()
