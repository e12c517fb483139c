"""Trains small models twice, with a place kept in fp32 from outside and with the same edit made by hand.

It prints one line of JSON: for each scenario, whether the two end with the same bits, and differ from no edit at all.
"""

import gc
import inspect
import json

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from convcheck.observe.interventions.kept_fp32 import KeptFp32

BF16 = torch.bfloat16
no_autocast = torch.autocast("cpu", enabled=False)


def lines(function, first=1, last=None):
    """Name lines of a function, counted from its `def`."""
    start = inspect.getsourcelines(function)[1]
    return f"kept.py:{start + first}-{start + (last or first)}"


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.inner, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.inner.register_buffer("rates", torch.rand(8))
        self.middle = middle

    def forward(self, x):
        return self.head(self.middle(self, self.first(x)))


def plain(net, h):
    return net.inner(h).sin()


def plain_by_hand(net, h):
    with no_autocast:
        h = net.inner(h.float())
    return h.sin()


def casts(net, h):
    a, b = (h * 7).half(), (h.view(-1, 8) * h).to(BF16)
    return a + b + torch.arange(8, dtype=BF16) / 3 + h.exp().type_as(h) + h.cos().type("torch.BFloat16Tensor")


def casts_by_hand(net, h):
    h = h.float()
    return h * 7 + h.view(-1, 8) * h + torch.arange(8.0) / 3 + h.exp() + h.cos()


def in_place(net, h):
    alias = h
    h *= 1.37
    h[:, :4].add_(0.1)
    h = h.sin()
    return h + alias


def in_place_by_hand(net, h):
    wide = h.float()
    wide *= 1.37
    wide[:, :4].add_(0.1)
    return wide.sin() + wide.to(BF16)


def changes_buffer(net, h):
    before = h + net.inner.rates
    net.inner.rates[:4].mul_(1.5)
    return before + h * net.inner.rates


def changes_buffer_by_hand(net, h):
    before = (h := h.float()) + net.inner.rates.float()
    net.inner.rates[:4].mul_(1.5)
    return (before + h * net.inner.rates.float()).to(BF16)


def rotary(net, h):
    return net.inner(h) * net.inner.rates


def rotary_by_hand(net, h):
    return (net.inner(h.float()) * net.inner.rates).to(BF16)


def cast_weights(net, h):
    return F.linear(h, net.inner.weight).sin()


def cast_weights_by_hand(net, h):
    return F.linear(h.float(), net.inner.weight.float()).sin().to(BF16)


def gathered_by_hand(net, h):
    return net.inner(h.float()).sin().to(BF16)


def normed(net, h):
    h = h * 1.37
    return F.layer_norm(h, (8,), net.inner.bias)


def normed_by_hand(net, h):
    return F.layer_norm(h.float() * 1.37, (8,), net.inner.bias.float()).to(BF16)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x * x).to(BF16)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient.to(BF16)


def custom(net, h):
    return Square.apply(h).sin()


def custom_by_hand(net, h):
    return h.float().square().sin()


def checkpointed(middle, reentrant):
    return lambda net, h: checkpoint(middle, net, h, use_reentrant=reentrant)


def calls_checkpoint(net, h):
    return checkpoint(plain, net, h, use_reentrant=False)


def train(middle, weights=None, wrap=lambda net: net, prepare=lambda net: net):
    torch.manual_seed(0)
    net = wrap(prepare(Net(middle)))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    keeper.optimizer_built()
    for _ in range(3):
        with torch.autocast("cpu", BF16, enabled=weights is None):
            loss = net(torch.randn(16, 8, dtype=weights)).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    values = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in net.parameters()]
    return torch.cat([loss.reshape(1), *(x.flatten().float() for x in values)])


def halve(net):
    return net.to(BF16)


def halve_by_hand(net):
    rates = net.inner.rates
    net.to(BF16).inner.float().rates = rates
    return net


def shard(net, parts=("first", "inner", "head"), **options):
    options |= {"mesh": init_device_mesh("cpu", (1,)), "mp_policy": MixedPrecisionPolicy(BF16)}
    for name in parts:
        fully_shard(getattr(net, name), **options)
    return fully_shard(net, **options)


def shard_by_hand(net):
    """FSDP2 leaves `inner` alone. Its gradients are rounded, as those of a kept module are."""
    for weight in net.inner.parameters():
        weight.register_hook(lambda gradient: gradient.to(BF16).float())
    return shard(net, ("first", "head"), ignored_params=set(net.inner.parameters()))


