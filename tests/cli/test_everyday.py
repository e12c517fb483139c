import json
import shutil

import pytest
import torch

import convcheck
from convcheck.suite.load import load


@pytest.mark.slow
def test_from_init_a_verdict_takes_two_commands(cli, lab, tmp_path):
    shutil.copy(lab.programs / "mlp.py", tmp_path)
    done = cli("init", "--", "python", "mlp.py", "fp16", "parts=2")
    for seen in ("AdamW took 32 steps", "100% fp16", "accumulates 2", "starts at 1024", "held_out_loss"):
        assert seen in done.stdout
    path = tmp_path / "convcheck.yaml"
    suite = load(path)
    assert (suite.steps, suite.forces_fp32, suite.cases[0].precision) == (32, True, "fp16")
    assert suite.file.preload
    assert cli("baseline", "refresh", path).returncode == 0
    assert cli("run", path).returncode == 0
    again = cli("init", "--", "python", "mlp.py")
    assert (again.returncode, "stays as it is" in again.stdout) == (2, True)


def test_init_writes_nothing_for_a_program_that_does_not_train(cli, tmp_path):
    done = cli("init", "--", "python", "-c", "print('hello')")
    assert (done.returncode, "no optimizer step" in done.stdout) == (3, True)
    assert not (tmp_path / "convcheck.yaml").exists()


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (["list"], ["rn50_short", "fp16_O1_dynamic", "no: the suite needs a GPU"]),
        (["validate", "smoke", "xla"], ["valid, with 7 cases", "resnet.yaml"]),
        (["doctor"], [torch.__version__, "gloo", "jax"]),
        (["--version"], [convcheck.__version__]),
    ],
)
def test_everyday_commands(cli, arguments, phrases):
    done = cli(*arguments)
    assert done.returncode == 0
    assert [phrase for phrase in phrases if phrase not in done.stdout] == []


def test_schema_prints_json(cli):
    assert "steps" in json.loads(cli("schema").stdout)["properties"]


def test_shell_completion(cli):
    words = {"_CONVCHECK_COMPLETE": "complete_bash", "COMP_WORDS": "convcheck ba", "COMP_CWORD": "1"}
    assert cli(env=words).stdout.split() == ["baseline"]
