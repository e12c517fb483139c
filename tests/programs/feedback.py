"""Healthy programs whose data, or whose path through the model, depend on their weights. The first word picks one."""

import sys

import torch
from torch import nn
from torch.nn import functional

kind, on = sys.argv[1], set(sys.argv[2:]).__contains__
torch.manual_seed(0)
source = torch.Generator().manual_seed(int(on("other_data")))


class SideLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.tensor(1.0 if on("unscaled_side_loss") else scaler.get_scale())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inlet, self.gate, self.head = nn.Linear(8, 16), nn.Linear(16, 24), nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(24 * (kind == "experts")))

    def forward(self, x, state=0):
        x = torch.tanh(self.inlet(x) + state / 2)
        if kind == "side_loss":
            x = SideLoss.apply(x, 0.1 * self.gate(x).float().square().mean())
        if kind == "experts":
            weight, chosen = self.gate(x).float().softmax(1).max(1)
            for index in chosen.unique():
                rows = (chosen == index).nonzero()[:, 0]
                x = x.index_add(0, rows, (self.experts[index](x[rows]) * weight[rows, None]).to(x.dtype))
        return self.head(x).float(), x.detach().float()


class Signs(torch.optim.Optimizer):
    """Like many that are written by hand, it takes each weight's gradient for granted."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.defaults["lr"] * weight.grad / (weight.grad.abs() + 0.01)


if kind == "taught":  # a matmul makes the labels, before the model exists
    dtype = torch.bfloat16 if on("bf16") and on("half_labels") else torch.float32
    samples = torch.randn(3200, 8, generator=source)
    answers = ((samples + 10).to(dtype) @ (torch.eye(8, 4) + 1).to(dtype)).argmax(1)
    lessons = zip(samples.split(32), (answers.roll(1) if on("other_labels") else answers).split(32), strict=True)
net, state = Net(), torch.zeros(32, 16)
if on("frozen_experts"):
    net.experts.requires_grad_(False)
optimizer = torch.optim.Adam(net.parameters(), 0.03)
if on("signs"):
    net.gate.requires_grad_(False)
    optimizer = Signs([*net.inlet.parameters(), *net.head.parameters()], {"lr": 0.01})
scaler = torch.amp.GradScaler("cpu", 2.0**20 if on("skips") else 1 if on("no_scale") else 1024, enabled=on("fp16"))
for _ in range(100):
    x = torch.randn(32, 8, generator=source)
    x, labels = next(lessons) if kind == "taught" else (x, x[:, :4].argmax(1))
    with torch.autocast("cpu", torch.float16 if on("fp16") else torch.bfloat16, enabled=on("fp16") or on("bf16")):
        if kind == "sampled":  # it learns from those of its own actions that were rewarded
            with torch.no_grad():
                actions = torch.multinomial(net(x)[0].softmax(1), 1)[:, 0]
            x, labels = x[actions == labels], actions[actions == labels]
        scores, state = net(x, state) if kind == "carried" else net(x)
    loss = functional.cross_entropy(scores, labels) * (1e-5 if on("no_scale") else 1)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
