"""Direct preference optimisation of a policy over 16 answers, against a frozen copy of its starting weights."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.format_cost.task import Task, mlp


def task() -> Task:
    model = mlp(16, 48, 16)
    reference = copy.deepcopy(model).requires_grad_(False)

    def batch() -> tuple[Tensor, ...]:
        prompt, answers = torch.randn(128, 16), torch.rand(128, 16).topk(2).indices
        ratings = prompt.gather(1, answers) + 0.5 * torch.randn(128, 2)
        return prompt, answers.gather(1, ratings.argsort(1, descending=True))

    def loss(prompt: Tensor, ranked: Tensor) -> Tensor:
        log_ratios = model(prompt).float().log_softmax(1) - reference(prompt).float().log_softmax(1)
        chosen, rejected = log_ratios.gather(1, ranked).unbind(1)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    return Task(model, batch, loss)
