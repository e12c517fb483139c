"""The decisions of `check` and of its first look. tests/cli/test_check.py has the real runs."""

from types import SimpleNamespace

import pytest

from convcheck.api.check import CheckRequest
from convcheck.api.first_look import FirstLook, Program, parse_precisions, prepare_first_look
from convcheck.core.errors import UsageError


@pytest.mark.parametrize(
    ("command", "name"),
    [("torchrun --nproc-per-node 2 a/train.py x.py", "train"), ("python -m pkg.fit", "pkg.fit"), ("bin/go -m", "go")],
)
def test_a_check_is_named_after_its_program(command, name):
    assert Program(command.split()).name == name


def test_precisions_are_read_in_any_spelling():
    assert parse_precisions(["BFloat16,half", "bf16"]) == ["bf16", "fp16"]
    for wrong in ("fp32", ""):
        with pytest.raises(UsageError, match="bf16 or fp16"):
            parse_precisions([wrong])


def test_a_precision_is_forced_only_on_a_command_that_has_none(monkeypatch):
    def forced(observed, requested):
        monkeypatch.setattr(FirstLook, "precision", observed)
        return FirstLook(None, None).choose_forced_precisions(requested)

    assert [forced("fp32", []), forced("fp32", ["fp16"]), forced("fp16", ["fp16"])] == [["bf16", "fp16"], ["fp16"], []]
    assert FirstLook(None, None).choose_forced_precisions([], has_reference=True) == []
    with pytest.raises(UsageError, match="already trains in fp16"):
        forced("fp16", ["bf16"])


def test_more_gpus_than_the_machine_has_are_refused_before_any_launch(tmp_path):
    machine = SimpleNamespace(hardware=SimpleNamespace(device="cuda", gpus=["the only one"]))
    with pytest.raises(UsageError, match="needs 2 GPUs"):
        prepare_first_look(Program(["python", "a.py"], gpus=2), 3, machine, tmp_path, None)


def test_a_secret_stays_out_of_the_command_that_reproduces_a_check():
    request = CheckRequest(Program(["python", "a.py", "--api-key", "hunter2hunter2"]))
    assert "hunter2hunter2" not in request.command_line("check", [])
    request = CheckRequest(Program(["python", "a.py"], reference=request.program.command))
    assert "hunter2hunter2" not in request.command_line("check", [])
