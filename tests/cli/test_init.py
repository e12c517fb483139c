import shutil

import pytest

from convcheck.suite.load import load


@pytest.mark.slow
def test_two_commands_lead_from_init_to_a_verdict(cli, lab, fewer_twins, tmp_path):
    shutil.copy(lab.programs / "mlp.py", tmp_path)
    done = cli("init", "--", "python", "mlp.py", "fp16", "parts=2")
    for observed in ("AdamW took 32 steps", "100% fp16", "accumulates 2", "starts at 1024", "held_out_loss"):
        assert observed in done.stdout
    path = tmp_path / "convcheck.yaml"
    suite = load(path)
    assert (suite.steps, suite.forces_fp32, suite.cases[0].precision) == (32, True, "fp16")
    assert suite.file.preload
    assert cli("baseline", "refresh", path).returncode == 0
    assert cli("run", path).returncode == 0


def test_an_existing_suite_is_not_overwritten(cli, tmp_path):
    (tmp_path / "convcheck.yaml").write_text("mine")
    done = cli("init", "--", "python", "train.py")
    assert (done.returncode, "already exists" in done.stdout) == (2, True)
    assert (tmp_path / "convcheck.yaml").read_text() == "mine"


def test_nothing_is_written_for_a_program_that_does_not_train(cli, tmp_path):
    done = cli("init", "--", "python", "-c", "print('hello')")
    assert (done.returncode, "optimizer step" in done.stdout) == (3, True)
    assert not (tmp_path / "convcheck.yaml").exists()
