"""Finds the program's models, and names their modules and parameters as `named_parameters()` would without wrappers."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterator
from weakref import WeakValueDictionary

from torch import nn

from convcheck.observe import private

# The attribute in which each wrapper class keeps its model. Module names omit it, so wrapping does not change them.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
}


def wrapped_attribute(module: nn.Module) -> str | None:
    """Return the attribute that holds the wrapped model, or None if the module is not a known wrapper."""
    return next((_WRAPPERS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS), None)


class KnownModules:
    """The live modules. A watched job, which is sampled thousands of times, keeps them from one search to the next."""

    def __init__(self) -> None:
        self.is_kept = False
        self._by_id: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()

    def find(self) -> list[nn.Module]:
        if not self.is_kept:
            return _search_heap()
        if not self._by_id:
            self._by_id.update((id(x), x) for x in _search_heap())
        return list(self._by_id.values())

    def add(self, module: nn.Module) -> None:
        """Add a module that may have been built since the search."""
        if self._by_id and id(module) not in self._by_id:
            self._by_id.update((id(x), x) for x in module.modules())

    def forget(self) -> None:
        self._by_id.clear()


MODULES = KnownModules()


def find_roots() -> list[nn.Module]:
    """Return every live module that is not a submodule of another."""
    modules = MODULES.find()
    children = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in children]


def _search_heap() -> list[nn.Module]:
    """Hooks would miss the modules in compiled code, and models that are never called whole."""
    classes, unvisited = set(), [nn.Module]
    while unvisited:
        classes.add(kind := unvisited.pop())
        unvisited += type.__subclasses__(kind)
    everything = gc.get_objects()
    # A Python loop would be slow here, because a program with a few large libraries has a million objects.
    instances = itertools.compress(everything, map(classes.__contains__, map(type, everything)))
    return [x for x in instances if "_modules" in vars(x)]


def named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the module and all submodules with their names, skipping wrappers."""
    inner = wrapped_attribute(module)
    if inner is None:
        yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, name if key == inner else join_names(name, key))


def join_names(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def module_names() -> dict[int, str]:
    """Return the name of every live module, by its id. A root is named by its class."""
    return _name_modules(_find_roots_largest_first())


def module_names_and_model_labels() -> tuple[dict[int, str], dict[int, str]]:
    """Return `module_names()`, and a label for each module's model, with one search of the heap."""
    roots = _find_roots_largest_first()
    return _name_modules(roots), _label_models(roots)


def _name_modules(roots: list[nn.Module]) -> dict[int, str]:
    names: dict[int, str] = {}
    for root in roots:
        for name, module in named_modules(root):
            names.setdefault(id(module), name or type(module).__name__)
    return names


def _label_models(roots: list[nn.Module]) -> dict[int, str]:
    """Return a label for the model of every module, by the module's id. Empty if there is only one model.

    Module names are relative to their model, so a GAN may have two modules named "0". A label is the model's class,
    with its parameter count if the class is not enough: "Critic", or "Sequential with 1,234 parameters".
    """
    models = [
        (root, type(next(named_modules(root))[1]).__name__, count)
        for root in roots
        if (count := sum(x.numel() for x in root.parameters() if not nn.parameter.is_lazy(x)))
    ]
    distinct = {(name, count) for _, name, count in models}
    if len(distinct) < 2:  # a copy, such as a moving average, is not another model
        return {}
    labels: dict[int, str] = {}
    for root, name, count in models:
        is_ambiguous = sum(other == name for other, _ in distinct) > 1
        for module in root.modules():
            labels.setdefault(id(module), f"{name} with {count:,} parameters" if is_ambiguous else name)
    return labels


def qualified_names() -> dict[int, str]:
    """Like `module_names`, but if there are several models, each name starts with its model's label."""
    names, labels = module_names_and_model_labels()
    return {key: f"{labels[key]}: {name}" if key in labels else name for key, name in names.items()}


def depends_on_mode(module: nn.Module) -> bool | None:
    """Return whether train or eval mode changes what the module computes, or None if its class does not tell."""
    knows_torch_layers = not private.find_missing("layer classes")
    if knows_torch_layers and isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    if knows_torch_layers and isinstance(module, nn.modules.batchnorm._NormBase):
        return module.track_running_stats
    rate = getattr(module, "dropout", None)
    if isinstance(rate, (int, float)):
        return rate > 0
    return False if knows_torch_layers and type(module).__module__.startswith("torch.") else None


def parameter_names() -> dict[int, str]:
    """Return the name of every live parameter, by its id."""
    names: dict[int, str] = {}
    for root in _find_roots_largest_first():
        for path, module in named_modules(root):
            for key, parameter in module._parameters.items():
                names.setdefault(id(parameter), join_names(path, key))
    return names


def _find_roots_largest_first() -> list[nn.Module]:
    return sorted(find_roots(), key=lambda root: -len(list(root.modules())))
