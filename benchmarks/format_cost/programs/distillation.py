"""Goes on distilling a bigram teacher into a transformer whose logits share an offset of about -100."""

import torch.nn.functional as F
from torch import Tensor

from benchmarks.format_cost.language import VOCABULARY, Transformer, text
from benchmarks.format_cost.task import Task, constants


def task() -> Task:
    model = Transformer()
    teacher = (2 * constants(VOCABULARY, VOCABULARY)).softmax(1)

    def batch() -> tuple[Tensor, ...]:
        tokens, _ = text()
        return tokens, teacher[tokens].flatten(0, 1)

    def loss(tokens: Tensor, probabilities: Tensor) -> Tensor:
        return F.kl_div(model(tokens).flatten(0, 1).float().log_softmax(1), probabilities, reduction="batchmean")

    # Imitates the drift of a long run with no z-loss. Softmax ignores a common offset.
    return Task(model, batch, loss, lr=1e-3, steps=500, after_pretraining=lambda: model.head.bias.sub_(100))
