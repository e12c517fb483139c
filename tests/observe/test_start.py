"""The observer starts in any interpreter, under any launcher and framework."""

import os
import socket
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from chosen_experiments import only_experiments

from convcheck.judge.checks.reproducibility import first_difference
from convcheck.runner.run_errors import find_run_error

FRAMEWORKS = ["lightning", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"]


def create_environment_without_convcheck(folder):
    """Returns the interpreter of an environment that has torch, and a sitecustomize of its own."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    absent = ("convcheck", "_convcheck", "_editable", "pydantic", "psutil", "rich", "ruamel", "typer", "numpy")
    for entry in Path(torch.__file__).parent.parent.iterdir():
        if not entry.name.startswith(absent) and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    (packages / "sitecustomize.py").write_text("import sys\nsys.chained = True\n")
    return folder / "bin" / "python"


def test_a_shell_script_that_starts_another_environment_gives_the_trace_of_a_forked_run(lab, tmp_path):
    python = create_environment_without_convcheck(tmp_path / "other")
    assert subprocess.run([python, "-E", "-c", "import convcheck"], cwd=tmp_path, capture_output=True).returncode
    (lab.programs / "inner").mkdir()
    script = lab.programs / "inner" / "launch.sh"
    # The program raises at `sys.chained` unless the environment's own sitecustomize has run.
    code = "sys.chained; print(1); atexit.register(print, 2)"
    script.write_text(f'#!/bin/sh\ncd ..\n{python} -W ignore -m mlp bn "$MODE" at=1 "do={code}"\necho 3\n')
    script.chmod(0o755)
    fresh = lab.jobs(reference={"command": "./launch.sh", "cwd": "inner", "env": {"MODE": "fp16"}}).reference()
    forked = lab.jobs(reference={"command": "python mlp.py bn fp16"}).reference()
    assert (find_run_error(fresh), len(fresh.ranks[0].steps)) == (None, 20)
    assert first_difference(fresh.ranks, forked.ranks) is None
    assert fresh.ranks[0].metrics == forked.ranks[0].metrics != {}
    # After the last step, neither the program's closing code nor the rest of the script may run.
    assert (fresh.folder / "rank0.log").read_text() == "1\n"


def assert_only_the_two_ranks_were_observed(lab, run):
    """Neither the launcher nor the data loader's workers may write a trace."""
    assert sorted(path.name for path in run.folder.glob("trace*")) == ["trace-rank0.jsonl", "trace-rank1.jsonl"]
    assert find_run_error(run) is None
    assert first_difference(run.ranks, lab.watch("python mlp.py fp16 forked_ranks").ranks) is None


@pytest.mark.slow
def test_the_ranks_of_torchrun(lab):
    assert_only_the_two_ranks_were_observed(lab, lab.watch("torchrun --nproc-per-node 2 mlp.py fp16 workers=1"))


@pytest.mark.slow
def test_ranks_on_two_nodes(lab):
    """Unlike on one node, each launcher and each rank is a new interpreter, and not a fork."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    run = lab.watch(f"bash two_agents.sh {port} mlp.py fp16 workers=1", spans_nodes=True)
    assert_only_the_two_ranks_were_observed(lab, run)
    assert "inherited: []" in (run.folder / "rank0.log").read_text()
    assert [path.name for path in run.folder.parent.iterdir()] == [run.folder.name]
    one_trace = replace(run, ranks=run.ranks[:1])
    assert find_run_error(one_trace).startswith(f"Of 2 ranks, 1 left no trace in {run.folder}.")


@pytest.mark.slow
def test_a_node_that_does_not_see_the_output_folder_runs_unobserved(lab):
    code = "import sys; print('convcheck' in sys.modules)"
    run = lab.watch(f'nice env CONVCHECK_RUN=/no/such/folder python -c "{code}"', spans_nodes=True)
    assert (run.ending.status, (run.folder / "rank0.log").read_text()) == ("finished", "False\n")


def test_the_optional_calls_do_nothing_outside_convcheck(tmp_path):
    code = "import convcheck, sys; convcheck.log(x=1); convcheck.log_scale(2, True); print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr, os.listdir(tmp_path)) == ("False\n", "", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "steps", "fp32", "bf16", "fp16"),
    [
        ("python with_lightning.py", 10, "32-true", "bf16-mixed", "16-mixed"),  # it validates after step 8
        ("python with_transformers.py {scratch}", 6, "", "--bf16", "--fp16"),
    ],
    ids=["lightning", "transformers"],
)
def test_a_frameworks_trainer(lab, fewer_twins, command, steps, fp32, bf16, fp16):
    reference, suite = f"{command} {fp32}", {"preload": FRAMEWORKS, "steps": steps, "must_learn": False}
    healthy = lab.judge(f"{command} {bf16}", reference, suite, precision="bf16")
    assert (healthy.outcome, healthy.failures) == ("passed", [])
    assert [x.check for x in healthy.not_checked] == ["no-progress"]  # because of `must_learn`
    # On a CPU, neither framework applies fp16 autocast.
    assert "float16" not in lab.watch(f"{command} {fp16}", steps=2, preload=FRAMEWORKS).ranks[0].steps[0].compute
    with only_experiments():
        lead = lab.judge(f"{command} {bf16} --fault", reference, suite, precision="bf16").failures[0]
    assert (lead.cause, lead.step) == ("curve", 1)
    assert lead.where in ("net.0.weight", "transformer.h.1.mlp.c_fc.weight")
