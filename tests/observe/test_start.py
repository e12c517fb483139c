"""The ways into a program: interpreters, launchers and frameworks."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from convcheck.judge.checks.reproducibility import first_difference


def test_a_fresh_interpreter_gives_the_trace_of_a_forked_one(lab):
    runs = []
    for preload in (True, False):
        jobs = lab.jobs(reference={"command": "python mlp.py bn fp16"}, preload=preload)
        runs.append(jobs.reference().ranks)
    assert len(runs[1][0].steps) == 20
    assert first_difference(*runs) is None


def test_a_module_in_a_shell_script_with_its_own_folder_and_variables(lab):
    (lab.programs / "inner").mkdir()
    script = lab.programs / "inner" / "launch.sh"
    script.write_text('#!/bin/sh\nset -e\ncd ..\npython -m mlp "$MODE"\n')
    script.chmod(0o755)
    result = lab.judge("./launch.sh", precision="bf16", cwd="inner", env={"MODE": "bf16"})
    assert (result.outcome, result.ran_as) == ("passed", "100% bf16"), result.reason


@pytest.mark.slow
@pytest.mark.parametrize("preload", [False, True])
def test_torchrun(lab, preload):
    command = "torchrun --nproc-per-node 2 mlp.py fp16 workers=1"
    result = lab.judge(command, suite={"preload": preload}, baseline=lab.baseline())
    assert (result.outcome, result.findings) == ("passed", []), result.reason
    assert sorted(path.name for path in Path(result.folder).glob("trace*")) == [
        "trace-rank0.jsonl",
        "trace-rank1.jsonl",
    ]


def test_another_environment_without_convcheck_keeps_its_own_sitecustomize(lab, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    packages = next((tmp_path / "other").glob("lib/*/site-packages"))
    absent = ("convcheck", "_convcheck", "_editable", "pydantic", "psutil", "rich", "ruamel", "typer", "numpy")
    for entry in Path(torch.__file__).parent.parent.iterdir():
        if not entry.name.startswith(absent) and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    (packages / "sitecustomize.py").write_text("import sys\nsys.chained = True\n")
    python = tmp_path / "other" / "bin" / "python"
    assert subprocess.run([python, "-E", "-c", "import convcheck"], cwd=tmp_path, capture_output=True).returncode
    result = lab.judge(f"{python} mlp.py fp16 at=1 do=sys.chained")
    # Had `convcheck.log` not worked there, the metric would be among what was not checked.
    assert (result.outcome, result.ran_as, result.not_checked) == ("passed", "100% fp16", []), result.reason


def test_the_optional_calls_do_nothing_outside_convcheck(tmp_path):
    code = "import convcheck, sys; convcheck.log(x=1); convcheck.log_scale(2, True); print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr, os.listdir(tmp_path)) == ("False\n", "", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "command", "fp32", "bf16", "fp16"),
    [
        ("lightning", "python with_lightning.py", "32-true", "bf16-mixed", "16-mixed"),
        ("transformers.trainer", "python with_transformers.py {scratch}", "", "--bf16", "--fp16"),
    ],
    ids=["lightning", "transformers"],
)
def test_a_frameworks_trainer(lab, fewer_twins, library, command, fp32, bf16, fp16):
    def judged(flags, precision):
        return lab.judge(f"{command} {flags}", f"{command} {fp32}", {"preload": [library]}, precision=precision)

    healthy = judged(bf16, "bf16")
    assert (healthy.outcome, healthy.failures, healthy.not_checked) == ("passed", [], [])
    assert judged(fp16, "fp16").cause == "precision-not-applied"
    lead = judged(f"{bf16} --fault", "bf16").failures[0]
    assert (lead.cause, lead.step) == ("curve", 1)
    assert lead.where in ("net.0.weight", "transformer.h.1.mlp.c_fc.weight")
