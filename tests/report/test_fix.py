from dataclasses import replace
from pathlib import Path

import torch
from ruamel.yaml import YAML
from torch import nn

from convcheck.core.findings import found
from convcheck.core.results import CaseResult, Fix, KeptPlace, Results, SuiteResult
from convcheck.report import html, junit, markdown
from convcheck.report.fix import describe_fix, edit_lines, edit_modules
from convcheck.report.stored import Stored

PLACES = [KeptPlace("*.block.*.mlp.wo"), KeptPlace("train.py:3", ["    y = (x < 1).half()"])]
FIX = Fix("proven", [found("non-finite", 1, None, "Seen.", None)], PLACES, ran_as=["100% fp16", "81% fp16"])
CASE = CaseResult("case", "passed", precision="fp16", keep_fp32=[x.place for x in PLACES], fix=FIX)


def test_every_report_has_the_fix_with_its_line_as_text(tmp_path):
    results = Results([SuiteResult("suite", "suite.yaml", [CASE])])
    assert "y = (x < 1).half()" in markdown.summary(results)
    for page in (junit.render(results, Path()).decode(), html.render(results, Stored(tmp_path))):
        assert "y = (x &lt; 1).half()" in page and "81% fp16" in page


def test_the_key_is_valid_yaml_and_transformers_gets_its_names():
    lines = describe_fix(replace(CASE, fix=replace(FIX, is_transformers=True)))
    assert YAML().load(lines[-1]) == {"keep_fp32": CASE.keep_fp32}
    assert '  _keep_in_fp32_modules = ["mlp.wo"]' in lines
    assert not any("_keep_in_fp32_modules" in line for line in describe_fix(CASE))


def test_the_edit_for_modules_runs_only_those_in_fp32():
    model, dtypes = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))), []
    exec(edit_modules(["*.1"], "cpu"), {"torch": torch, "model": model})
    for layer in (x for block in model for x in block):
        layer.register_forward_hook(lambda layer, args, output: dtypes.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        model(torch.ones(1, 2))
    assert dtypes == [torch.bfloat16, torch.float32] * 2


def test_the_edit_for_lines_undoes_casts_and_autocast():
    names = {"torch": torch, "x": torch.ones(2, 2)}
    lines = ["        y = x.bfloat16() @ x.to(", "            torch.bfloat16)"]
    with torch.autocast("cpu", torch.bfloat16):
        exec("\n".join(edit_lines(KeptPlace("train.py:3-4", lines), "cpu")), names)
    assert names["y"].dtype == torch.float32
