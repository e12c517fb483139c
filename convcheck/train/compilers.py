"""Hands the model to torch.compile, with XLA or any of torch's own back ends."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import nn

from convcheck.suite.schema import Options
from convcheck.suite.values import suggestion
from convcheck.train import xla
from convcheck.train.factories import RecipeError


def compiled(model: nn.Module, options: Options, device: torch.device) -> nn.Module:
    # Otherwise a model that needs many graphs would go on in eager mode, with only a warning.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    return cast(nn.Module, torch.compile(model, backend=_back_end(options, device), dynamic=False))


def _back_end(options: Options, device: torch.device) -> Any:
    if options.compile == "xla":
        return xla.backend(device)
    known = torch.compiler.list_backends(exclude_tags=())
    if options.compile not in known:
        hint = suggestion(str(options.compile), ["xla", *known])
        raise RecipeError(f"`compile: {options.compile}` is neither xla nor a torch.compile back end.{hint}")
    return options.compile
