"""Matmuls that bypass torch's kernels are not counted as fp32. numpy stands in for Triton."""

import contextlib
from pathlib import Path

import pytest

from convcheck.api.first_look import Program
from convcheck.api.init import draft
from convcheck.core.errors import RefreshRefused
from convcheck.judge.progress import Progress

OWN_KERNEL = """
import runpy, sys, torch
class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return product(x, w.T)
    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return product(g, w), product(g.T, x)
class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ones):
        return x * ones
    @staticmethod
    def backward(ctx, g):
        return g * 1, g * 0
def product(a, b):
    return torch.from_numpy(a.detach().float().numpy() @ b.detach().float().numpy()).to(a.dtype)
def forward(self, x):
    if "gated" in sys.argv:
        y = torch.nn.functional.linear(x, self.weight, self.bias)
        return Gate.apply(y, y * 0 + 1)
    if self.out_features == 4:
        return torch.nn.functional.linear(x, self.weight, self.bias)
    return Matmul.apply(x.bfloat16(), self.weight.bfloat16()).float() + self.bias
torch.nn.Linear.forward = forward
runpy.run_path("mlp.py")
"""


def judged(lab, words):
    (lab.programs / "own_kernel.py").write_text(OWN_KERNEL)
    return lab.judge(f"python own_kernel.py {words}", precision="bf16")


def test_a_kernel_of_the_programs_own_is_named_and_not_checked(lab):
    result = judged(lab, "")
    assert (result.outcome, result.ran_as) == ("passed", "100% fp32 of what was seen"), result.findings
    assert [x.reason for x in result.not_checked] == ["convcheck cannot see inside Matmul on bf16 tensors"]


def test_an_elementwise_function_of_its_own_excuses_nothing(lab):
    result = judged(lab, "gated")
    assert (result.cause, result.ran_as) == ("precision-not-applied", "100% fp32")


def test_init_declares_the_precision_of_its_tensors_and_a_refresh_refuses_it_unforced(lab):
    (lab.programs / "own_kernel.py").write_text(OWN_KERNEL)
    with contextlib.chdir(lab.programs):
        program = Program(["python", "own_kernel.py"])
        drafted = draft(program, Path("convcheck.yaml"), 3, [], lab.machine, lab.folder / "init", Progress())
    unseen = "100% fp32, and convcheck cannot see inside Matmul on bf16 tensors"
    assert [x in drafted.suite for x in ("precision: bf16", unseen, "force_fp32: true")] == [True] * 3
    with pytest.raises(RefreshRefused, match=f"not really fp32: it ran as {unseen}"):
        lab.baseline("python own_kernel.py")
