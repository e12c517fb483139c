"""Every tensor-core operator that torch has is intercepted, or left out here with a reason."""

import re

import pytest
import torch
from torch.nn import functional

from convcheck.observe.numerics.kernels import Kernels
from convcheck.observe.numerics.operators import OPERATORS, tensor_core_operators
from convcheck.observe.numerics.twins import Twin

aten = torch.ops.aten
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
WORDS = {"mm", "bmm", "addmm", "addbmm", "baddbmm", "sspaddmm", "hspmm", "mv", "addmv", "addr", "dot", "vdot", "gemm"}
WORDS |= {"matmul", "linear", "trilinear", "attention", "attn", "transformer", "rnn", "lstm", "gru"}

LEFT_OUT = {
    "reached through `convolution`": r"(cudnn|miopen|mkldnn|_nnpack)_.*conv.*|_?(slow_)?conv_?(2d|3d|de|di|tr).*",
    "reached through an intercepted matmul": r"conv_tbc|_trilinear|linear|(linear|matmul)_backward|_compute_linear.*",
    "for another vendor's device": r".*mps.*|miopen_rnn.*|.*_overrideable.*",
    "no tensor core runs it": r"v?dot|addr|_thnn_fused_(lstm|gru)_cell.*",
    "multiplies nothing": r"_cudnn_rnn_flatten_weight|_cslt_sparse_mm_search",
    "only for inference": r"_native_multi_head_attention|_transformer_encoder_layer_fwd|_triton_.*",
    "only for decoding": r"_flash_attention_forward_no_dropout_inplace",
    "integer weights": r"_int_mm|_weight_int\dpack_mm.*|_dyn_quant_matmul_4bit|_mixed_dtypes_linear|quantized_.*",
    "sparse or opaque layouts": r".*sparse.*|hspmm|sspaddmm|mkldnn_linear.*",
}


def candidates():
    """By their names, and by what torch's own counter of FLOPs knows. Composite ones never reach a kernel."""
    from torch.utils.flop_counter import flop_registry

    counted = {packet.__name__ for packet in flop_registry if isinstance(packet, torch._ops.OpOverloadPacket)}
    for full in torch._C._dispatch_get_all_op_names():
        name = full.removeprefix("aten::").partition(".")[0]
        words = set(name.split("_"))
        named = words & WORDS or any(re.fullmatch(r"conv(olution|\dd)?", word) for word in words)
        if (
            full.startswith("aten::")
            and (named or name in counted)
            and not has_kernel(full, "CompositeImplicitAutograd")
        ):
            yield full, name


def test_each_is_handled_or_left_out_on_purpose():
    handled = {overload.name() for overload, _, _ in tensor_core_operators()}
    left_out = re.compile("|".join(LEFT_OUT.values()))
    missing = []
    for full, name in candidates():
        calls_plain = full.endswith(".out") and f"aten::{name}" in handled and not has_kernel(full, "CUDA")
        if full not in handled and not calls_plain and not left_out.fullmatch(name.removesuffix("_")):
            missing.append(full)
    assert missing == []
    assert [name for name in OPERATORS if left_out.fullmatch(name)] == []
    assert len(handled) > 50


def test_each_position_in_the_table_is_a_tensor_of_the_schema():
    for overload, _, operator in tensor_core_operators():
        types = [str(argument.type) for argument in overload._schema.arguments]
        assert all("Tensor" in types[at] for at in operator.operands), overload
        assert all("Tensor" in str(overload._schema.returns[at].type) for at in operator.results), overload


def half(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def fp8(rows, columns):
    return half(rows, columns).to(torch.float8_e4m3fn)


def attend():
    query = half(2, 3, 5, 8).requires_grad_()
    output = functional.scaled_dot_product_attention(query, half(2, 3, 7, 8), half(2, 3, 7, 8))
    return torch.autograd.grad(output.sum(), query)[0]


ONE, GROUPS = torch.tensor(1.0), torch.tensor([8, 16], dtype=torch.int32)
CALLS = {
    "in place": (lambda: half(4, 6).addmm_(half(4, 5), half(5, 6)), 120),
    "out": (lambda: torch.bmm(half(2, 4, 5), half(2, 5, 6), out=half(0)), 240),
    "summed over a batch": (lambda: torch.addbmm(half(4, 6), half(3, 4, 5), half(3, 5, 6)), 360),
    "one kernel that calls another": (lambda: torch.mv(half(4, 5), half(5)), 20),
    "with an activation": (lambda: torch._addmm_activation(half(6), half(4, 5), half(5, 6)), 120),
    "grouped": (lambda: torch._grouped_mm(half(16, 8), half(2, 8, 24), GROUPS), 16 * 8 * 24),
    "grouped along the sum": (lambda: torch._grouped_mm(half(8, 16), half(16, 24), GROUPS), 16 * 8 * 24),
    "transposed": (lambda: functional.conv_transpose1d(half(1, 2, 5), half(2, 3, 4), stride=2), 2 * 5 * 3 * 4),
    "attention and its backward": (attend, 6 * 2 * 3 * 5 * 7 * 8),
    "fp8": (lambda: torch._scaled_mm(fp8(16, 32), fp8(48, 32).T, ONE, ONE, out_dtype=torch.bfloat16), 16 * 32 * 48),
}


@pytest.mark.parametrize("twin", [None, Twin("fp16", 0)], ids=["plain", "twin"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_counted_once_and_gives_torchs_result(name, twin):
    call, multiply_adds = CALLS[name]
    expected, seen = call(), []
    kernels = Kernels(native_half=False, twin=twin, forbid_tf32=False)
    kernels.on_work = lambda dtype, work: seen.append((dtype, work))
    try:
        result = call()
    finally:
        kernels._library._destroy()
    assert {dtype for dtype, _ in seen} == {"float8_e4m3fn" if name == "fp8" else "bfloat16"}
    assert sum(work for _, work in seen) == multiply_adds
    torch.testing.assert_close(result, expected, atol=0.06, rtol=0.03)
