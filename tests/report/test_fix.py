import copy
import pickle
import sys
import types
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML
from torch import nn

from convcheck.core.findings import found
from convcheck.core.results import CaseResult, Fix, KeptPlace, Results, SuiteResult
from convcheck.report import html, junit, markdown, text
from convcheck.report.fix import describe_fix, edit_lines, edit_modules, write_definitions
from convcheck.report.stored import Stored

PLACES = [KeptPlace("*.block.*.mlp.wo"), KeptPlace("train.py:3", ["    y = (x < 1).half()"])]
FIX = Fix("proven", [found("non-finite", 1, None, "Seen.", None)], PLACES, ran_as=["100% fp16", "81% fp16"])
CASE = CaseResult("case", "passed", precision="fp16", keep_fp32=[x.place for x in PLACES], fix=FIX)


def test_every_report_has_the_fix_with_its_line_as_text(tmp_path):
    results = Results([SuiteResult("suite", "suite.yaml", [CASE])])
    assert "y = (x < 1).half()" in markdown.summary(results)
    for page in (junit.render(results, Path()).decode(), html.render(results, Stored(tmp_path))):
        assert "y = (x &lt; 1).half()" in page and "81% fp16" in page


def test_a_proof_does_not_read_as_a_pass_of_the_program_as_it_stands():
    results = Results([SuiteResult("suite", "suite.yaml", [CASE])])
    assert not text.describe_case("suite", CASE).startswith("PASSED")
    assert all("with the fix" in x.lower() for x in (text.headline(CASE), text.conclude(CASE)))
    assert text.tally(results) == "1 passed with a fix"


def test_no_edit_moves_the_lines_of_a_later_one():
    places = [KeptPlace(x, block=x, block_lines=["y = x"]) for x in ("a.py:9", "a.py:10-12")]
    lines = describe_fix(replace(CASE, fix=replace(FIX, places=places)))
    steps = [x.split()[1] for x in lines if x.startswith(("Replace", "Add"))]
    assert steps == ["a.py:10-12", "a.py:9", "this"]


def test_the_key_is_valid_yaml_and_transformers_gets_its_names():
    lines = describe_fix(replace(CASE, fix=replace(FIX, is_transformers=True)))
    assert YAML().load(lines[-1]) == {"keep_fp32": CASE.keep_fp32}
    assert '  _keep_in_fp32_modules = ["mlp.wo"]' in lines
    in_bf16 = replace(CASE, precision="bf16", fix=replace(FIX, is_transformers=True))
    assert '  _keep_in_fp32_modules_strict = ["mlp.wo"]' in describe_fix(in_bf16)
    assert not any("_keep_in_fp32_modules" in line for line in describe_fix(CASE))


def paste(modules, edit, monkeypatch, **names):
    """Run the edit in a module that can be imported, as a pickled model needs."""
    script = types.ModuleType("script")
    monkeypatch.setitem(sys.modules, "script", script)
    vars(script).update(names, torch=torch)
    exec(f"{write_definitions(modules)}\n{edit}", vars(script))
    return script


@pytest.mark.parametrize(("place", "kept"), [("*.1", [False, True] * 2), ("1", [False, False, True, True])])
def test_the_edit_for_modules_runs_only_those_in_fp32(monkeypatch, place, kept):
    model = nn.ModuleList(nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]) for _ in range(2))
    paste([place], edit_modules([place]), monkeypatch, model=model)
    with torch.autocast("cpu", torch.bfloat16):
        assert [x(torch.ones(1, 2).bfloat16()).dtype == torch.float32 for block in model for x in block] == kept


def test_an_edited_module_sees_fp32_inputs(monkeypatch):
    class ReadsDtype(nn.Module):
        def forward(self, x):
            return x.dtype

    model = nn.Sequential(ReadsDtype())
    paste(["0"], edit_modules(["0"]), monkeypatch, model=model)
    assert model(torch.ones(1).half()) == torch.float32


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_edited_model_has_its_own_weights(monkeypatch, duplicate):
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 2)
    paste(["0"], edit_modules(["0"]), monkeypatch, model=model)
    expected, average = model(x), duplicate(model)
    nn.init.constant_(model[0].bias, 50)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(average(x), expected)


@pytest.mark.parametrize(
    ("line", "by_hand"),
    [
        ("y = torch.einsum('ij,kj->ik', [h, h])", "y = torch.einsum('ij,kj->ik', h.float(), h.float())"),
        ("y = t.to(h.dtype)[:, None] * t.half()", "y = t[:, None] * t"),
        ("y = torch.cumsum(h, 0, dtype=torch.float16).sin()", "y = h.float().cumsum(0).sin()"),
        ("y = h * 1; y += t", "y = h.float() + t"),
        ("h[:, :1].mul_(2); h[0] = 1; y = h", "y = h.clone(); y[:, :1] *= 2; y[0] = 1"),
    ],
)
def test_the_edit_for_a_line_computes_what_casts_by_hand_do(monkeypatch, line, by_hand):
    expected = {"torch": torch, "t": torch.tensor([1000.1, 0.3]), "h": torch.tensor([[300.0, 0.7], [0.1, 400]]).half()}
    exec(by_hand, expected)
    edit = "\n".join(edit_lines([f"        {line}"]))
    with torch.autocast("cpu", torch.float16):
        y = paste([], edit, monkeypatch, t=expected["t"], h=expected["h"]).y
    assert y.dtype == expected["y"].dtype and torch.equal(y, expected["y"])
