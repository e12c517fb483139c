"""Random numbers that are the same on every CPU, GPU and torch release.

torch's float draws differ in their last bits between instruction sets, and `trunc_normal_` differs between releases.
Its integer draws on the CPU agree everywhere, so everything here is built from integer draws.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import NormalDist
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import StochasticDepth

_LEVELS = 2**16


def seed_of(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def generator(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(seed_of(*parts))


def integers(below: int, shape: Sequence[int], source: torch.Generator | None = None) -> torch.Tensor:
    return torch.randint(below, tuple(shape), generator=source, device="cpu")


def permutation(size: int, source: torch.Generator) -> torch.Tensor:
    return integers(2**24, (size,), source).argsort(stable=True)


@functools.cache
def _quantiles(low: float = 0.0, high: float = 1.0) -> torch.Tensor:
    inverse = NormalDist().inv_cdf
    return torch.tensor([inverse(low + (high - low) * (at + 0.5) / _LEVELS) for at in range(_LEVELS)])


def normal(shape: Sequence[int], source: torch.Generator) -> torch.Tensor:
    return _quantiles()[integers(_LEVELS, shape, source)]


class _PortableDraws(TorchDispatchMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.sources = (generator(seed, "weights", count) for count in itertools.count())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_like")
        if name in ("rand", "randn"):
            tensor, first, second = func(*args, **kwargs), 0.0, 1.0
        elif name in ("uniform_", "normal_"):
            defaults: list[Any] = [None, 0.0, 1.0]
            tensor, first, second = list(args) + defaults[len(args) :]
        else:
            return func(*args, **kwargs)
        if name in ("randn", "normal_"):
            return tensor.copy_(normal(tensor.shape, next(self.sources)).mul_(second).add_(first))
        draws = integers(2**24, tensor.shape, next(self.sources)).float()
        return tensor.copy_(draws.mul_((second - first) / 2**24).add_(first))


@contextmanager
def portable_weights(seed: int) -> Iterator[None]:
    """Modules built in this context keep their own weight distributions, but draw from this module's generators."""
    mode = _PortableDraws(seed)

    def truncated(tensor: torch.Tensor, mean: float, std: float, a: float, b: float, **_: Any) -> torch.Tensor:
        cdf = NormalDist(mean, std).cdf
        table = _quantiles(round(cdf(a), 9), round(cdf(b), 9))
        with torch.no_grad():
            return tensor.copy_(table[integers(_LEVELS, tensor.shape, next(mode.sources))].mul_(std).add_(mean))

    original = nn.init._no_grad_trunc_normal_
    nn.init._no_grad_trunc_normal_ = truncated  # type: ignore[assignment]
    torch.manual_seed(seed)
    try:
        with mode:
            yield
    finally:
        nn.init._no_grad_trunc_normal_ = original


class PortableDropout(nn.Module):
    """Drops elements, or whole slices that share their first `leading` dimensions."""

    def __init__(self, p: float, leading: int | None = None) -> None:
        super().__init__()
        self.p, self.leading = p, leading

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x
        shape = x.shape if self.leading is None else (*x.shape[: self.leading], *[1] * (x.ndim - self.leading))
        kept: torch.Tensor = _draw_mask(shape, self.p, x.device)
        return x * kept / max(1 - self.p, 1 / _LEVELS)


@torch.compiler.disable  # compiled code would use the compiler's own random number generator
def _draw_mask(shape: Sequence[int], p: float, device: torch.device) -> torch.Tensor:
    return (integers(_LEVELS, shape) >= round(p * _LEVELS)).to(device)


def make_dropout_portable(model: nn.Module) -> None:
    leading = {nn.Dropout: None, nn.Dropout2d: 2, StochasticDepth: 1}
    for module in list(model.modules()):
        for name, child in module._modules.items():
            if type(child) in leading and (rate := getattr(child, "p", 0)) > 0:
                module._modules[name] = PortableDropout(rate, leading[type(child)])
