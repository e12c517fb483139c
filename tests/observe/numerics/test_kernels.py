from unittest.mock import patch

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from convcheck.core.formats import FORMATS
from convcheck.observe.interventions.twin_variants import ExactSetUp
from convcheck.observe.numerics.kernels import Kernels
from convcheck.observe.numerics.twins import Twin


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


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("rows", "terms", "columns"), [(1, 512, 512), (64, 512, 512), (8, 2**18, 1)])
def test_so_are_those_of_a_large_bf16_matmul_on_any_cpu(kernels, rows, terms, columns, is_transposed):
    """Small whole numbers have the same fp32 sum in any order, and any rounding of a partial sum would change it."""
    torch.manual_seed(0)
    bias, x, weight = (torch.randint(-7, 8, shape).float() for shape in [(columns,), (rows, terms), (terms, columns)])
    weight = weight.t().contiguous().t() if is_transposed else weight
    result = torch.addmm(bias.bfloat16(), x.bfloat16(), weight.bfloat16())
    assert torch.equal(result, torch.addmm(bias, x, weight).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layer", [torch.nn.LayerNorm(8), torch.nn.Embedding(2, 8)], ids=["norm", "embedding"])
def test_a_half_weights_gradient_is_summed_over_samples_in_fp32(kernels, dtype, layer):
    torch.manual_seed(0)
    x = torch.randint(2, (8192,)) if isinstance(layer, torch.nn.Embedding) else torch.randn(8192, 8).to(dtype)
    output = layer.to(dtype)(x)
    gradient = torch.autograd.grad(output.sum(), list(layer.parameters())[-1])[0]
    assert gradient.dtype == dtype
    assert gradient.double().sum().item() == pytest.approx(output.numel(), rel=0.01)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", ["LayerNorm", "GroupNorm", "BatchNorm1d", "RMSNorm", "InstanceNorm1d"])
def test_so_is_that_of_a_norms_fp32_weights_under_autocast(kernels, name):
    torch.manual_seed(0)
    arguments = {"GroupNorm": (2, 8), "InstanceNorm1d": (8, 1e-5, 0.1, True)}.get(name, (8,))
    layer, x = getattr(torch.nn, name)(*arguments), torch.randn(2048, 8, 8).bfloat16().requires_grad_()
    seed = (x.detach() + 1).bfloat16()
    with torch.autocast("cpu"):
        output = layer(x)
    gradients = torch.autograd.grad(output, [x, *layer.parameters()], seed.to(output.dtype))
    exact = torch.autograd.grad(layer(x.float()), list(layer.parameters()), seed.float())
    assert gradients[0].dtype == torch.bfloat16
    torch.testing.assert_close(gradients[1:], exact, rtol=0.004, atol=0)


def test_dropout_in_bf16_draws_fp32s_mask_and_does_not_round_its_scale(kernels):
    def run(x):
        torch.manual_seed(0)
        output = functional.dropout(x.requires_grad_().T, 0.1)
        return output, *torch.autograd.grad(output, x, x.T.detach())

    x = torch.randn(64, 32).bfloat16()
    for found, exact in zip(run(x), run(x.detach().float()), strict=True):
        assert found.dtype == torch.bfloat16
        assert torch.equal(found == 0, exact == 0)
        # Rounding 1 / 0.9 to bf16 would make the ratio 0.9984.
        assert (found.float().norm() / exact.norm()).item() == pytest.approx(1, abs=3e-4)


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


DRAWS = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "uniform, with a generator": lambda x: x.uniform_(-2, 3, generator=torch.Generator().manual_seed(1)),
    "normal, with gaps": lambda x: x[::2].normal_(1, 2),
    "normal, around a tensor": lambda x: torch.normal(x, 2.0),
    "normal, of two tensors": lambda x: torch.normal(x, x),
    "bernoulli": torch.bernoulli,
    "exponential": torch.Tensor.exponential_,
    "dropout": functional.dropout,
}
RANGES = {"rand": (0, 1), "uniform, with a generator": (-2, 3)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", DRAWS)
def test_half_precision_draws_what_fp32_draws(kernels, name, dtype):
    def drawn(dtype):
        torch.manual_seed(0)
        return DRAWS[name](torch.full([400], 0.5, dtype=dtype)), torch.rand(())

    (half, next_in_half), (full, next_in_full) = drawn(dtype), drawn(torch.float32)
    expected = full.to(dtype)
    if name in RANGES:
        low, high = RANGES[name]
        expected[expected == high] = low
    torch.testing.assert_close(half, expected)
    assert next_in_half == next_in_full


def test_a_uniform_draw_that_rounds_up_to_1_becomes_0_as_in_torch(kernels):
    """To lose those zeros would pass a program that takes their logarithm."""
    half, exact = (torch.rand(10_000, dtype=x, generator=torch.manual_seed(0)) for x in (torch.bfloat16, torch.float32))
    assert half.max() == 1 - 2**-8
    assert (half == 0).sum() == (exact >= 1 - 2**-9).sum() > 0


def test_a_compiled_graph_is_kept_to_the_same_attention_kernel(kernels, monkeypatch):
    """Under the CPU's key, with torch's own choice beneath: the math kernel takes the place of the CPU's fused one."""
    seen = []
    kernels.on_attention = lambda attended: seen.append(attended.kernel)
    monkeypatch.setattr(
        "convcheck.observe.numerics.kernels.same_masks_in_any_precision", lambda _: sdpa_kernel(SDPBackend.MATH)
    )
    query = torch.randn(1, 2, 4, 8, requires_grad=True)

    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3)

    expected = attend(query)
    kernels._intercept_attention("CPU")
    for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(function(query), expected)
    assert seen == ["flash", "math", "math"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_passes_through(kernels):
    kernels.on_work = lambda *_: None
    nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)])
    assert [x.shape for x in torch.bmm(nested, nested.transpose(1, 2)).unbind()] == [(2, 2), (3, 3)]


