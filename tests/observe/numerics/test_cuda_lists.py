import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from convcheck.observe.numerics.cuda_lists import _IN_FP32, follow_cuda_lists

WITH_ARGUMENTS = {
    **{name: [1] for name in ("cumprod", "cumsum", "logsumexp", "log_softmax", "softmax", "group_norm")},
    **{name: [[2]] for name in ("layer_norm", "rms_norm")},
    "pow": [2],
    "frobenius_norm": [[1]],
    "renorm": [2, 0, 1],
    "native_layer_norm": [[2], None, None, 1e-5],
}
OTHER_CALLS = {
    "cosine_similarity": lambda x: F.cosine_similarity(x, x),
    "dist": lambda x: x.dist(x),
    "upsample": lambda x: F.interpolate(x[None], scale_factor=2),
    "a dtype that is asked for": lambda x: torch.linalg.vector_norm(x, dtype=x.dtype),
    "a matmul after an fp32 result": lambda x: x.softmax(1) @ x,
    "einsum": lambda x: torch.einsum("ij,jk", x.exp(), x),
    "dot": lambda x: x[0].dot(x[1].exp()),
    "dot in half": lambda x: x[0].dot(x[1]),
    "scatter_add": lambda x: x.scatter_add(0, torch.zeros_like(x, dtype=torch.long), x.exp()),
    "in place": lambda x: x.exp_(),
    "tanh": torch.tanh,
}


@pytest.fixture(scope="module", autouse=True)
def followed():
    library = follow_cuda_lists()
    yield
    library._destroy()


def result_dtype(name, device):
    x = torch.ones(2, 2, dtype=torch.float16, device=device)
    call = OTHER_CALLS.get(name) or (lambda x: getattr(torch.ops.aten, name)(x, *WITH_ARGUMENTS.get(name, [])))
    with torch.autocast("cpu", torch.float16):
        torch.set_autocast_enabled("cuda", True)  # torch.autocast would disable itself where there is no GPU
        try:
            result = call(x)
        finally:
            torch.set_autocast_enabled("cuda", False)
    return (result[0] if isinstance(result, tuple) else result).dtype


def test_results_have_the_dtypes_that_cudas_autocast_gives():
    names = [*_IN_FP32, *OTHER_CALLS]
    with FakeTensorMode():  # a fake CUDA tensor goes through CUDA's autocast, and needs no GPU
        on_cuda = {name: result_dtype(name, "cuda") for name in names}
    assert {name: result_dtype(name, "cpu") for name in names} == on_cuda
    assert {on_cuda[name] for name in _IN_FP32} == {torch.float32}


def test_a_result_too_large_for_fp16_is_finite_under_autocast_only():
    x = torch.tensor([12.0], dtype=torch.float16, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        inside = x.exp().log()
    inside.backward()
    assert (inside.item(), x.grad.item(), x.exp().item()) == pytest.approx((12, 1, torch.inf))
