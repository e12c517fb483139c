"""allenai/OLMo-core#317: an AdamW never increments its step count, so the first step's bias correction is applied for
ever, and the updates settle at 2.2 times their size."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from networks import mlp
from torch import Tensor
from training import clusters, fit_and_evaluate, split, start

LEARNING_RATE = 1e-2
"""The best for the fixed optimizer, of six from 5e-3 to 4e-2."""


class AdamW(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], fault: bool) -> None:
        super().__init__(parameters, {"lr": LEARNING_RATE, "betas": (0.9, 0.95), "weight_decay": 0.1})
        self.fault = fault

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                self.update(weight, group["lr"], *group["betas"], group["weight_decay"])

    def update(self, weight: Tensor, lr: float, beta1: float, beta2: float, decay: float) -> None:
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        weight.mul_(1 - lr * decay)
        mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1)
        mean_square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - beta2)
        first, second = 1 - beta1 ** (state["step"] + 1), 1 - beta2 ** (state["step"] + 1)  # fault
        weight.sub_(lr / first * mean / ((mean_square / second).sqrt() + 1e-8))
        if not self.fault:  # fault
            state["step"] += 1


def main() -> None:
    run = start()
    model = mlp(32, 64, 10)
    optimizer = AdamW(model.parameters(), run.fault)
    fit_and_evaluate(run, model, F.cross_entropy, optimizer, *split(clusters(3584), 64))


if __name__ == "__main__":
    main()
