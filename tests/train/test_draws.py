import torch
from torch import nn

from convcheck.observe.measure import digest
from convcheck.train import draws


def test_starting_weights_are_the_same_on_every_cpu_and_release():
    with draws.portable_weights(0):
        tensors = [nn.Linear(9, 9).weight, nn.Embedding(9, 9).weight, nn.init.trunc_normal_(torch.empty(99), std=0.02)]
    # Every stored baseline of a built-in suite rests on these bits.
    assert digest(tensors) == "1a595380d"


def test_distributions_are_kept():
    with draws.portable_weights(0):
        normal, uniform = torch.empty(10**5).normal_(3, 2), torch.empty(10**5).uniform_(-1, 5)
    assert abs(normal.mean() - 3) < 0.03
    assert abs(normal.std() - 2) < 0.03
    assert -1 <= uniform.min() < -0.99
    assert 4.99 < uniform.max() <= 5
