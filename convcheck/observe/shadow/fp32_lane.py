"""The lane that stays in fp32 through a whole forward and backward pass, matmuls included.

It starts from the real weights and the real batch. Masks, indices and random draws are those of the real run, so its
loss differs from the real loss only by what the format rounds.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from convcheck.observe.numerics.generators import preserve_rng_state
from convcheck.observe.numerics.operators import find_operator
from convcheck.observe.numerics.tf32 import exact_fp32
from convcheck.observe.shadow.attribution import Attribution
from convcheck.observe.shadow.call import NARROW, Call, Finish, Pick, as_real, widened
from convcheck.observe.shadow.sites import Sites
from convcheck.observe.shadow.store import Budget, Shadow, Store
from convcheck.observe.tensors import is_plain

_NO_ARITHMETIC = ("empty", "resize", "set_", "_amp_", "record_stream", "fake_quantize", "unique", "_local_scalar")
_CONTINUOUS_DRAWS = ("native_dropout", "normal")
"""Random operators whose result is a smooth function of their input. `numerics/draws.py` makes them draw alike."""
_OF_CROSS_ENTROPY = {"_log_softmax", "logsumexp", "binary_cross_entropy", "binary_cross_entropy_with_logits"}


class Fp32Lane:
    def __init__(self, sites: Sites, budget: Budget) -> None:
        self._sites, self._store = sites, Store(budget)
        self.attribution = Attribution(sites, budget, self.shadow_of)
        self.restarts: set[str] = set()
        """The operators of the forward pass after which it had to start afresh from the real values."""
        self.was_evicted = False
        """Whether it had to do so for lack of memory."""
        self._operators: set[str] = set()

    @property
    def is_cross_entropy(self) -> bool:
        """A KL divergence is not one: it subtracts the target's entropy, and so can reach zero as a distance does."""
        return "xlogy" not in self._operators and not self._operators.isdisjoint(_OF_CROSS_ENTROPY)

    def shadow_of(self, x: torch.Tensor) -> torch.Tensor | None:
        """None if no rounding has reached x."""
        if (shadow := self._store.get(as_real(x))) is None:
            return None
        return torch.view_as_complex(shadow.exact) if x.is_complex() else shadow.exact

    def concerns(self, call: Call) -> bool:
        if self._sites.phase == "forward":
            self._operators.add(call.name)
            self.was_evicted |= any(is_plain(x) and x.untyped_storage() in self._store.evicted for x in call.inputs)
        return call.has_any(NARROW) or any(map(self._store.holds, call.inputs))

    def forget(self, tensors: list[torch.Tensor]) -> None:
        self._store.drop(*tensors)
        self.attribution.forget(tensors)

    def end_step(self) -> None:
        self._store.drop_all_but_constants()
        self.attribution.end_step()
        self.restarts, self.was_evicted, self._operators = set(), False, set()

    def cannot_follow(self, call: Call) -> None:
        # A loss that is gathered from all ranks only to be logged is no part of the forward pass.
        is_in_model = bool(self._sites.modules) or any(x.requires_grad for x in call.inputs)
        if self._sites.phase == "forward" and is_in_model and any(map(self._store.holds, call.inputs)):
            self.restarts.add(f"{call.operator.namespace}.{call.name}")
        self.forget(call.written)

    def before(self, call: Call) -> Finish:
        in_backward = self._sites.phase == "backward"
        if call.operator.namespace != "aten":  # a collective or a custom kernel, which may write when it likes
            self.cannot_follow(call)
            return lambda _: self.forget(call.inputs if "c10d" in call.operator.namespace else call.written)
        if _has_hidden_state(call):
            return lambda _: self.cannot_follow(call)
        if _is_taken_as_it_is(call, in_backward):
            return lambda _: self.forget(call.written)
        shadows = {id(x): shadow for x in call.smooth_inputs if (shadow := self.shadow_of(x)) is not None}
        if not shadows and call.name == "_to_copy" and call.kwargs.get("dtype") == torch.float32:
            return lambda _: None  # widening is exact
        exact = _in_fp32(call, lambda x: shadows.get(id(x), x))
        attribute = None if in_backward else self.attribution.before(call, _in_fp32)

        def finish(result: Any) -> None:
            if attribute:  # first, so that its shadows are dropped before the lane's own if memory is short
                attribute(result)
            for output, values in zip(call.outputs(result), exact, strict=True):
                if is_plain(output) and output.shape == values.shape and as_real(output).is_floating_point():
                    self._store.put(as_real(output), Shadow((as_real(values),)))
                else:
                    self.forget([output])

        return finish


def _has_hidden_state(call: Call) -> bool:
    """cuDNN's RNNs change a dropout state, and any RNN's backward reads a workspace that is laid out for its dtype."""
    operator = find_operator(call.operator)
    return operator is not None and operator.family == "rnn" and call.name != "mkldnn_rnn_layer"


def _is_taken_as_it_is(call: Call, in_backward: bool) -> bool:
    if call.is_random and not find_operator(call.operator):
        return call.name not in _CONTINUOUS_DRAWS or call.named.get("generator") is not None
    # In backward a sign is the slope of an absolute value, and belongs to the lane's own value.
    is_step = call.is_discontinuous and not (in_backward and call.family in ("sign", "sgn"))
    return is_step or any(word in call.name for word in _NO_ARITHMETIC)


def _in_fp32(call: Call, pick: Pick) -> list[torch.Tensor]:
    """The generators are put back, so the real call that follows draws the same numbers."""
    with preserve_rng_state() if call.is_random else nullcontext(), exact_fp32() if call.is_matmul else nullcontext():
        if call.name == "_scaled_mm":  # it takes only fp8
            left, right, left_scale, right_scale = (widened(pick(x), NARROW) for x in call.args[:4])
            product, bias = (left * left_scale) @ (right * right_scale), call.named.get("bias")
            return [product if bias is None else product + pick(bias)]
        return call.again(lambda x: widened(pick(x), NARROW), NARROW)
