"""Finds the program's models, and names their parts as the program's author would."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterator

from torch import nn

# The attribute under which each kind of wrapper keeps the model. It is left out of names.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
}


def wrapped_attribute(module: nn.Module) -> str | None:
    return next((_WRAPPERS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS), None)


def find_roots() -> list[nn.Module]:
    """Every module that is part of no other. Hooks would miss those in compiled code, or never called whole."""
    kinds, waiting = set(), [nn.Module]
    while waiting:
        kinds.add(kind := waiting.pop())
        waiting += type.__subclasses__(kind)
    everything = gc.get_objects()
    # Filtered without a Python loop: a program with a few large libraries has a million objects.
    instances = itertools.compress(everything, map(kinds.__contains__, map(type, everything)))
    modules = [x for x in instances if "_modules" in vars(x)]
    children = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in children]


def named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    inner = wrapped_attribute(module)
    if inner is None:
        yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, name if key == inner else join_names(name, key))


def join_names(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def module_names() -> dict[int, str]:
    names: dict[int, str] = {}
    for root in _largest_first():
        for name, module in named_modules(root):
            names.setdefault(id(module), name or type(module).__name__)
    return names


def depends_on_mode(module: nn.Module) -> bool:
    """Whether train or eval mode changes what the module computes."""
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    if isinstance(module, nn.modules.batchnorm._NormBase):
        return module.track_running_stats
    rate = getattr(module, "dropout", None)
    if isinstance(rate, (int, float)):
        return rate > 0
    if type(module).__module__.startswith("torch."):
        return False
    return "training" in getattr(getattr(type(module).forward, "__code__", None), "co_names", ())


def parameter_names() -> dict[int, str]:
    names: dict[int, str] = {}
    for root in _largest_first():
        for path, module in named_modules(root):
            for key, parameter in module._parameters.items():
                names.setdefault(id(parameter), join_names(path, key))
    return names


def _largest_first() -> list[nn.Module]:
    return sorted(find_roots(), key=lambda root: -len(list(root.modules())))
