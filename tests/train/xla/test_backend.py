"""The back end as a user meets it, through torch.compile."""

import copy
import math
import re
import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torchvision.models.resnet import BasicBlock

from convcheck.trace import calls
from convcheck.train import xla

pytest.importorskip("jax")

CPU = torch.device("cpu")


def compiled(model, **options):
    return torch.compile(model, backend=xla.backend(CPU, **options), dynamic=False)


def small_resnet():
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, 2, bias=False), nn.BatchNorm2d(8))
    stem = [nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, BasicBlock(4, 8, 2, shortcut), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(11, 8), nn.Embedding(6, 8)
        self.norm, self.qkv, self.mix = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens, targets):
        x = self.tokens(tokens) + self.places(torch.arange(6))
        q, k, v = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        ones = torch.ones(6, 6, dtype=torch.bool)
        by_hand = (q @ k.mT / 2).masked_fill(ones.triu(1), -math.inf).softmax(-1) @ v
        fused = F.scaled_dot_product_attention(q, k, v, attn_mask=ones.tril())
        x = x + F.gelu(self.mix((by_hand + fused).transpose(1, 2).flatten(2)))
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten(), ignore_index=0)


def train(model, run, *inputs):
    """Two steps, each of two micro-batches: gradients and weights are both written in place after XLA has seen them."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(2):
            run(*inputs).square().mean().backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        return run(*inputs), model.state_dict(), [p.grad for p in model.parameters()]


def assert_trains_as_eager(model, *inputs, wrap=lambda model: model):
    twin = copy.deepcopy(model)
    obtained, expected = train(twin, compiled(wrap(twin)), *inputs), train(model, model, *inputs)
    torch.testing.assert_close(obtained, expected, rtol=1e-12, atol=1e-12)


def gradient(model):
    return torch.cat([p.grad.flatten().double() for p in model.parameters()])


class Reports:
    def __init__(self):
        self.work, self.facts = Counter(), {}

    def log_compute(self, dtype, multiply_adds):
        self.work[dtype] += multiply_adds

    def note(self, facts):
        self.facts |= facts


@pytest.fixture
def reports(monkeypatch):
    monkeypatch.setattr(calls, "_listener", Reports())
    return calls._listener


@pytest.mark.slow
def test_resnet_trains_as_eager_in_channels_last():
    model = small_resnet().double().to(memory_format=torch.channels_last)
    assert_trains_as_eager(model, torch.randn(4, 3, 8, 8).double().to(memory_format=torch.channels_last))


@pytest.mark.slow
def test_transformer_trains_as_eager():
    assert_trains_as_eager(Transformer().double(), torch.randint(11, (3, 6)), torch.randint(4, (3, 6)))


@pytest.mark.slow
def test_ddp_trains_as_eager(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.SiLU(), nn.Linear(4, 2)).double()
        assert_trains_as_eager(model, torch.randn(5, 3).double(), wrap=nn.parallel.DistributedDataParallel)
    finally:
        dist.destroy_process_group()


def test_pointwise_gradients():
    def function(x):
        parts = [x.abs().log(), x.exp(), x.sigmoid(), x.tanh(), x.clamp(-0.5, 0.5), torch.where(x > 0, x, 1 - x)]
        parts += [F.leaky_relu(x), F.softplus(x), F.relu6(x), x.abs().sqrt(), x**3, x * torch.tensor([0.5, 1.0, 2.0])]
        return torch.stack(parts).sum() + F.mse_loss(x[0], x[1]) + x.std()

    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    obtained, expected = (torch.autograd.grad(run(x), x) for run in (compiled(function), function))
    torch.testing.assert_close(obtained, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("level", "dtype"), [("O1", torch.float16), ("O1", torch.bfloat16), ("O2", torch.float16), ("O3", torch.float16)]
)
def test_precision_levels(level, dtype, reports):
    exact = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 5))
    model, x, y = copy.deepcopy(exact), torch.randn(8, 3, 4, 4), torch.randint(5, (8,))
    F.cross_entropy(exact(x), y).backward()
    if level != "O1":
        model, x = model.to(dtype), x.to(dtype)
    if level == "O2":
        model[1].float()
    run = compiled(model)

    def backward(scale):
        model.zero_grad()
        with torch.autocast("cpu", dtype, enabled=level == "O1"):
            logits = run(x)
        assert logits.dtype == dtype
        (F.cross_entropy(logits.float(), y) * scale).backward()
        return gradient(model) / scale

    error = (backward(128) - gradient(exact)).norm() / gradient(exact).norm()
    assert 0.05 < error / torch.finfo(dtype).eps < 3
    torch.testing.assert_close(model[1].running_var.float(), exact[1].running_var, rtol=2e-3, atol=0)
    conv, linear = 8 * 16 * 27, 8 * 16 * 5
    assert reports.work == {str(dtype).removeprefix("torch."): 2 * conv + 3 * linear}
    if dtype == torch.float16:
        assert not backward(2.0**24).isfinite().all()
        assert not backward(2.0**-30).any()


@pytest.mark.slow
def test_transformer_under_autocast(reports):
    exact, inputs = Transformer(), (torch.randint(11, (3, 6)), torch.randint(11, (3, 6)))
    model = copy.deepcopy(exact)
    exact(*inputs).backward()
    with torch.autocast("cpu", torch.float16):
        loss = compiled(model)(*inputs)
    loss.backward()
    assert (gradient(model) - gradient(exact)).norm() < 0.01 * gradient(exact).norm()
    assert set(reports.work) == {"float16"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_rounds_overflows_and_underflows_inside_a_graph(dtype):
    def function(x):
        half = x.to(dtype)
        return [y.float() for y in (half, half * 4 / 4, half / 4 * 4, half + 1 - 1, half * 2.0**17, half.relu())]

    x = torch.tensor([1 + 2**-12, 0.1, 3e4, 7e4, 2**-24, 2**-20, 1e-9, -math.inf, math.nan])
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=0, atol=0, equal_nan=True)


def test_half_products_accumulate_in_fp32_and_then_round():
    def function(a, b):
        return (a @ b.T).float().flatten(), F.conv2d(a[..., None, None], b[..., None, None]).float().flatten()

    a = torch.tensor([[1.0], [100.0]]).expand(2, 4097).half()
    for result in compiled(function)(a, torch.ones(1, 4097).half()):
        assert result.tolist() == [4096, math.inf]  # a sum kept in fp16 would stall at 2048


def test_results_share_memory_only_where_eager_does():
    def function(x):
        y = x.t() * 2
        return x.clone(), x.clone(), y, y[1:, 1]

    x = torch.randn(2, 3, requires_grad=True)
    before = x.detach().clone()
    obtained, expected = compiled(function)(x), function(x)
    for results in (obtained, expected):
        results[0].add_(1)
        results[2].add_(1)
    torch.testing.assert_close(obtained, expected, check_stride=True)
    assert torch.equal(x, before)


def test_compilations_are_noted(reports):
    loss = compiled(lambda x: x.sin().sum())(torch.ones(2, requires_grad=True))
    after_forward = reports.facts["xla_graphs"]
    loss.backward()
    assert reports.facts == {"xla_platform": "cpu", "xla_graphs": after_forward + 1}


def test_missing_lowerings_of_both_graphs_are_named_at_the_first_forward():
    with pytest.raises(BackendCompilerFailed) as raised:
        compiled(lambda x: x.lgamma().atan())(torch.ones(2, requires_grad=True))
    assert isinstance(raised.value.inner_exception, xla.NotLowered)
    assert re.findall(r"aten\.(\w+)", str(raised.value.inner_exception)) == ["atan", "digamma", "lgamma"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: F.dropout(x), "No XLA lowering for"),
        (lambda x: F.conv_transpose1d(x, x), "transposed=True"),
    ],
)
def test_refusals_without_gradients(function, words):
    with pytest.raises(BackendCompilerFailed, match=words) as raised:
        compiled(function)(torch.ones(2, 2, 2))
    assert isinstance(raised.value.inner_exception, xla.NotLowered)


def test_dynamic_shapes_are_refused():
    with pytest.raises(BackendCompilerFailed, match="dynamic=False"):
        torch.compile(lambda x: x + 1, backend=xla.backend(CPU), dynamic=True)(torch.ones(3))


def test_overrides_replace_lowerings_and_decompositions():
    overrides = {torch.ops.aten.relu.default: lambda x: x, torch.ops.aten.gelu.default: lambda x: 2 * x}
    assert compiled(lambda x: F.gelu(x.relu()), lowerings=overrides)(torch.tensor(-1.0)) == -2
    with pytest.raises(TypeError, match="overload"):
        xla.backend(CPU, {torch.ops.aten.relu: lambda x: x})


def test_unknown_device_is_refused():
    with pytest.raises(xla.XlaUnavailable, match="cpu or cuda, not on meta"):
        xla.backend(torch.device("meta"))


def test_jax_is_imported_late_and_a_missing_platform_is_explained(lab):
    (lab.programs / "xla_on_cuda.py").write_text(
        "import sys, torch; from convcheck.train import xla; assert 'jax' not in sys.modules;"
        "xla.backend(torch.device('cuda', 0))"
    )
    log = (lab.watch("python xla_on_cuda.py").folder / "rank0.log").read_text()  # the lab hides every GPU
    assert "XlaUnavailable" in log and "has no cuda platform" in log
