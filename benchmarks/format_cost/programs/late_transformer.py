"""Goes on training a transformer from a checkpoint at which its loss has nearly stopped falling."""

from torch import Tensor

from benchmarks.format_cost.language import Transformer, next_token_loss, text
from benchmarks.format_cost.task import Task


def task() -> Task:
    model = Transformer()

    def loss(tokens: Tensor, targets: Tensor) -> Tensor:
        return next_token_loss(model(tokens), targets)

    return Task(model, text, loss, lr=1e-3, steps=500)
