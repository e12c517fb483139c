"""Goes on training a transformer whose logits share an offset of about -100, which fp16 still resolves."""

from torch import Tensor

from benchmarks.format_cost.language import Transformer, next_token_loss, text
from benchmarks.format_cost.task import Task


def task() -> Task:
    model = Transformer()

    def loss(tokens: Tensor, targets: Tensor) -> Tensor:
        return next_token_loss(model(tokens), targets)

    # Imitates the drift of a long run with no z-loss. Softmax ignores a common offset.
    return Task(model, text, loss, lr=1e-3, steps=500, after_pretraining=lambda: model.head.bias.sub_(100))
