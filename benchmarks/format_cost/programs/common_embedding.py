"""Goes on training a transformer whose output embeddings have all drifted in one direction."""

from torch import Tensor

from benchmarks.format_cost.language import WIDTH, Transformer, next_token_loss, text
from benchmarks.format_cost.task import Task, constants


def task() -> Task:
    model = Transformer()

    def loss(tokens: Tensor, targets: Tensor) -> Tensor:
        return next_token_loss(model(tokens), targets)

    def drift() -> None:
        """It moves all logits of a token by the same amount, so the function stays the same."""
        model.head.weight.add_(30 * constants(WIDTH))

    return Task(model, text, loss, lr=1e-3, steps=500, after_pretraining=drift)
