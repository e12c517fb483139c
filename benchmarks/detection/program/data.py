"""Learnable toy data. Every number comes from an integer draw, which all CPUs and torch releases agree on."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

CLASSES = 10
VOCABULARY = 24
LENGTH = 12
WIDTH = 32
PAD = 0
IGNORED = -100
HELD_OUT = 999
"""The position of a batch that training never reaches."""


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    noise: Tensor
    """Uniform samples for the noise layer. They travel with their rows, so that any split of a batch sees the same."""

    def split(self, parts: int) -> list[Batch]:
        return [Batch(*part) for part in zip(*(field.chunk(parts) for field in self), strict=True)]

    def to(self, device: str) -> Batch:
        return Batch(*(field.to(device) for field in self))

    def rows(self, index: Tensor) -> Batch:
        return Batch(*(field[index] for field in self))

    def labelled(self) -> int:
        return int((self.targets != IGNORED).sum())


def generator(seed: int, stream: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed * 10_000 + stream)


def uniform(shape: tuple[int, ...], draws: torch.Generator) -> Tensor:
    """In (0, 1), so that its logarithm is finite."""
    return torch.randint(1, 2**24, shape, generator=draws) / 2**24


def centred(shape: tuple[int, ...], draws: torch.Generator) -> Tensor:
    return 2 * uniform(shape, draws) - 1


def images(seed: int, position: int) -> Batch:
    """A coarse pattern for each class, under noise twice as strong."""
    patterns = centred((CLASSES, 3, 4, 4), generator(seed, 1000)).repeat_interleave(2, 2).repeat_interleave(2, 3)
    draws = generator(seed, position)
    labels = torch.randint(CLASSES, (32,), generator=draws)
    return Batch(patterns[labels] + 2 * centred((32, 3, 8, 8), draws), labels, uniform((32, 16), draws))


def sentences(seed: int, position: int) -> Batch:
    """Padded sentences to tag. A tag follows from its own token, or one time in four from the sentence's first."""
    tag_of = torch.randint(CLASSES, (VOCABULARY,), generator=generator(seed, 1000))
    draws = generator(seed, position)
    tokens = torch.randint(PAD + 1, VOCABULARY, (16, LENGTH), generator=draws)
    tags = tag_of[torch.where(uniform((16, LENGTH), draws) < 0.25, tokens[:, :1], tokens)]
    padding = torch.arange(LENGTH) >= torch.randint(2, LENGTH + 1, (16, 1), generator=draws)
    return Batch(tokens.masked_fill(padding, PAD), tags.masked_fill(padding, IGNORED), uniform((16, WIDTH), draws))
