"""Healthy programs of kinds that once raised a false alarm. Each word switches on one kind, or one fault."""

import dataclasses
import sys

import torch
from torch import nn
from torch.distributions import Categorical
from torch.func import functional_call, grad, vmap
from torch.nn import functional

on = sys.argv[1:].__contains__
torch.manual_seed(0)
source = torch.Generator().manual_seed(int(on("other_data")))


@dataclasses.dataclass
class Batch:
    features: torch.Tensor


class Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        scales = [
            y.float().abs().amax(-1, keepdim=True).clamp(min=0 if on("zero_scale") else 1e-9) for y in (x, weight)
        ]
        a, b = ((y * 448 / scale).to(torch.float8_e4m3fn) for y, scale in zip((x, weight), scales, strict=True))
        return (a.to(x.dtype) @ b.to(x.dtype).T * scales[0] * scales[1].T / 448**2).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.to(x.dtype), (gradient.T @ x).float()


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.head = nn.LazyLinear(32), nn.Linear(32, 32, bias=False), nn.Linear(32, 4)
        nn.init.orthogonal_(self.head.weight, 0.01)
        nn.init.zeros_(self.head.bias)

    def forward(self, batch):
        x = self.first(batch.features if on("objects") else batch).tanh()
        if on("zero_scale"):
            x = x * (torch.arange(len(x)) > 0)[:, None]
        x = Fp8Matmul.apply(x, self.middle.weight) if on("fp8") else self.middle(x)
        return Categorical(logits=self.head(x)) if on("objects") else self.head(x)


class Overriding(Policy):
    def named_parameters(self, prefix="", recurse=True):  # without `remove_duplicate`, as in TorchRL
        return super().named_parameters(prefix, recurse)


class NormAdagrad(torch.optim.Optimizer):
    """Keeps its estimates in `param_groups`, as Prodigy and DoG do."""

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["total"].add_(sum(x.grad.square().sum() for x in group["params"]))
        group["rate"] = group["lr"] / group["total"].sqrt().item()
        for x in group["params"]:
            x -= group["rate"] * x.grad


def roll_out():
    """Collect states that follow from the sampled actions, before the first step."""
    states = [torch.randn(64, 8, generator=source)]
    with torch.no_grad():
        for _ in range(127):
            with autocast:
                actions = policy(Batch(states[-1])).sample()
            states.append((3 * states[-1].roll(1, 1) + functional.one_hot(actions, 8)).sin())
    return torch.cat(states)


def compute_loss(x):
    labels = x[:, :4].argmax(1)
    if on("transforms"):  # the model runs only under transforms, with a penalty on its slope
        weights = dict(policy.named_parameters())
        scores = vmap(lambda row: functional_call(policy, weights, (row,)))(x)
        slopes = vmap(grad(lambda row: policy(row).float().sum()))(x)
        return functional.cross_entropy(scores.float(), labels) + 0.01 * slopes.square().mean()
    output = policy(Batch(x) if on("objects") else x)
    return -output.log_prob(labels).mean() if on("objects") else functional.cross_entropy(output.float(), labels)


policy = Overriding() if on("objects") else Policy()
autocast = torch.autocast("cpu", torch.bfloat16, enabled=on("bf16"))
with torch.no_grad():  # gives the lazy layer its weights
    policy.first(torch.zeros(1, 8))
optimizer = torch.optim.Adam(policy.parameters(), 0.01)
if on("estimates"):
    optimizer = NormAdagrad(policy.parameters(), {"lr": 0.5, "total": torch.zeros(()), "rate": 0.0})
data = roll_out() if on("rollout") else torch.randn(1024, 8, generator=source)
for rows in torch.randperm(len(data), generator=source).split(64):
    with autocast:
        loss = compute_loss(data[rows])
    optimizer.zero_grad()
    loss.backward()
    if on("polyak"):
        optimizer.param_groups[0]["lr"] = loss.item() * (0.02 if on("fast") else 0.01)
    optimizer.step()
