"""A GAN, whose generator's backward also reaches the critic. Its argument says when the critic is cleared."""

import sys

import torch
from torch import nn
from torch.nn.functional import softplus

when, set_to_none = sys.argv[1], "in_place" not in sys.argv
torch.manual_seed(0)
maker, critic = nn.Linear(4, 2), nn.Sequential(nn.Linear(2, 8), nn.GELU(), nn.Linear(8, 1))
makers, critics = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
for _ in range(100):
    fake = maker(torch.randn(16, 4))
    if when == "before_its_backward":
        critics.zero_grad(set_to_none)
    (softplus(-critic(torch.randn(16, 2) + 1)).mean() + softplus(critic(fake.detach())).mean()).backward()
    critics.step()
    if when == "after_its_step":
        critics.zero_grad(set_to_none)
    makers.zero_grad(set_to_none)
    softplus(-critic(fake)).mean().backward()
    makers.step()
