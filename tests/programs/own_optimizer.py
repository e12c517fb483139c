"""A small regression with an Adam of its own. Each word on its command line switches on one change or one fault."""

import sys

import torch
from torch import nn

given = dict(word.partition("=")[::2] for word in sys.argv[1:])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(16, 32), nn.Linear(32, 8)

    def forward(self, x):
        x = self.first(x).tanh()
        mean = x.mean(1, keepdim=True)
        return self.head(x - 0.3 * (mean.detach() if "detached" in given else mean))


class Adam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.002, "rule": given.get("rule")})
        self.dice = torch.Generator().manual_seed(1)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            state, gradient = self.state[weight], weight.grad.float()
            if not state:
                state.update(step=0, **{key: torch.zeros_like(gradient) for key in ("mean", "square", "rest")})
            state["step"] += 1
            mean = state["mean"].lerp_(gradient, 0.1) / (1 - 0.9 ** state["step"])
            square = state["square"].lerp_(gradient**2, 0.01) / (1 - 0.99 ** state["step"])
            update = (mean.sign() if group["rule"] == "sign" else mean / (square.sqrt() + 1e-8)) * group["lr"]
            if "transposed" in given and weight is net.head.weight:
                update = update.t().reshape(update.shape)
            self.move(weight, weight - update * float(given.get("rate", 1)), state["rest"])

    def move(self, weight, exact, rest):
        if "stochastic" in given:
            noise = torch.randint(1 << 16, weight.shape, dtype=torch.int32, generator=self.dice)
            exact = ((exact.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32)
        if "kahan" in given:
            exact += rest
            rest.copy_(exact - exact.to(weight.dtype))
        weight.copy_(exact)


torch.manual_seed(0)
net, truth = Net(), torch.randn(16, 8) / 4
with torch.no_grad():
    net.head.bias += 1  # where an update is well below bf16's spacing
if "stochastic" in given or "kahan" in given:
    net.bfloat16()
optimizer = Adam(net.parameters())
for step in range(1, 41):
    x = torch.randn(64, 16)
    with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in given):
        y = net(x)
    optimizer.zero_grad()
    (y.float() - x @ truth).square().mean().backward()
    if step == int(given.get("reset", 0)):
        optimizer.state.clear()
    optimizer.step()
    if "twice" in given:
        optimizer.step()
