"""Gives a module that is kept in fp32 its unrounded weights, where FSDP2 gathers them in half precision.

One FSDP2 group has one dtype, and the trials of `convcheck fix` change the kept modules at every step. So the groups
stay as they are, and those weights are gathered a second time. Their gradients still go through FSDP2's own copies.
"""

from __future__ import annotations

import sys
from collections.abc import Container, Iterator

import torch
from torch import nn

from convcheck.observe.tensors import is_plain
from convcheck.observe.wrapping import Probing


class GatheredWeights:
    def __init__(self) -> None:
        self._weights: dict[tuple[nn.Module, str], torch.Tensor] = {}

    def gather_for(self, module: nn.Module, kept: Container[nn.Module]) -> None:
        """Call this before a module's own hooks. If it is a group of FSDP2, every rank is about to gather it."""
        if not _is_group(module):
            return
        for owner in _list_group(module):
            for name, weight in owner.named_parameters(recurse=False):
                if owner not in kept:
                    self._weights.pop((owner, name), None)
                elif weight.dtype == torch.float32 and hasattr(weight, "full_tensor"):
                    with Probing(), torch.no_grad():
                        self._weights[owner, name] = weight.full_tensor()

    def find_unrounded(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if type(tensor) is not nn.Parameter or not is_plain(tensor):  # under tensor parallelism it is still a shard
            return None
        return next((x for (owner, name), x in self._weights.items() if getattr(owner, name) is tensor), None)


def _is_group(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _list_group(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module and those inside it, apart from the ones that are groups of their own."""
    yield module
    for child in module.children():
        if not _is_group(child):
            yield from _list_group(child)
