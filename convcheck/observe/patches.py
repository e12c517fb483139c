"""The points at which torch calls the observer: its global hooks, and a short list of wrapped functions."""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from convcheck.observe import private, process, sightings
from convcheck.observe import steps as tracker
from convcheck.observe.integrations.deepspeed import Engines
from convcheck.observe.listener import Listener
from convcheck.observe.measure import norms
from convcheck.observe.observer import Observer
from convcheck.observe.recording.trained import optimizer_tensors
from convcheck.observe.shards import local_tensor
from convcheck.observe.source import find_running_call
from convcheck.observe.wrapping import Probing, around, entry_point, pass_through, uncompiled


def install(observer: Observer) -> None:
    _watch_modules(observer)
    observer.targets.install()
    engines = Engines(observer)
    _watch_backward(observer, engines)
    _watch_optimizers(observer, engines)
    _watch_scalers(observer)
    _watch_clipping(observer)
    _watch_checkpoint_files()
    _watch_compile(observer)
    _watch_cuda_graphs(observer)
    for intervention in observer.interventions:
        intervention.install()


def _watch_modules(observer: Observer) -> None:
    before_forward, after_forward = (
        uncompiled(entry_point(observer.before_forward)),
        uncompiled(entry_point(observer.after_forward)),
    )

    # torch.compile traces through hooks. It must find them empty, or they would split its graph.
    def before(module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            before_forward(module)

    def after(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            after_forward(module, args, kwargs, output)

    nn.modules.module.register_module_forward_pre_hook(before)
    nn.modules.module.register_module_forward_hook(after, with_kwargs=True)
    warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)` when there are global hooks")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _overflowed(tensors: Iterable[torch.Tensor]) -> bool:
    sizes = norms({str(at): local_tensor(x.grad) for at, x in enumerate(tensors) if x.grad is not None})
    return not sizes.values.isfinite().all()


def _watch_backward(observer: Observer, engines: Engines) -> None:
    @around("backward", torch.autograd)
    def backward(original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if observer.in_backward or Probing.active:  # reentrant checkpointing nests backwards
            return original(tensors, grad_tensors, *args, **kwargs)
        engines.watch()
        roots = _listed(tensors)
        seeds = given = [None] * len(roots) if grad_tensors is None else _listed(grad_tensors)
        observer.by_hand.finish()
        for intervention in observer.interventions:
            seeds = intervention.seeds(roots, seeds, observer.pending)
        with observer.backward(roots, seeds):
            return original(tensors, grad_tensors if seeds is given else seeds, *args, **kwargs)

    for name in ("register_hook", "retain_grad"):

        @around(name, torch.Tensor)
        def hook(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not Probing.active:
                observer.tell(Listener.tensor_hooked, tensor)
            return original(tensor, *args, **kwargs)

    @around("zero_grad", Optimizer)
    def optimizer_zero_grad(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        observer.track(tracker.GradientsCleared(lambda: _overflowed(optimizer_tensors(optimizer))))
        observer.see(sightings.ZeroGradCalled(optimizer))
        return original(optimizer, *args, **kwargs)

    @around("zero_grad", nn.Module)
    def module_zero_grad(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        observer.by_hand.finish()
        observer.track(tracker.GradientsCleared(lambda: _overflowed(module.parameters())))
        observer.see(sightings.ZeroGradCalled(module))
        return original(module, *args, **kwargs)


def _watch_optimizers(observer: Observer, engines: Engines) -> None:
    @around("__init__", Optimizer)
    def built(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        observer.see(sightings.OptimizerBuilt(optimizer))

    @uncompiled
    @entry_point
    def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A probe's step may raise, and then no hook would bring the depth back.
        if Probing.active or engines.are_setting_up():
            return None
        observer.track(tracker.OptimizerCalled())
        observer.see(sightings.OptimizerUsed(optimizer))
        if observer.tracker.depth > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        observer.refuse_capture()
        if not callable(closure):
            observer.before_update(optimizer)
            return None

        @entry_point
        def watched_closure() -> Any:  # Lightning runs its last backward in here
            loss = pass_through(closure)
            observer.before_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    @uncompiled
    @entry_point
    def after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if Probing.active or engines.are_setting_up():
            return
        observer.track(tracker.OptimizerReturned())
        if observer.tracker.depth == 0:
            observer.after_update(optimizer)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def _watch_scalers(observer: Observer) -> None:
    scaler_class = torch.amp.GradScaler

    @around("scale", scaler_class)
    def scale(original: Any, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            observer.see(sightings.ScalerUsed(scaler))
            observer.see(sightings.LossScaled())
        return scaled

    @around("unscale_", scaler_class)
    def unscale(original: Any, scaler: Any, optimizer: Optimizer) -> Any:
        observer.see(sightings.GradientsUnscaled())
        return original(scaler, optimizer)

    @around("step", scaler_class)
    def step(original: Any, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        observer.refuse_capture()
        observer.see(sightings.ScalerUsed(scaler))
        inner = optimizer
        while isinstance(getattr(inner, "optimizer", None), Optimizer):  # a framework's proxy reaches no hook
            inner = inner.optimizer  # type: ignore[attr-defined]
        observer.arrive(inner)  # first, because the scaler raises on a stale optimizer
        observer.track(tracker.ScalerStepBegins())
        result = original(scaler, optimizer, *args, **kwargs)
        observer.track(tracker.ScalerStepEnds(), inner)
        return result

    @around("update", scaler_class)
    def update(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            observer.track(tracker.ScalerUpdated(lambda: scaler.get_scale() < float(observer.pending.scale or 0)))
            observer.pending.calls["update"] = find_running_call()
        return result


def _watch_clipping(observer: Observer) -> None:
    def watch(name: str, kind: str, limit_name: str) -> None:
        signature = inspect.signature(getattr(nn.utils, name))

        @around(name, nn.utils, nn.utils.clip_grad)
        def clip(original: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = pass_through(signature.bind, *args, **kwargs).arguments
            for intervention in observer.interventions:
                arguments[limit_name] = intervention.clip_limit(arguments[limit_name])
            result = original(**arguments)
            limit = float(arguments[limit_name])
            if math.isfinite(limit):  # frameworks clip at infinity just to read the norm
                which = kind if kind == "value" else f"{float(arguments.get('norm_type', 2)):g}-norm"
                observer.see(sightings.GradientsClipped(which, limit, arguments.get("total_norm", result)))
            return result

    watch("clip_grad_norm_", "norm", "max_norm")
    watch("clip_grads_with_norm_", "norm", "max_norm")
    watch("clip_grad_value_", "value", "clip_value")


def _watch_checkpoint_files() -> None:
    @around("save", torch)
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        process.writing(f)  # torch opens the file in C++, out of sight of Python's audit hooks
        return original(obj, f, *args, **kwargs)

    @around("save", torch.jit.RecursiveScriptModule)
    def save_script(original: Any, module: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        process.writing(f)
        return original(module, f, *args, **kwargs)

    @around("load", torch)
    def load(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        process.loading(f)
        return original(f, *args, **kwargs)


def _watch_compile(observer: Observer) -> None:
    @around("compile", torch)
    def compile_(original: Any, model: Any = None, **options: Any) -> Any:
        if model is None:
            return lambda later: torch.compile(later, **options)
        # Libraries decorate functions that may never run. A model, or the program's own function, is meant to.
        source = getattr(getattr(model, "__code__", None), "co_filename", "")
        if "site-packages" not in source or isinstance(getattr(model, "__self__", None), nn.Module):
            observer.note({"compile_requested": 1})
            observer.tell(Listener.compile_requested, functools.partial(original, **options))
        if options.get("backend", "inductor") == "inductor" and not private.find_missing("inductor"):
            # Dropout then draws as in eager mode, so that a compiled case is comparable with its reference.
            importlib.import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]
        allowed = all(intervention.allows_compiling for intervention in observer.interventions)
        return original(model, **options) if allowed else model


def _watch_cuda_graphs(observer: Observer) -> None:
    @around("capture_begin", torch.cuda.CUDAGraph)
    def begin(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        observer.see(sightings.CaptureBegins(graph))
        return original(graph, *args, **kwargs)

    @around("capture_end", torch.cuda.CUDAGraph)
    def end(original: Any, *args: Any, **kwargs: Any) -> Any:
        observer.see(sightings.CaptureEnds())
        return original(*args, **kwargs)

    @around("replay", torch.cuda.CUDAGraph)
    def replay(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        observer.see(sightings.GraphReplayed(graph))
        return original(graph, *args, **kwargs)
