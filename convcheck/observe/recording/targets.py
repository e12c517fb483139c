"""Follows what torch's standard losses are given as the truth. It counts once backward passes through that loss."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from convcheck.observe.dispatch import autograd_keys, intercept, intercept_in_inference
from convcheck.observe.tensors import is_dense
from convcheck.observe.wrapping import Probing
from convcheck.trace.sketches import LABELS

_CLASSES, _PROBABILITIES = f"class {LABELS}", "target probabilities"


@dataclass(frozen=True)
class Loss:
    key: str
    """What its targets are called. Two ways to write one loss have the same."""
    target: int = 1
    """The position of that argument."""
    symmetric: bool = False
    """Whether programs also pass the truth first."""


LOSSES = {
    "nll_loss_nd.default": Loss(_CLASSES),
    "multi_margin_loss.default": Loss(_CLASSES),
    "multilabel_margin_loss.default": Loss(_CLASSES),
    "ctc_loss.IntList": Loss(f"CTC {LABELS}"),
    "ctc_loss.Tensor": Loss(f"CTC {LABELS}"),
    "cross_entropy_loss.default": Loss(_PROBABILITIES),  # with class labels it calls nll_loss_nd
    "kl_div.default": Loss(_PROBABILITIES),
    "binary_cross_entropy.default": Loss("binary targets"),
    "binary_cross_entropy_with_logits.default": Loss("binary targets"),
    "mse_loss.default": Loss("MSE targets", symmetric=True),
    "l1_loss.default": Loss("L1 targets", symmetric=True),
    "smooth_l1_loss.default": Loss("Huber targets", symmetric=True),
    "huber_loss.default": Loss("Huber targets", symmetric=True),
    "poisson_nll_loss.default": Loss("target counts"),
    "soft_margin_loss.default": Loss("target signs"),
    "hinge_embedding_loss.default": Loss("target signs"),
    "margin_ranking_loss.default": Loss("target signs", target=2),
    "cosine_embedding_loss.default": Loss("target signs", target=2),
}
_IGNORE_INDEX_AT, _IGNORED_BY_DEFAULT = 4, -100


@dataclass(frozen=True)
class Target:
    key: str
    values: torch.Tensor
    ignored: int = _IGNORED_BY_DEFAULT
    is_logarithm: bool = False


@dataclass(frozen=True)
class LossCall:
    target: Target
    result: torch.Tensor
    reduction: int
    is_weighted: bool
    again: Callable[[Callable[[Any], Any]], torch.Tensor]
    """Calls it once more, with a change to its arguments."""


def _overloads() -> Iterator[tuple[Any, Loss]]:
    for name, loss in LOSSES.items():
        packet, form = name.split(".")
        if hasattr(torch.ops.aten, packet):
            yield getattr(getattr(torch.ops.aten, packet), form), loss


class Targets:
    def __init__(self) -> None:
        self.used: list[Target] | None = None
        """During the program's own backward, those of the losses that it has passed through."""
        self.without_gradients: Callable[[LossCall], None] = lambda call: None
        self._library = torch.library.Library("aten", "IMPL")  # the registrations last as long as this object
        self._hears_inference = False

    def install(self) -> None:
        for overload, loss in _overloads():
            for key in autograd_keys():
                intercept(self._library, overload, key, functools.partial(self._call, overload, loss))

    def install_for_inference(self) -> None:
        """Inference mode passes autograd by."""
        for overload, loss in () if self._hears_inference else _overloads():
            intercept_in_inference(self._library, overload, functools.partial(self._call, overload, loss))
        self._hears_inference = True

    def _call(self, overload: Any, loss: Loss, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result, name = original(*args, **kwargs), overload.overloadpacket.__name__
        if type(result) is not torch.Tensor or not (target := _target(name, loss, args, kwargs)):
            return result
        if result.grad_fn:
            result.grad_fn.register_prehook(functools.partial(self._passed, [target]))
        elif not torch.is_grad_enabled():
            given = dict(zip((x.name for x in overload._schema.arguments), args, strict=False)) | kwargs
            is_weighted = given.get("weight") is not None or name == "ctc_loss"

            def again(change: Callable[[Any], Any]) -> Any:
                return original(*change(args), **kwargs)

            self.without_gradients(LossCall(target, result, given.get("reduction", 1), is_weighted, again))
        return result

    def _passed(self, waiting: list[Target], _: Any) -> None:
        # Taken out, so that a graph that is kept neither counts twice nor holds on to its targets.
        if waiting and self.used is not None and not Probing.active:
            self.used.append(waiting.pop())


def _target(name: str, loss: Loss, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Target | None:
    values = args[0] if loss.symmetric and args[1].requires_grad else args[loss.target]
    if type(values) is not torch.Tensor or values.requires_grad or values.is_complex() or not is_dense(values):
        return None
    if not values.numel() or (name == "cross_entropy_loss" and not values.is_floating_point()):
        return None
    if name == "nll_loss_nd" and len(args) > _IGNORE_INDEX_AT:
        return Target(loss.key, values, ignored=args[_IGNORE_INDEX_AT])
    return Target(loss.key, values, is_logarithm=kwargs.get("log_target", False))
