"""A policy with a routed layer, in bf16. Each word switches one line from healthy to faulty arithmetic."""

import sys

import torch
from torch import nn

on = set(sys.argv[1:]).__contains__
half = torch.bfloat16


def kind(word):
    return half if on(word) else torch.float32


class Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        total = torch.zeros_like(weight, dtype=kind("buffer"))
        for rows, gradients in zip(x.split(2), gradient.split(2), strict=True):
            total.addmm_(rows.T.to(total.dtype), gradients.to(total.dtype))
        return gradient @ weight.T, total


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 8), nn.Linear(16, 8 * 16)
        self.head = nn.Parameter(torch.randn(16, 16) / 4)

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        balanced = scores + torch.full((8,), 30.0, dtype=kind("router"))
        chosen = balanced.topk(2).indices
        outputs = self.experts(x).view(-1, 8, 16).gather(1, chosen[..., None].expand(-1, -1, 16))
        return Chunked.apply((outputs * scores.gather(1, chosen)[..., None]).sum(1), self.head.to(half))


def mean_action(states):
    with torch.autocast("cpu", half):
        return states + policy(states).float()


def log_prob(action, mean):
    return -((action.float() - mean) / 0.03).square().mean(1) / 2


torch.manual_seed(0)
policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
for _ in range(10):
    states = torch.randn(256, 16)
    with torch.no_grad():
        mean = mean_action(states)
        drawn = mean + 0.03 * torch.randn_like(mean)
        action = drawn.to(half)
        old = log_prob(drawn if on("scored") else action, mean)
        reward = (100 - action.float().square().mean(1)).to(kind("rewards"))
        advantage = (reward - reward.mean()).float()
    ratio = (log_prob(action, mean_action(states)) - old).exp()
    loss = -torch.minimum(ratio * advantage, ratio.clamp(0.998, 1.002) * advantage).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