def lstm(added, part):
    state, weights = [torch.zeros(1, 1, 500)] * 2, [torch.zeros(2000, 1), torch.zeros(2000, 500)]
    biases = [torch.zeros(2000), torch.zeros(2000)]
    if part == "state":
        state[1] = added.view(1, 1, -1)
    else:
        biases[0] = added.repeat(4)
    return torch.lstm(torch.zeros(1, 1, 1), state, weights + biases, True, 1, 0.0, True, False, False)[2]


def masked_attention(added):
    nothing, values = torch.zeros(1, 1, 500, 8), torch.linspace(-1, 1, 4000).view(1, 1, 500, 8).sin()
    return functional.scaled_dot_product_attention(nothing, nothing, values, added.expand(1, 1, 500, 500))


ADDING = {
    "addmm": lambda x: torch.addmm(x, torch.ones(2, 1), -torch.ones(1, 500)),
    "baddbmm": lambda x: torch.baddbmm(x, torch.ones(1, 2, 1), -torch.ones(1, 1, 500)),
    "linear, transposed": lambda x: functional.linear(torch.zeros(2, 3, 4).transpose(0, 1), torch.ones(500, 4), x),
    "convolution": lambda x: functional.conv1d(torch.ones(1, 1, 1), -torch.ones(500, 1, 1), x),
    "LSTM bias": lambda x: lstm(x, "bias"),
    "LSTM state": lambda x: lstm(x, "state"),
    "attention mask": masked_attention,
}


@pytest.mark.parametrize("name", ADDING)
def test_twins_round_what_autocast_rounds_besides_the_factors(name):
    """A change too small for the format is lost on both. The twin's results stay as they are, or they would hide it."""
    ones = torch.ones(500)
    nudged = ones + 2**-20 * (torch.arange(500) < 250)
    assert not torch.equal(ADDING[name](ones), ADDING[name](nudged))
    with torch.autocast("cpu"):
        if not name.startswith("LSTM"):  # few CPUs have that kernel
            assert torch.equal(ADDING[name](ones), ADDING[name](nudged))
    kernels = Kernels(native_half=False, twin=Twin("bf16", 0), forbid_tf32=False)
    try:
        with patch("convcheck.observe.numerics.kernels._narrow_results", lambda result, *_: result):
            assert torch.equal(ADDING[name](ones), ADDING[name](nudged))
    finally:
        kernels._library._destroy()


