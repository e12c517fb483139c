"""A classifier that is open to faults which a reference can share, and to their healthy look-alikes.

Each argument is NAME=CODE, and replaces the line of that name below.
"""

import atexit
import os
import sys

import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils import data

LINES = {
    "ranks": "1",
    "half": "None",
    "scale": "1024.0",
    "lr": "0.02",
    "setup": "pass",
    "wrap": "nn.parallel.DistributedDataParallel(net) if ranks > 1 else net",
    "loader": "data.DataLoader(samples, 16, sampler=sampler)",
    "epoch": "sampler.set_epoch(epoch)",
    "batches": "loader",
    "clear": "optimizer.zero_grad()",
    "forward": "model(x)",
    "loss": "functional.cross_entropy(out, y)",
    "backward": "scaler.scale(loss).backward()",
    "step": "scaler.step(optimizer); scaler.update()",
    "after_epoch": "pass",
} | dict(argument.split("=", 1) for argument in sys.argv[1:])


def value(name):
    return eval(compile(LINES[name], f"{name}.py", "eval"), globals())


def do(name):
    exec(compile(LINES[name], f"{name}.py", "exec"), globals())


def validate(sampler):
    net.eval()
    with torch.no_grad():
        for inputs, _ in data.DataLoader(samples, 16, sampler=sampler):
            net(inputs + torch.randn_like(inputs))
    net.train()


def drop_path(inputs):
    return inputs * (torch.rand(len(inputs), 1) < 0.9)


class Augmented(data.TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.1 * torch.randn(8), label


class Net(nn.Sequential):
    def forward(self, inputs, timesteps=None):
        return super().forward(inputs)


rank, ranks, half = 0, value("ranks"), value("half")
if ranks > 1:  # much quicker to start than torchrun
    rank = int(os.fork() == 0)
    if rank == 0:
        atexit.register(os.wait)
    distributed.init_process_group("gloo", f"file://{os.environ['CONVCHECK_SCRATCH']}/meet", rank=rank, world_size=2)
torch.manual_seed(0)
points = torch.randn(64 * ranks, 8)
labels = points[:, :4].argmax(1)
samples = data.TensorDataset(points, labels)
sampler, held_out = (data.DistributedSampler(samples, ranks, rank, seed=seed) for seed in (0, 100))
net = Net(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
optimizer = torch.optim.Adam(net.parameters(), value("lr"))
scaler = torch.amp.GradScaler("cpu", value("scale"), enabled=half is torch.float16)
criterion = functional.cross_entropy
do("setup")
model, loader = value("wrap"), value("loader")
for epoch in range(1000):  # noqa: B007
    do("epoch")
    for x, y in value("batches"):  # noqa: B007
        do("clear")
        with torch.autocast("cpu", half or torch.bfloat16, enabled=bool(half)):
            out = value("forward")
            loss = value("loss")
        do("backward")
        do("step")
    do("after_epoch")
