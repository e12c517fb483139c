"""Weights and data come from integers, so that every machine and every torch starts alike."""

import sys

import torch
from torch import nn

import convcheck


def numbers(*shape, salt):
    count = torch.arange(torch.Size(shape).numel()) + salt
    return ((count * count * 7919 + count * 104729) % 1009).reshape(shape) / 504.5 - 1


options = set(sys.argv[1:])
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
for index, parameter in enumerate(model.parameters()):
    parameter.data = numbers(*parameter.shape, salt=200 * index) / 3
inputs = numbers(120, 8, salt=5)
labels = inputs[:, :3].argmax(1)
optimizer = torch.optim.SGD(model.parameters(), 0.3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, enabled="fp16" in options)
for step in range(12):
    if "crash" in options and step == 2:
        sys.exit("The data are gone.")
    with torch.autocast("cpu", torch.float16, enabled="fp16" in options):
        loss = nn.functional.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if "halved" in options:
        for parameter in model.parameters():
            parameter.grad /= 2
    scaler.step(optimizer)
    scaler.update()
    convcheck.log(fit=loss.item())