@pytest.mark.parametrize(
    "begin_training",
    [
        lambda set_up: set_up.optimizer_built(),
        lambda set_up: set_up.module_entered(torch.nn.Linear(1, 1)),
        lambda set_up: set_up.compile_requested(torch.compile),
        lambda set_up: functional.linear(torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)),
    ],
)
def test_a_twin_leaves_matmuls_exact_until_training_begins(begin_training):
    torch.manual_seed(0)
    inputs = torch.randn(2, 3, 4, 8), torch.randn(5, 8), torch.randn(5)
    exact, twin = functional.linear(*inputs), Twin("bf16", 0)
    set_up, kernels = ExactSetUp(twin), Kernels(native_half=False, twin=twin, forbid_tf32=False)
    try:
        set_up.install()
        set_up.module_entered(torch.nn.Identity())
        assert torch.equal(functional.linear(*inputs), exact)
        begin_training(set_up)
        assert not torch.equal(functional.linear(*inputs), exact)
    finally:
        kernels._library._destroy()


def convolve(function, x_shape, weight_shape, **options):
    def run(bias):
        return function(torch.randn(x_shape) / 50, torch.randn(weight_shape) / 3, bias, **options).movedim(1, -1)

    return run


# Each adds small terms to a bias of 30 elements, which ends up on the last axis.
WITH_BIAS = {
    "linear": lambda bias: functional.linear(torch.randn(50, 4) / 50, torch.randn(30, 4), bias),
    "baddbmm": lambda bias: torch.baddbmm(bias.view(1, 1, 30), torch.randn(5, 9, 4) / 50, torch.randn(5, 4, 30)),
    "addbmm": lambda bias: torch.addbmm(bias, torch.randn(2, 50, 2) / 50, torch.randn(2, 2, 30)),
    "conv1d": convolve(functional.conv1d, (5, 4, 11), (30, 4, 1)),
    "conv2d": convolve(functional.conv2d, (2, 4, 12, 9), (30, 2, 3, 2), stride=(2, 1), padding=1, dilation=2, groups=2),
    "conv3d": convolve(functional.conv3d, (2, 1, 6, 7, 8), (30, 1, 2, 2, 2), stride=[2]),
    "transposed": convolve(
        functional.conv_transpose2d, (2, 4, 5, 4), (4, 15, 3, 2), stride=2, padding=1, output_padding=(1, 0), groups=2
    ),
}


@pytest.mark.parametrize("name", WITH_BIAS)
def test_a_twin_loses_small_terms_beside_a_large_bias_as_the_format_does(name):
    def count_distinct_rows():
        torch.manual_seed(0)
        return len(WITH_BIAS[name](torch.linspace(600, 900, 30)).reshape(-1, 30).unique(dim=0))

    assert count_distinct_rows() > 1
    with torch.autocast("cpu"):
        assert count_distinct_rows() == 1
    for index in range(4):
        kernels = Kernels(native_half=False, twin=Twin("bf16", index), forbid_tf32=False)
        try:
            assert count_distinct_rows() == 1
        finally:
            kernels._library._destroy()


@pytest.mark.parametrize("index", range(8))
def test_a_twin_keeps_a_masks_strides_and_its_lowest_number(index):
    mask = torch.full([3, 16], torch.finfo().min)[:, :5].expand(2, 3, 5)
    rounded = Twin("bf16", index).round_added(mask)
    assert rounded.stride() == mask.stride()
    torch.testing.assert_close(rounded, mask, rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    "change",
    [lambda w: w.data.mul_(2), lambda w: w.data.neg_(), lambda w: w.data[3, 5].add_(0.1), lambda w: w.copy_(w.flip(0))],
    ids=["doubled", "negated", "one element", "reordered"],
)
def test_a_twin_rounds_weights_once_until_they_change(change):
    twin, weight = Twin("bf16", 0), torch.nn.Parameter(torch.randn(64, 32), requires_grad=False)
    first = twin.round_operand(weight)
    assert torch.equal(first, twin.round(weight))
    transposed = twin.round_operand(weight.t())
    assert transposed.data_ptr() == first.data_ptr() and torch.equal(transposed, first.t())
    assert torch.equal(twin.round_operand(weight[:8]), twin.round(weight[:8]))
    change(weight)
    assert torch.equal(twin.round_operand(weight), twin.round(weight))


def test_a_twin_keeps_no_more_weights_than_its_budget(monkeypatch):
    monkeypatch.setattr("convcheck.observe.numerics.twins._MAX_CACHED_BYTES", 4 * 150)
    twin, weights = Twin("bf16", 0), [torch.nn.Parameter(torch.randn(10, 10), requires_grad=False) for _ in range(2)]
    first, second = ([twin.round_operand(x) for x in weights] for _ in range(2))
    assert [x.data_ptr() == y.data_ptr() for x, y in zip(first, second, strict=True)] == [True, False]
