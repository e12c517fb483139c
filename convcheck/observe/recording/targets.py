"""Captures the targets that the program passes to torch's loss functions.

A target counts as training data only once a backward pass goes through its loss. A loss that is computed without
gradients is handed to `integrations/held_out.py` instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from convcheck.observe import private
from convcheck.observe.dispatch import NextKernel, intercept_above_autograd, intercept_below_autograd, new_library
from convcheck.observe.tensors import is_dense, map_tensors, widen
from convcheck.observe.wrapping import Probing
from convcheck.trace.sketches import LABELS

_CLASSES, _PROBABILITIES = f"class {LABELS}", "target probabilities"


@dataclass(frozen=True)
class Loss:
    key: str
    """The name of the loss's targets in the trace. Equivalent losses share a key, so that they can be compared."""
    target: int = 1
    """The position of the target among the arguments."""
    symmetric: bool = False
    """Whether programs may also pass the target first."""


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
MEAN_REDUCTION = 1
"""ATen's value for `reduction="mean"`."""


@dataclass(frozen=True)
class Target:
    key: str
    values: torch.Tensor
    ignored: int = _IGNORED_BY_DEFAULT
    is_logarithm: bool = False


@dataclass(frozen=True)
class LossCall:
    """One call of a loss function without gradients."""

    target: Target
    result: torch.Tensor
    reduction: int
    is_weighted: bool
    recompute_in_fp32: Callable[[], torch.Tensor]


def _list_overloads() -> Iterator[tuple[Any, Loss]]:
    for name, loss in LOSSES.items():
        packet, form = name.split(".")
        if hasattr(torch.ops.aten, packet):
            yield getattr(getattr(torch.ops.aten, packet), form), loss


class Targets:
    def __init__(self) -> None:
        self.used: list[Target] | None = None
        """During the program's backward, the targets of the losses that it has gone through. Otherwise None."""
        self.on_loss_without_gradients: Callable[[LossCall], None] = lambda call: None
        self._library = new_library()
        self._covers_inference_mode = False

    def install(self) -> None:
        for overload, loss in _list_overloads():
            intercept_above_autograd(self._library, overload, functools.partial(self._call, overload, loss))

    def install_for_inference_mode(self) -> None:
        """Intercept the losses a second time, below autograd, because inference mode bypasses autograd."""
        if self._covers_inference_mode or private.find_missing("kernels"):
            return
        self._covers_inference_mode = True
        for overload, loss in _list_overloads():
            intercept_below_autograd(
                self._library, overload, functools.partial(self._call_in_inference, overload, loss)
            )

    def _call_in_inference(self, overload: Any, loss: Loss, kernel: NextKernel, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_inference_mode_enabled():
            return self._call(overload, loss, kernel, *args, **kwargs)
        return kernel(*args, **kwargs)

    def _call(self, overload: Any, loss: Loss, kernel: NextKernel, /, *args: Any, **kwargs: Any) -> Any:
        result, name = kernel(*args, **kwargs), overload.overloadpacket.__name__
        if type(result) is not torch.Tensor or not (target := _find_target(name, loss, args, kwargs)):
            return result
        if result.grad_fn:
            result.grad_fn.register_prehook(functools.partial(self._mark_used, [target]))
        elif not torch.is_grad_enabled() and not private.find_missing("held-out loss"):
            given = dict(zip((x.name for x in overload._schema.arguments), args, strict=False)) | kwargs
            is_weighted = given.get("weight") is not None or name == "ctc_loss"

            def recompute_in_fp32() -> Any:
                return kernel(*map_tensors(widen, args), **kwargs)

            reduction = given.get("reduction", MEAN_REDUCTION)
            self.on_loss_without_gradients(LossCall(target, result, reduction, is_weighted, recompute_in_fp32))
        return result

    def _mark_used(self, unused: list[Target], _: Any) -> None:
        # The target is popped, so that a retained graph neither counts it twice nor keeps it alive.
        if unused and self.used is not None and not Probing.active:
            self.used.append(unused.pop())


def _find_target(name: str, loss: Loss, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Target | None:
    values = args[0] if loss.symmetric and args[1].requires_grad else args[loss.target]
    if type(values) is not torch.Tensor or values.requires_grad or values.is_complex() or not is_dense(values):
        return None
    if not values.numel() or (name == "cross_entropy_loss" and not values.is_floating_point()):
        return None
    if name == "nll_loss_nd" and len(args) > _IGNORE_INDEX_AT:
        return Target(loss.key, values, ignored=args[_IGNORE_INDEX_AT])
    return Target(loss.key, values, is_logarithm=kwargs.get("log_target", False))
