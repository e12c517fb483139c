"""Hands the model to torch.compile, with XLA or any of torch's own back ends."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import nn
from torch.utils._pytree import tree_map

from convcheck.core.formats import HALF_DTYPES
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
        try:
            return xla.backend(device, _miscompiled(options.plant.miscompile) if options.plant.miscompile else None)
        except xla.XlaUnavailable as error:
            raise RecipeError(str(error)) from None
    known = torch.compiler.list_backends(exclude_tags=())
    if options.compile not in known:
        hint = suggestion(str(options.compile), ["xla", *known])
        raise RecipeError(f"`compile: {options.compile}` is neither xla nor a torch.compile back end.{hint}")
    return options.compile


def _miscompiled(name: str) -> dict[Any, Any]:
    """A stand-in for a compiler's bug: in half precision, one operator's results are 2^12 times too large."""
    from convcheck.train.xla.lowerings import LOWERINGS

    def wrong(lowering: Any) -> Any:
        def lowered(*args: Any, **kwargs: Any) -> Any:
            result = lowering(*args, **kwargs)
            if not any(str(getattr(x, "dtype", "")) in HALF_DTYPES for x in args):
                return result
            return tree_map(lambda x: None if x is None else x * 2.0**12, result)

        return lowered

    names = {op: op.overloadpacket.__name__ for op in LOWERINGS}
    if name not in names.values():
        raise RecipeError(f"`miscompile: {name}` is no operator that XLA lowers.{suggestion(name, names.values())}")
    return {op: wrong(LOWERINGS[op]) for op in names if names[op] == name}
