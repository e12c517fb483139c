"""Each lowering against torch's own kernel in fp64. All the samples are compiled as one graph."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

pytest.importorskip("jax")

from convcheck.train.xla.executable import Executable
from convcheck.train.xla.lowerings import LOWERINGS
from convcheck.train.xla.runtime import start

aten = torch.ops.aten
CPU = torch.device("cpu")
F64 = {"dtype": torch.float64}
GENERATOR = torch.Generator().manual_seed(0)
CASES = []


def rand(*shape):
    return torch.randn(shape, generator=GENERATOR, **F64)


def case(names, *args, **kwargs):
    for name in names.split():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        CASES.append((op, args, kwargs))


X, Y = rand(3, 4), rand(3, 4)
ODD = torch.tensor([-math.inf, -2.5, -0.5, 0, 0.5, 1, 3.7, math.inf, math.nan], **F64)
INTEGERS = torch.tensor([-7, 7, 2**40 + 1])

case("abs ceil cos erf exp expm1 floor log log1p neg reciprocal relu round rsqrt sigmoid sin sqrt tanh", ODD)
case("isinf isnan sign", ODD)
case("add.Tensor sub.Tensor", X, rand(4), alpha=0.3)
case("add.Scalar sub.Scalar mul.Scalar div.Scalar remainder.Scalar pow.Tensor_Scalar", X.abs(), 0.7)
case("add.Tensor mul.Tensor pow.Tensor_Scalar", torch.tensor([-7, 2**30 + 1]), 2)
case("mul.Tensor div.Tensor remainder.Tensor pow.Tensor_Tensor", X, Y)
case("pow.Scalar", 2.5, X)
case("maximum minimum", ODD, ODD.flip(0))
for mode in ("floor", "trunc", None):
    case("div.Tensor_mode", X, Y, rounding_mode=mode)
    case("div.Tensor_mode", INTEGERS, torch.tensor(2), rounding_mode=mode)
case("clamp", ODD, -1, 2)
case("clamp", ODD, None, 2)
case("clamp.Tensor", X, Y)
case("eq.Scalar ne.Scalar ge.Scalar gt.Scalar le.Scalar lt.Scalar", ODD, 0.5)
case("eq.Tensor ne.Tensor ge.Tensor gt.Tensor le.Tensor lt.Tensor", ODD[:, None], ODD)
case("bitwise_and.Tensor bitwise_or.Tensor logical_and logical_or", X > 0, Y > 0)
case("bitwise_not logical_not any", X > 0)
case("where.self", X > 0, X, rand())

case("amax amin mean.dim sum.dim_IntList", X, [-1], True)
case("amax amin sum.dim_IntList", X, [])
case("amax", torch.stack([ODD, ODD.nan_to_num()]), [1])
case("sum.dim_IntList", X > 0, [0])
case("sum.dim_IntList", rand(), [0])
case("any.dim", X > 1, 1)
case("any.dims", X > 1, [0], True)
case("argmax max mean", X)
case("argmax cumsum max.dim", X, 1)
case("var.correction var_mean.correction", X, [1], correction=0, keepdim=True)
case("var.correction", X)

case("alias clone lift_fresh_copy", X.t())
case("_to_copy", X * 3, dtype=torch.int64)
case("_to_copy", X, dtype=torch.bool)
case("arange.start_step", 7, -2, -2)
case("arange.start_step", 0, 1, 0.3, **F64)
case("cat", [X, rand(0), Y], -1)
case("constant_pad_nd", X, [1, -1, 0, 2], 0.1)
case("copy", X, rand(4))
case("empty.memory_format", [0, 3], **F64)
case("expand", rand(3, 1), [2, -1, 4])
case("flip", X, [-1])
case("full", [2, 3], 0.1, **F64)
case("full_like", X, -math.inf)
case("permute", rand(2, 3, 4), [-1, 0, 1])
case("repeat", X, [2, 1, 2])
case("scalar_tensor", 0.1, **F64)
case("split_with_sizes", X, [1, 3], -1)
case("squeeze.dims", rand(1, 3, 1), [1, -1])
case("unsqueeze", X, -1)
case("view", X, [2, -1])

ROWS, PLACES = torch.tensor([2, 0, 2]), torch.tensor([[3, 0], [1, 2]])
case("embedding", rand(4, 3), PLACES, 0)
case("gather", X, 1, PLACES)
case("index.Tensor", X, [None, PLACES - 2])
case("index_put _unsafe_index_put", X, [ROWS], Y, True)
case("index_put", X, [None, ROWS[:2]], rand())
case("index_select", X, -1, ROWS)
case("scatter.src", X, 1, PLACES, Y)
case("scatter.value", X, -1, PLACES, 0.1)
case("scatter_add", X, 1, PLACES // 2, Y)
case("select.int", X, 1, -1)
case("select_scatter", X, rand(3), 1, -1)
case("slice.Tensor", X, -1, 1, 2**63 - 1, 2)
case("slice_scatter", X, rand(3, 2), 1, 1, 2**63 - 1, 2)

case("mm", X, Y.t())
case("bmm", rand(2, 3, 4), rand(2, 4, 5))
case("addmm", rand(3), X, Y.t(), beta=0.5, alpha=2)
case("addmm", ODD[-3:], X, Y.t(), beta=0)

MASK = rand(5, 5).index_fill(0, torch.tensor(1), -math.inf)
for heads, causal, options in [(4, True, {}), (2, False, {"attn_mask": MASK, "scale": 0.3})]:
    qkv = rand(2, 4, 5, 3), rand(2, heads, 5, 3), rand(2, heads, 5, 3)
    saved = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, causal, **options)
    case("_scaled_dot_product_flash_attention_for_cpu", *qkv, 0.0, causal, **options)
    case("_scaled_dot_product_flash_attention_for_cpu_backward", rand(2, 4, 5, 3), *qkv, *saved, 0.0, causal, **options)

IMAGES = rand(2, 4, 7, 6)
for x, weight, stride, padding, dilation, groups in [
    (IMAGES, rand(3, 4, 3, 2), [2, 1], [1, 2], [1, 2], 1),
    (IMAGES.to(memory_format=torch.channels_last), rand(3, 4, 1, 1), [2], [0], [1], 1),
    (IMAGES, rand(6, 2, 3, 3), [2, 2], [1, 1], [1, 1], 2),
    (rand(2, 4, 1, 2), rand(3, 4, 3, 3), [2, 2], [1, 1], [1, 1], 1),  # most taps meet only padding
    (rand(2, 4, 9), rand(3, 4, 3), [3], [1], [1], 1),
]:
    window = stride, padding, dilation, False, [0] * len(stride), groups
    case("convolution", x, weight, rand(len(weight)), *window)
    grad = rand(*aten.convolution(x, weight, None, *window).shape)
    case("convolution_backward", grad, x, weight, [len(weight)], *window, [True] * 3)

for x, *window in [
    (IMAGES.relu(), [3, 3], [2, 2], [1, 1], [1, 1], False),  # ties
    (IMAGES.masked_fill(IMAGES > 1, math.nan), [2, 3], [], [1, 0], [2, 1], True),
    (torch.full((1, 4, 4), -math.inf, **F64), [3], [2], [1], [1], False),
]:
    pooled, indices = aten.max_pool2d_with_indices(x, *window)
    case("max_pool2d_with_indices", x, *window)
    case("max_pool2d_with_indices_backward", rand(*pooled.shape), x, *window, indices)
case("_adaptive_avg_pool2d", IMAGES.masked_fill(IMAGES > 2, math.inf), [3, 4])
case("_adaptive_avg_pool2d_backward", rand(2, 4, 3, 4), IMAGES)

AFFINE, RUNNING = (rand(4), rand(4)), (rand(4), rand(4).exp())
SAVED = aten._native_batch_norm_legit.no_stats(IMAGES, None, None, True, 0.1, 1e-5)[1:]
case("_native_batch_norm_legit.no_stats", X, None, None, True, 0.1, 1e-5)
case("_native_batch_norm_legit_no_training", IMAGES, *AFFINE, *RUNNING, 0.1, 1e-5)
for training in (True, False):
    case("_native_batch_norm_legit_functional", IMAGES, *AFFINE, *RUNNING, training, 0.1, 1e-5)
    case(
        "native_batch_norm_backward", rand(2, 4, 7, 6), IMAGES, AFFINE[0], *RUNNING, *SAVED, training, 1e-5, [True] * 3
    )


def test_every_lowering_has_a_case():
    assert {str(op) for op in LOWERINGS} == {str(op) for op, _, _ in CASES}


def test_every_lowering_agrees_with_eager():
    leaves, layout = tree_flatten([(args, kwargs) for _, args, kwargs in CASES])
    tensors = [leaf.clone() for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def call_all(*tensors):
        given = iter(tensors)
        arguments = tree_unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in leaves], layout)
        # A result that is a view would be rebuilt in torch, and never reach its lowering.
        return [
            [result.clone() for result in tree_leaves(op(*args, **kwargs))]
            for (op, _, _), (args, kwargs) in zip(CASES, arguments, strict=True)
        ]

    ran = set()

    def recording(op):
        return lambda *args, **kwargs: ran.add(op) or LOWERINGS[op](*args, **kwargs)

    graph = make_fx(lambda *tensors: tree_leaves(call_all(*tensors)), tracing_mode="fake")(*tensors)
    results = iter(Executable(graph, {op: recording(op) for op in LOWERINGS}, CPU, start(CPU))(list(tensors)))
    assert ran == set(LOWERINGS)

    mismatches = []
    for number, ((op, _, _), expected) in enumerate(zip(CASES, call_all(*tensors), strict=True)):
        obtained = [next(results) for _ in expected]
        if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
            expected[1] = expected[1].to(obtained[1].dtype)  # torch 2.11 traces logsumexp, unused by XLA, as fp32
        try:
            torch.testing.assert_close(obtained, expected, rtol=1e-12, atol=1e-12, equal_nan=True)
        except AssertionError as error:
            mismatches.append(f"Case {number}, {op}: {error}")
    assert not mismatches, "\n".join(mismatches)


def test_the_backward_of_max_pooling_has_no_scatter():
    """On a GPU, deterministic XLA runs a scatter-add one element at a time."""
    import jax

    backward, x = LOWERINGS[aten.max_pool2d_with_indices_backward.default], jax.numpy.ones((2, 3, 8, 8))
    pooled, window = x[..., :4, :4], ([3], [2], [1], [1], False)
    assert "scatter" not in str(jax.make_jaxpr(lambda: backward(pooled, x, *window, pooled.astype(int)))())
