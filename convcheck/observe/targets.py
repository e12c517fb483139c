"""Follows what torch's standard losses are given as the truth. It counts once backward passes through that loss."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from convcheck.numerics.above_autograd import autograd_keys, intercept
from convcheck.numerics.blame import Probing
from convcheck.numerics.operators import is_dense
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


class Targets:
    def __init__(self) -> None:
        self.used: list[Target] | None = None
        """During the program's own backward, those of the losses that it has passed through."""
        self._library = torch.library.Library("aten", "IMPL")  # the registrations last as long as this object

    def install(self) -> None:
        for name, loss in LOSSES.items():
            packet, form = name.split(".")
            if hasattr(torch.ops.aten, packet):
                overload = getattr(getattr(torch.ops.aten, packet), form)
                for key in autograd_keys():
                    intercept(self._library, overload, key, functools.partial(self._call, packet, loss))

    def _call(self, name: str, loss: Loss, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if type(result) is torch.Tensor and result.grad_fn and (target := _target(name, loss, args, kwargs)):
            result.grad_fn.register_prehook(functools.partial(self._passed, [target]))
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
