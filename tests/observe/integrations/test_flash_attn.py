"""flash-attn needs a GPU, so these tests use a small package with its signatures and its refusal of fp32."""

import pytest
import torch

from convcheck.observe.integrations.flash_attn import with_fp32_path


def refuse(*args):
    raise RuntimeError("this kernel takes only fp16 and bf16")


def padded(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), alibi_slopes=None):
    refuse()


def packed(qkv, cu_seqlens, max_seqlen, dropout_p=0.0, softmax_scale=None, causal=False):
    refuse()


def by_definition(q, k, v, scale, sees):
    """Compute one sequence, a query and a head at a time. `sees` gets a key's distance ahead of the query."""
    result = torch.zeros_like(q)
    for row, head in ((row, head) for row in range(len(q)) for head in range(q.shape[1])):
        seen = [column for column in range(len(k)) if sees(column - (row + len(k) - len(q)))]
        shared = head // (q.shape[1] // k.shape[1])
        result[row, head] = (k[seen, shared] @ q[row, head] * scale).softmax(0) @ v[seen, shared]
    return result


@pytest.mark.parametrize("keys", [3, 5, 7])
@pytest.mark.parametrize(
    ("options", "sees"),
    [
        ({}, lambda ahead: True),
        ({"causal": True}, lambda ahead: ahead <= 0),
        ({"window_size": (2, 1)}, lambda ahead: -2 <= ahead <= 1),
        ({"window_size": (1, 1), "causal": True}, lambda ahead: -1 <= ahead <= 0),
    ],
)
def test_masks_and_shared_heads_follow_flash_attns_documentation(keys, options, sees):
    q, k, v = torch.randn(1, 5, 4, 8), torch.randn(1, keys, 2, 8), torch.randn(1, keys, 2, 8)
    result = with_fp32_path(padded)(q, k, v, 0.0, softmax_scale=0.3, **options)
    torch.testing.assert_close(result[0], by_definition(q[0], k[0], v[0], 0.3, sees))


def test_packed_sequences_do_not_see_each_other():
    qkv = torch.randn(7, 3, 2, 4)
    expected = [by_definition(*x.unbind(1), 0.5, lambda ahead: ahead <= 0) for x in qkv.split([3, 4])]
    result = with_fp32_path(packed)(qkv, torch.tensor([0, 3, 7]), 4, causal=True)
    torch.testing.assert_close(result, torch.cat(expected))


@pytest.mark.parametrize("options", [{"dropout_p": 0.1}, {"alibi_slopes": torch.ones(2)}])
def test_an_option_that_torch_would_compute_differently_is_left_to_fail(options):
    with pytest.raises(RuntimeError, match="only fp16"):
        with_fp32_path(padded)(*torch.randn(3, 1, 4, 2, 8), **options)


INTERFACE = """
import torch
def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    assert q.dtype != torch.float32
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal).transpose(1, 2)
"""
PROGRAM = """
import os, torch
from flash_attn import flash_attn_func
print("deterministic", os.environ.get("FLASH_ATTENTION_DETERMINISTIC"))
model = torch.nn.Linear(8, 24)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.randn(3, 2, 6, 2, 8):
    with torch.autocast("cpu", torch.bfloat16):
        flash_attn_func(*model(x).chunk(3, -1), causal=True).float().square().mean().backward()
    optimizer.step()
"""


def test_a_program_that_imports_flash_attn_gets_an_fp32_reference(lab, tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("from flash_attn.flash_attn_interface import flash_attn_func")
    (tmp_path / "flash_attn/flash_attn_interface.py").write_text(INTERFACE)
    (tmp_path / "train.py").write_text(PROGRAM)
    jobs = lab.jobs(
        steps=2,
        cwd=str(tmp_path),
        reference={"command": "python train.py", "force_fp32": True},
        cases=[{"name": "case", "command": "python train.py"}],
    )
    reference, case = jobs.reference(), jobs.run(jobs.suite.cases[0])
    assert [list(x.ranks[0].records[1].compute) for x in (reference, case)] == [["float32"], ["bfloat16"]]
    assert reference.ranks[0].records[1].loss == pytest.approx(case.ranks[0].records[1].loss, rel=0.02)
    assert "deterministic 1" in (case.folder / "rank0.log").read_text()