class ByDtype(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.finfo(x.dtype).eps)


def reads_dtype(net):
    net.inner = ByDtype(8, 8)
    return net


def ddp(net):
    return nn.parallel.DistributedDataParallel(net)


HALF = {"weights": BF16, "prepare": halve}
SCENARIOS = {
    "autocast": ("inner", plain, plain_by_hand, {}, {}),
    "pattern": ("*nn*", plain, plain_by_hand, {}, {}),
    "module that reads a dtype": ("inner", plain, plain_by_hand, {"prepare": reads_dtype}, {}),
    "line": (lines(plain), plain, plain_by_hand, {}, {}),
    "casts": (lines(casts, 1, 2), casts, casts_by_hand, {}, {}),
    "in place": (lines(in_place, 2, 4), in_place, in_place_by_hand, {}, {}),
    "view of a buffer": (lines(changes_buffer, 1, 3), changes_buffer, changes_buffer_by_hand, HALF, {}),
    "half weights of a module": ("inner", rotary, rotary_by_hand, HALF, {"prepare": halve_by_hand}),
    "half weights on a line": (lines(cast_weights), cast_weights, cast_weights_by_hand, HALF, {}),
    "norm further on": (lines(normed), normed, normed_by_hand, HALF, {}),
    "custom function": (lines(custom), custom, custom_by_hand, {}, {}),
    "checkpoint": ("inner", checkpointed(plain, False), plain_by_hand, {}, {}),
    "reentrant checkpoint": (lines(plain), checkpointed(plain, True), plain_by_hand, {}, {}),
    "line that calls a checkpoint": (lines(calls_checkpoint), calls_checkpoint, plain_by_hand, {}, {}),
    "ddp": ("inner.rates", rotary, rotary_by_hand, HALF | {"wrap": ddp}, {"prepare": halve_by_hand}),
    "fsdp2": ("inner", plain, gathered_by_hand, {"weights": BF16, "wrap": shard}, {"wrap": shard_by_hand}),
    "fsdp2, in a larger group": (
        "inner",
        plain,
        gathered_by_hand,
        {"weights": BF16, "wrap": lambda net: shard(net, ())},
        {"wrap": shard_by_hand},
    ),
}


class Rounds(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(BF16)[:, 1::2].contiguous()  # as a kernel that always writes bf16

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def opaque(net, h):
    return Rounds.apply(h)


def compile_inner(net):
    net.inner = torch.compile(net.inner, backend="eager")
    return net


def describe_problems(places, middle=plain, **options):
    keeper.choose(places)
    nets = []  # the model must still be alive when its names are looked up
    train(middle, wrap=lambda net: nets.append(net) or net, **options)
    return list((keeper.describe_problems() or keeper.describe_unreached()).values())


dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
keeper = KeptFp32([], (events := []).append)
by_hand = {name: train(edited, **both | own) for name, (_, _, edited, both, own) in SCENARIOS.items()}
unedited = {name: train(middle, **both) for name, (_, middle, _, both, _) in SCENARIOS.items()}
keeper.install()
gc.collect()
gc.freeze()  # the search for modules then skips torch's own objects
results = {}
for name, (place, middle, _, options, _) in SCENARIOS.items():
    keeper.choose([place], store_weights=True)
    kept = train(middle, **options)
    keeper.choose([], store_weights=True)
    results[name] = {
        "as by hand": torch.equal(kept, by_hand[name]),
        "changes training": not torch.equal(kept, unedited[name]),
        "is undone": torch.equal(train(middle, **options), unedited[name]),
    }
problems = {
    "module": describe_problems(["iner"]),
    "variable": describe_problems(["my_language_model.head"]),
    "class": describe_problems(["Linear"]),
    "past the end": describe_problems(["kept.py:9999"]),
    "file": describe_problems(["kep.py:3"]),
    "line": describe_problems([lines(plain, 2)]),
    "custom kernel": describe_problems([lines(opaque)], opaque),
    "compiled module": describe_problems(["inner"], prepare=compile_inner),
    "line that calls compiled code": describe_problems([lines(plain)], prepare=compile_inner),
    "beside compiled code": describe_problems(["head"], prepare=compile_inner),
}
keeper.prepare_update(None)
print(
    json.dumps(
        {"results": results, "problems": problems, "line of plain": lines(plain), "casts": events[-1].mixed_calls}
    )
)
