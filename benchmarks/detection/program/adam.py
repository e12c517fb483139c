"""Adam by hand, as programs write it to keep weights or state in half precision."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable

import torch
from data import generator
from options import Recipe
from torch import Tensor

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class Adam(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], recipe: Recipe, options: Namespace) -> None:
        decay = "coupled" if options.fault == "coupled_decay" else "decoupled"
        super().__init__(parameters, {"lr": recipe.rate, "weight_decay": recipe.weight_decay, "decay": decay})
        self.fault, self.rounding = options.fault, options.rounding
        self.draws = generator(options.seed, 3000)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                grad, decay = weight.grad.float(), group["weight_decay"] * weight.float()
                if group["decay"] == "coupled":
                    update = self.direction(weight, grad + decay)
                else:
                    update = self.direction(weight, grad) + decay
                if self.fault == "update_transposed" and weight.ndim == 2:  # a kernel that assumes the other layout
                    update = update.T.reshape(weight.shape)
                self.add(weight, -group["lr"] * update)

    def direction(self, weight: Tensor, grad: Tensor) -> Tensor:
        state = self.state[weight]
        if not state:
            dtype = torch.bfloat16 if self.fault == "second_moment_in_bf16" else torch.float32
            state.update(step=0, exp_avg=torch.zeros_like(grad), exp_avg_sq=torch.zeros_like(grad, dtype=dtype))
        state["step"] += 1
        state["exp_avg"].lerp_(grad, 1 - BETA1)
        state["exp_avg_sq"].mul_(BETA2).addcmul_(grad, grad, value=1 - BETA2)
        mean = state["exp_avg"] / (1 - BETA1 ** state["step"])
        square = state["exp_avg_sq"].float() / (1 - BETA2 ** state["step"])
        return mean / (square.sqrt() + EPSILON)

    def add(self, weight: Tensor, change: Tensor) -> None:
        if self.rounding == "stochastic":  # bf16 is the upper half of fp32, so random lower bits decide the carry
            bits = torch.randint(2**16, weight.shape, dtype=torch.int32, generator=self.draws).to(weight.device)
            exact = (weight.float() + change).view(torch.int32)
            weight.copy_(((exact + bits) & -(2**16)).view(torch.float32))
        elif self.rounding == "kahan":
            owed = self.state[weight].setdefault("compensation", torch.zeros_like(weight))
            owed.add_(change)
            before = weight.clone()
            weight.add_(owed)
            owed.add_(before.sub_(weight))
        else:
            weight.add_(change)
