"""A torch.compile back end that runs the forward and backward graphs on XLA, through jax.

    model = torch.compile(model, backend=xla.backend(device), dynamic=False)

The optimizer, the loss scaler and DDP's all-reduces stay in PyTorch. Importing this package does not import jax.

It does not use torch_xla, for three reasons. That project has removed its CUDA support (pytorch/xla#9608). Each of its
releases pins one release of torch, while a nightly job exists to try the newest. And it keeps tensors on a lazy device,
where the observer's kernels and probes do not run. jax has the same compiler, and does not depend on torch.

Start with `compiler.py`, which turns Dynamo's graph into ATen graphs. `executable.py` compiles and calls one such
graph, using the jax function, or *lowering*, that `lowerings/` has for each operator.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from convcheck.train.xla.runtime import NotLowered, XlaUnavailable, start

if TYPE_CHECKING:
    import torch

__all__ = ["NotLowered", "XlaUnavailable", "backend"]


def backend(device: torch.device, lowerings: Mapping[Any, Callable[..., Any]] | None = None) -> Callable[..., Any]:
    """Set jax up for `device` and return the back end. Raise XlaUnavailable if jax cannot run there.

    `lowerings` maps ATen overloads to functions that replace or add to `lowerings.LOWERINGS`.
    """
    jax_device = start(device)

    from convcheck.train.xla.compiler import Backend

    return Backend(device, jax_device, lowerings or {})
