import pytest
import torch
from torch.nn import functional

from convcheck.formats import FORMATS
from convcheck.numerics.kernels import Kernels
from convcheck.numerics.twins import Twin


@pytest.fixture
def kernels():
    installed = Kernels(native_half=False, twin=None, forbid_tf32=False)
    yield installed
    installed._library._destroy()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("operator", "shapes"), [(torch.matmul, [(8, 300), (300, 5)]), (functional.conv2d, [(2, 30, 6, 6), (4, 30, 3, 3)])]
)
def test_half_operands_are_summed_in_fp32_and_rounded_once(kernels, dtype, operator, shapes):
    seen = []
    kernels.on_work = lambda name, *_: seen.append(name)
    torch.manual_seed(0)
    halves = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    result = operator(*halves)
    result.sum().backward()
    assert set(seen) == {str(dtype).removeprefix("torch.")}
    wide = [x.detach().float().requires_grad_() for x in halves]
    expected = operator(*wide)
    expected.sum().backward()
    assert torch.equal(result, expected.to(dtype))
    assert torch.equal(halves[1].grad, wide[1].grad.to(dtype))


def test_a_result_beyond_fp16_overflows(kernels):
    big = torch.full((2, 2), 300.0, dtype=torch.float16)
    assert (big @ big).isinf().all()


@pytest.mark.parametrize("number_format", ["fp16", "bf16"])
def test_twins_round_by_their_formats_roundoff_each_on_its_own_grid(number_format):
    values = torch.randn(10_000, generator=torch.Generator().manual_seed(0)) * 1e-12
    errors = [(Twin(number_format, index).round(values) - values) / values for index in (0, 1)]
    assert 0.9 * FORMATS[number_format].roundoff < errors[0].abs().max() < 1.01 * FORMATS[number_format].roundoff
    assert abs(errors[0].mean()) < 0.02 * FORMATS[number_format].roundoff
    assert abs(torch.corrcoef(torch.stack(errors))[0, 1]) < 0.1


@pytest.mark.parametrize("number_format", ["fp16", "bf16"])
def test_twins_keep_every_nan_and_inf(number_format):
    bits = torch.tensor([0x7FFFFFFF, -1, 0x7FC00000, 0x7F800000, -0x800000], dtype=torch.int32)
    assert str(Twin(number_format, 0).round(bits.view(torch.float32)).tolist()) == "[nan, nan, nan, inf, -inf]"
