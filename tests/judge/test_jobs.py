import pytest

from convcheck.judge.jobs import split_env


def test_a_command_that_starts_with_env_is_forked_with_its_variables(lab):
    (lab.programs / "prints_mode.py").write_text("import os\nprint(os.environ['MODE'])")
    run = lab.watch("env MODE=a=b python prints_mode.py")
    assert (run.ending.can_fork, (run.folder / "rank0.log").read_text()) == (True, "a=b\n")


@pytest.mark.parametrize(
    "command", ["env -i A=1 python a.py", "env A=1", "make A=1 train", "env CUDA_VISIBLE_DEVICES=1 python a.py"]
)
def test_any_other_command_is_run_as_it_is(command):
    assert split_env(command.split()) == ({}, command.split())
