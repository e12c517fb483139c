import math

import pytest
import torch
import torch.nn.functional as F
from made_up import evidence, healthy, origin, rerun, the_finding
from made_up_shadows import deviation, place
from torch._subclasses import FakeTensorMode

from convcheck.judge.checks.cuda_autocast import FP32_ONLY_ON_CUDA
from convcheck.judge.checks.nonfinite import check_non_finite
from convcheck.judge.checks.rounding import check_precision_loss
from convcheck.judge.evidence import Purpose
from convcheck.trace.events import FORCED_AMP


@pytest.mark.parametrize(
    ("device", "error", "rounded", "mentions_cuda"),
    [
        ("cpu", 0.2, place(operator="aten.logsumexp"), True),
        ("cpu", math.inf, place(operator="aten.pow", phase="evaluation"), True),
        ("cuda", 0.2, place(operator="aten.logsumexp"), False),
        ("cpu", 0.2, place(operator="aten.mul"), False),
        ("cpu", 0.2, place(operator="aten.exp_"), False),  # autocast leaves in-place operators alone
        ("cpu", 0.2, place(operator="aten.sum", phase="backward"), False),
    ],
)
def test_a_rounding_error_says_if_cudas_autocast_would_avoid_it(device, error, rounded, mentions_cuda):
    run = healthy("bf16").with_probes(deviation(error, rounded=rounded, phase=rounded.phase))
    run.environment["device"] = device
    assert ("CUDA" in the_finding(check_precision_loss(evidence(run))).seen) == mentions_cuda


def test_forced_autocast_already_is_cudas():
    run = healthy("bf16").with_probes(deviation(0.2, rounded=place(operator="aten.logsumexp")))
    run.environment["device"], run.records[-1].notes[FORCED_AMP] = "cpu", "bf16"
    assert "CUDA" not in the_finding(check_precision_loss(evidence(run))).seen


@pytest.mark.parametrize(("dtype", "mentions_cuda"), [("float16", True), ("float32", False)])
def test_an_overflow_says_if_cudas_autocast_would_avoid_it(dtype, mentions_cuda):
    run = healthy("fp16").multiply("loss", math.inf, since=7, until=7)
    traced = rerun(Purpose.PROBES, healthy().with_probes(origin(7, operator="aten.exp", dtype=dtype)))
    assert ("CUDA" in the_finding(check_non_finite(evidence(run, reruns=[traced]))).seen) == mentions_cuda


CALLS = {
    "pow": lambda x: x**2,
    "softplus": F.softplus,
    "linalg_vector_norm": torch.linalg.vector_norm,
    "native_group_norm": lambda x: F.group_norm(x, 1),
    "native_layer_norm": lambda x: F.layer_norm(x, [2]),
}


def result_dtype(operator, device):
    x = torch.ones(2, 2, dtype=torch.bfloat16, device=device)
    dim = [1] if operator.endswith(("softmax", "sumexp", "cumsum", "cumprod")) else []
    torch.set_autocast_enabled(device, True)  # torch.autocast would disable itself where there is no GPU
    try:
        return (CALLS.get(operator) or getattr(torch, operator.lstrip("_")))(x, *dim).dtype
    finally:
        torch.set_autocast_enabled(device, False)


def test_the_list_agrees_with_torchs_autocast():
    with FakeTensorMode():  # a fake CUDA tensor goes through CUDA's autocast, and needs no GPU
        dtypes = {name: (result_dtype(name, "cpu"), result_dtype(name, "cuda")) for name in FP32_ONLY_ON_CUDA}
    assert dtypes == dict.fromkeys(FP32_ONLY_ON_CUDA, (torch.bfloat16, torch.float32))
