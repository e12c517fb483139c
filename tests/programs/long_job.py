"""A job for `convcheck watch`. Each word on the command line switches one thing on, as in `bf16 bn steps=9`.

It ends by printing a checksum of its weights, buffers, losses and random generator.
"""

import contextlib
import hashlib
import math
import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

words = dict((*word.split("=", 1), True)[:2] for word in sys.argv[1:])
device, rank = words.get("device", "cpu"), 0
dtype = torch.float16 if "fp16" in words else torch.bfloat16
if "ddp" in words or "fsdp" in words:
    rank = int(not os.fork())
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
torch.manual_seed(0)
calls = []
if "counts" in words:
    signal.signal(signal.SIGCHLD, lambda *_: calls.append(0))


class Passing(torch.Tensor):
    """Its operators reach the kernels with the subclass itself as an argument, as a fake tensor's do."""

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return super().__torch_dispatch__(operator, types, args, kwargs or {})


torch.library.custom_op("job::halve", lambda x: x / 2, mutates_args=(), schema="(Tensor x) -> Tensor")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Linear(8, 16), nn.Linear(16, 48), nn.Linear(16, 10)
        self.rnn = nn.GRU(16, 16, 2, dropout=0.2) if "rnn" in words else None
        self.norm = nn.BatchNorm1d(6) if "bn" in words else nn.LayerNorm(16)

    def attend(self, h):
        q, k, v = self.qkv(h)[:, None].chunk(3, -1)
        return F.dropout(F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0], 0.1, self.training)

    def forward(self, x):
        if "counts" in words:  # side effects that no second call may have
            calls.append(os.write(2, b"forward\n"))
        h = self.norm(self.embed(x.transpose(1, 2)))
        if "checkpoint" in words:
            h = h + checkpoint(self.attend, h, use_reentrant=words["checkpoint"] == "reentrant")
        else:
            h = h + self.attend(h)
        if "prod" in words:  # under a dispatch mode, its derivative has another formula
            h = h * (1 + h.float()[..., :5] / 7).prod(-1, keepdim=True)
        if "subclass" in words:
            h = h + nn.Parameter(x[:, :1, :1] * 0.1).as_subclass(torch.Tensor)
        if self.rnn:
            h = h + self.rnn(h.float())[0]
        if "custom" in words:
            h = h + torch.ops.job.halve(x)[:, :1, :1] + (x.as_subclass(Passing) * 2).as_subclass(torch.Tensor).mean()
        if "angles" in words:
            h = h + (x[:, :1].transpose(1, 2) * 500).to(dtype).sin()  # angles
        if "exp" in words:
            h = h + 0 * x[:, :1].transpose(1, 2).half().exp()  # exp
        return self.head(h.mean(1))  # head


model = bare = Model().to(device, dtype if "half_weights" in words else None)
model.head.bias.data += float(words.get("offset", 0))
if "fsdp" in words:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    fully_shard(model.qkv, mp_policy=MixedPrecisionPolicy(dtype))
    fully_shard(model, mp_policy=MixedPrecisionPolicy(dtype))
if "ddp" in words:
    model = nn.parallel.DistributedDataParallel(model)
kernel = {name: True for name in ("foreach", "fused") if name in words}
optimizer = torch.optim.AdamW(model.parameters(), float(words.get("lr", 3e-3)), **kernel)
scaler = torch.amp.GradScaler(device, float(words.get("scale", 256)), growth_interval=5, enabled="fp16" in words)


def compute_loss(x, y):
    with torch.autocast(device, dtype, enabled="fsdp" not in words and "half_weights" not in words):
        if "masked" in words:
            mask = x.new_ones(32) * (x[0, 0, 0] < 20)
            return (F.cross_entropy(model(x).float(), y, reduction="none") * mask).sum() / mask.sum()  # masked
        return F.cross_entropy(model(x).float(), y)


