import torch
from torch.distributions import Categorical

from convcheck.observe.numerics.kernels import Kernels
from convcheck.observe.numerics.twins import Twin


def sample(logits):
    torch.manual_seed(1)
    return Categorical(logits=logits).sample()


def test_a_twin_changes_more_of_a_models_samples_than_bf16_does_and_none_of_the_datas():
    logits = (torch.randn(20_000, 4, generator=torch.Generator().manual_seed(0)) / 100).requires_grad_()
    exact, in_bf16 = sample(logits), sample(logits.bfloat16())
    kernels = Kernels(native_half=False, twin=Twin("bf16", 0), forbid_tf32=False)
    try:
        of_model, of_data = sample(logits), sample(logits.detach())
    finally:
        kernels._library._destroy()
    assert 0 < 2 * (in_bf16 != exact).sum() < (of_model != exact).sum() < 400
    assert torch.equal(of_data, exact)
