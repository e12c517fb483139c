"""A small training program. Each word on its command line switches on one healthy change or one fault."""

import atexit
import os
import sys
import time  # noqa: F401  (for the code in `do=`)

import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import convcheck

given = dict(word.partition("=")[::2] for word in sys.argv[1:])
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if "forked_ranks" in given:  # much quicker to start than torchrun
    rank, ranks = int(os.fork() == 0), 2
    if rank == 0:
        atexit.register(os.wait)
    distributed.init_process_group("gloo", f"file://{os.environ['CONVCHECK_SCRATCH']}/meet", rank=rank, world_size=2)
elif ranks > 1:
    distributed.init_process_group("gloo")


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.7


class Gate(nn.Module):
    def forward(self, x):
        if "bad_log" in given and step >= 7:
            x = x + 0 * (x.abs() * 1e-9).log()
        if "once_only" in given and not torch.is_autocast_enabled("cpu") and self.training:
            raise KeyError("this module cannot be replayed")
        if "bad_sqrt" in given and step >= 7:
            x = x + (x * 0).abs().sqrt()
        return WrongSlope.apply(x) if "wrong_backward" in given else x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.norm = nn.BatchNorm1d(32, momentum=float(given.get("momentum", 0.1))) if "bn" in given else nn.Identity()
        self.drop, self.gate, self.head = nn.Dropout(0.1 * ("bn" in given)), Gate(), nn.Linear(32, 4)
        if "untied" in given:
            self.third.weight.data.copy_(self.second.weight)
        else:
            self.third.weight = self.second.weight

    def middle(self, x):
        return functional.gelu(self.third(functional.gelu(self.second(x))))

    def forward(self, x):
        x = self.drop(functional.gelu(self.norm(self.first(x))))
        reentrant = given.get("checkpoint") == "reentrant"
        x = x + (checkpoint(self.middle, x, use_reentrant=reentrant) if "checkpoint" in given else self.middle(x))
        return self.head(self.gate(x))


step = 0
source = torch.Generator().manual_seed(int(given.get("data_seed", 0)))
inputs = torch.randn(2048, 16, generator=source)
targets = inputs[:, :4].argmax(1)
torch.manual_seed(int(given.get("seed", os.environ.get("SEED", 0))))
bare = Net()
if "frozen" in given:
    bare.first.bias.requires_grad_(False)
dtype = torch.bfloat16 if "bf16" in given else torch.float16
if "half_weights" in given:
    bare.to(dtype)
groups = [{"params": [x for x in bare.parameters() if x.ndim == dims]} for dims in (2, 1)]
options = {"lr": float(given.get("lr", 0.01)), "weight_decay": float(given.get("decay", 0.01))}
optimizer = torch.optim.AdamW(groups, fused="fused" in given or None, **options)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 if "flat" in given else 1 - done / 100)
if "reloaded" in given:
    bare.load_state_dict({name: x.clone() for name, x in bare.state_dict().items()}, assign=True)
ddp = model = nn.parallel.DistributedDataParallel(bare) if ranks > 1 else bare
if "bypass" in given:
    model = bare
if "compile" in given:
    compiled = torch.compile(model, backend=given["compile"])
    model = model if "compiled_unused" in given else compiled
mixed = "fp16" in given or "bf16" in given
scaler = torch.amp.GradScaler(
    "cpu", float(given.get("scale", 1024)), enabled="fp16" in given and "unscaled" not in given
)
parts = int(given.get("parts", 1))


def loss_of(x, y):
    with torch.autocast("cpu", dtype, enabled=mixed and "autocast_off" not in given):
        return functional.cross_entropy(model(x), y) * float(given.get("weight", 1))


for step, (x, y) in enumerate(
    DataLoader(TensorDataset(inputs, targets), 64, num_workers=int(given.get("workers", 0))), 1
):
    if step == int(given.get("at", 0)) and rank == ranks - 1:
        exec(given["do"])
    if "jitter" in given:
        x = x + (1 + ("+reruns" in os.environ["CONVCHECK_RUN"])) * float(given["jitter"])
    mine = slice(0 if "same_batch" in given else rank, None, ranks)
    optimizer.zero_grad()
    for part_x, part_y in zip(x[mine].chunk(parts), y[mine].chunk(parts), strict=True):
        loss = loss_of(part_x, part_y) / (1 if "summed" in given else parts)
        if step == int(given.get("spike", 0)) and rank == ranks - 1:
            loss.register_hook(lambda gradient: gradient * 1e9)
        scaler.scale(loss).backward()
    if "clip_scaled" not in given:
        scaler.unscale_(optimizer)
    if "unscale_twice" in given:
        torch._foreach_div_([x.grad for x in bare.parameters()], scaler.get_scale())
    nn.utils.clip_grad_norm_(bare.parameters(), float(given.get("clip", 2)))
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update(scale * 2 if "doubling" in given and step == 5 else None)
    if scaler.get_scale() >= scale or "eager_schedule" in given:
        schedule.step()
    if step % 5 == 0:
        bare.eval()
        with torch.no_grad():
            held_out = loss_of(inputs[-256:], targets[-256:]) * float(given.get("held_out", 1))
        convcheck.log(held_out_loss=held_out)
        bare.train("stay_in_eval" not in given)
