"""Programs with no bug, some of which a coarse format ruins. The first word names one, and `bf16` or `fp16` a format.

With `exact`, each step also logs its loss in fp32, computed by a copy of the model with the same random draws.
"""

import contextlib
import copy
import itertools
import sys

import torch
from torch import nn
from torch.nn import functional

import convcheck

task, *words = sys.argv[1:]
dtype = torch.float16 if "fp16" in words else torch.bfloat16
is_half = "fp16" in words or "bf16" in words


def mlp(*widths):
    layers = [x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def energy():
    """Predicts a total near 500 whose differences are near 1. bf16 numbers are 2 apart there."""
    net = mlp(8, 64, 1)
    nn.init.constant_(net[-1].bias, 500.0)

    def loss(net):
        x = torch.randn(256, 8)
        return functional.mse_loss(net(x).float(), 500 + x[:, :1].sin() + 0.5 * x[:, 1:2])

    return net, loss


def poisson():
    """A physics-informed network whose second derivative is a finite difference."""

    def loss(net, h=0.05):
        def u(x):
            return net(x).float() * x * (1 - x)

        x = torch.rand(256, 1)
        return functional.mse_loss((u(x + h) - 2 * u(x) + u(x - h)) / h**2, -9.87 * (torch.pi * x).sin())

    return mlp(1, 32, 32, 1), loss


def slope():
    """Fits a derivative that is taken in forward mode."""

    def loss(net):
        x = torch.rand(64, 1)
        return functional.mse_loss(torch.func.jvp(net, (x,), (torch.ones_like(x),))[1].float(), (3 * x).sin())

    return mlp(1, 32, 32, 1), loss


def classes():
    def loss(net):
        x = torch.randn(256, 8)
        return functional.cross_entropy(net(x).float(), (x[:, :4] + 0.5 * torch.randn(256, 4)).argmax(1))

    return mlp(8, 64, 4), loss


class Bigrams(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(32, 32), mlp(32, 128, 32), nn.Linear(32, 32)

    def forward(self, tokens):
        embedded = self.embedding(tokens)
        embedded = embedded + self.body(embedded)
        with torch.autocast("cpu", enabled=False) if "mended" in words else contextlib.nullcontext():
            return self.head(embedded)


def language():
    """Starts from a late checkpoint. With `drifted`, every logit is 300 higher, which softmax ignores."""
    net = Bigrams()
    nn.init.normal_(net.head.weight, std=0.5)
    with torch.no_grad():
        following = net(torch.arange(32)).softmax(1)
        net.head.bias += 300 * ("drifted" in words)

    def loss(net):
        tokens = torch.randint(32, (512,))
        return functional.cross_entropy(net(tokens), following[tokens].multinomial(1)[:, 0])

    return net, loss


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


class Assorted(nn.Module):
    """One of each kind of operator that the fp32 lane must pass through."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(4, 8, 3, padding=1), nn.BatchNorm1d(8)
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, 1)

    def forward(self, x):
        h = functional.dropout(self.norm(self.convolution(x)).relu_(), 0.3).transpose(1, 2)
        q, k, v = self.qkv(h)[:, None].chunk(3, -1)
        pairs = torch.view_as_complex(q.float().unflatten(-1, (-1, 2)))
        q = torch.view_as_real(pairs * (0.6 + 0.8j)).flatten(-2).to(k.dtype)
        mixed = torch.zeros_like(h)
        mixed[..., :4] = functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0, :, :4]
        mixed[..., 4:] = Cubed.apply(torch.native_dropout(h[..., 4:].tanh(), 0.2, True)[0])
        return self.head(mixed)


def assorted():
    def loss(net):
        x = torch.randn(16, 4, 12).to(net.head.weight.dtype)
        return (net(x).float() - 1).square().mean()

    return Assorted(), loss


torch.manual_seed(0)
net, loss_of = {each.__name__: each for each in (energy, poisson, slope, classes, language, assorted)}[task]()
if "half_weights" in words:
    net.to(dtype)
optimizer = torch.optim.Adam(net.parameters(), 1e-3 if task == "language" else 1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=128, enabled="fp16" in words)
micro_batches = 2 if "accumulate" in words else 1
for _ in range(100):
    if "exact" in words:
        with torch.no_grad(), torch.random.fork_rng([]):
            wide = copy.deepcopy(net).float()
            exact = sum(float(loss_of(wide)) for _ in range(micro_batches)) / micro_batches
    for _ in range(micro_batches):
        with torch.autocast("cpu", dtype, enabled=is_half and "half_weights" not in words):
            loss = loss_of(net) / micro_batches
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if "exact" in words:
        convcheck.log(exact=exact)