def compute_finite_loss(x, y):  # compiled test
    loss = compute_loss(x, y)
    return loss if torch.isfinite(loss) else None


def update():
    if "forget_unscale" not in words:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # clip
    if "cleans" in words:
        for weight in model.parameters():
            weight.grad.nan_to_num_(0, 0, 0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def draw_noise(_):
    return nn.Sequential(nn.Dropout())(torch.randn(8, 6))


IS_BAD = {
    "isfinite": lambda loss: not torch.isfinite(loss),  # isfinite
    "float": lambda loss: math.isnan(loss),
    "detached": lambda loss: math.isnan(loss.detach().item()),
    "unequal": lambda loss: loss != loss,  # unequal
    "tensor": lambda loss: loss.expand(2).isnan().any(),
}
backend, compiled = words.get("backend", "aot_eager"), words.get("compile")
if compiled == "model":
    model = torch.compile(model, backend=backend, fullgraph=True)
elif compiled == "layer":
    bare.qkv.compile(backend=backend)
elif compiled == "test":
    compute_finite_loss = torch.compile(compute_finite_loss, backend=backend)
elif compiled == "step":
    compute_loss, update = torch.compile(compute_loss, backend=backend), torch.compile(update, backend=backend)

torch.manual_seed(0 if "same_data" in words else rank)
if "workers" in words:
    noise = iter(torch.utils.data.DataLoader(range(99), shuffle=True, num_workers=2, collate_fn=draw_noise))
losses, parts = [], int(words.get("parts", 1))
for step in range(1, int(words.get("steps", 9)) + 1):
    if step == int(words.get("at", 0)):
        exec(words["do"])
    for part in range(parts):
        x = torch.randn(32, 8, 6, device=device, dtype=dtype if "half_weights" in words else None)
        x += next(noise) if "workers" in words else 0
        y = x.mean(2).argmax(1)
        x[0, 0] += 30 * (int(words.get("spike_from", 0)) <= step <= int(words.get("spike_to", 0)))
        with model.no_sync() if "ddp" in words and part < parts - 1 else contextlib.nullcontext():
            if (loss := (compute_finite_loss if compiled == "test" else compute_loss)(x, y)) is None:
                break
            if "exits" in words and not loss.isfinite():
                sys.exit(1)
            if "twice" in words:  # as a GAN calls its critic, with a metric in between
                (loss.detach() * math.nan).item()
                loss = loss + compute_loss(-x, y)
            for _ in range(int(words.get("rollout", 0))):  # many calls for one backward pass, with missing targets
                error = model(x).float() - torch.where(x[:, 0, :1] > 1, math.nan, 0)
                loss = loss + 0.01 * error[~error.isnan()].square().mean()
            if "skips" in words and IS_BAD[words["skips"]](loss):
                break
            if "zeroes" in words and loss.isnan():
                torch.zeros((), requires_grad=True).backward()
                continue
            scaler.scale(loss / parts).backward()
        losses.append(loss.detach())
    else:
        update()
    if "careless" in words:  # an evaluation without no_grad, and with no samples
        F.cross_entropy(model.eval()(x[:0]).float(), y[:0]).item()
        model.train()
    if "validate" in words:  # nor `eval()`, and it has samples only at first
        F.cross_entropy(model(x).float()[: int(step < 3)], y[: int(step < 3)]).item()
    if "evaluate" in words:
        with torch.inference_mode():
            losses.append(model.eval()(torch.randn(4, 8, 6, device=device)).sum())
        model.train()

state = [getattr(x, "_local_tensor", x) for x in bare.state_dict().values()]
bits = b"".join(x.float().cpu().numpy().tobytes() for x in [*state, *losses, torch.get_rng_state()])
graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
os.write(1, f"rank {rank}: {hashlib.sha256(bits).hexdigest()}, {graphs} graphs, {len(calls)} calls\n".encode())
if dist.is_initialized():
    dist.destroy_process_group()
    if not rank:
        os.wait()
