"""Goes on training a transformer whose attention keys share a large bias."""

from torch import Tensor

from benchmarks.format_cost.language import WIDTH, Transformer, next_token_loss, text
from benchmarks.format_cost.task import Task, constants


def task() -> Task:
    model = Transformer()

    def loss(tokens: Tensor, targets: Tensor) -> Tensor:
        return next_token_loss(model(tokens), targets)

    def grow_key_bias() -> None:
        """Attention ignores what all keys have in common, so the function stays the same."""
        model.key.bias.add_(800 * constants(WIDTH))

    return Task(model, text, loss, lr=1e-3, steps=500, after_pretraining=grow_key_bias)
