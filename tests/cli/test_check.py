"""`convcheck check`."""

import shlex
import shutil

import pytest

from convcheck.api.check import Request, steps_for
from convcheck.api.first_look import forceable
from convcheck.cli import options
from convcheck.core.errors import UsageError
from convcheck.suite.load import load


@pytest.fixture
def plain(repository, tmp_path):
    shutil.copy(repository / "tests" / "programs" / "plain.py", tmp_path)


@pytest.mark.parametrize(
    ("seconds", "precisions", "steps"), [(0.1, ["fp16"], 40), (1, ["bf16"], 20), (9, ["bf16"], 10), (9, ["fp16"], 20)]
)
def test_slow_steps_are_fewer_but_leave_a_scale_room_to_settle(seconds, precisions, steps):
    assert steps_for(seconds, precisions) == steps


@pytest.mark.parametrize(
    ("command", "name"),
    [("torchrun --nproc-per-node 2 a/train.py x.py", "train"), ("python -m pkg.fit", "pkg.fit"), ("bin/go -m", "go")],
)
def test_a_check_is_named_after_its_program(command, name):
    assert Request(command.split()).name == name


def test_precisions_in_any_spelling():
    assert forceable(["BFloat16,half", "bf16"]) == ["bf16", "fp16"]
    for wrong in ("fp32", ""):
        with pytest.raises(UsageError, match="takes bf16 or fp16"):
            forceable([wrong])


def test_the_limit_on_the_loss_gap_is_a_share_or_a_percentage():
    assert [options.max_loss_gap(x) for x in ("0.05", "5%", "0", None)] == [0.05, 0.05, 0, None]
    for wrong in ("-1", "nan", "%", "much", "5"):
        with pytest.raises(UsageError, match="--max-loss-gap takes"):
            options.max_loss_gap(wrong)


@pytest.mark.slow
def test_the_limit_on_the_loss_gap_reaches_the_verdict_and_the_suite(cli, repository, tmp_path):
    shutil.copy(repository / "tests" / "programs" / "coarse.py", tmp_path)
    done = cli(
        "check", "--quick", "--steps", 12, "--max-loss-gap", "2000%", "--", "python", "coarse.py", "energy", "bf16"
    )
    result = cli.results()["bf16"]
    assert (done.returncode, result["loss_gap_share"] > 0.5) == (0, True), done.stdout
    assert "--max-loss-gap 2000% " in result["reproduce"]
    assert cli(*shlex.split(done.stdout.splitlines()[-3])[1:]).returncode == 0
    assert load(tmp_path / "convcheck.yaml").file.max_loss_gap == 20


def test_a_secret_stays_out_of_the_line_that_reproduces_it():
    assert "hunter2hunter2" not in Request(["python", "a.py", "--api-key", "hunter2hunter2"]).line("check", [])


def test_an_fp32_command_is_tried_in_both_formats_and_leaves_only_reports(cli, plain, tmp_path):
    done = cli("check", "--", "python", "plain.py", "steps=12", "--api-key=hunter2hunter2")
    assert done.returncode == 0, done.stdout
    assert "It ends by itself after 12 steps" in done.stdout
    said = {name: (x["outcome"], x["ran_as"], x["not_checked"]) for name, x in cli.results().items()}
    assert said == {"bf16": ("passed", "100% bf16", []), "fp16": ("passed", "100% fp16", [])}
    assert all(x["band_used"] for x in cli.results().values())
    for name, x in cli.results().items():
        assert f"{name} is safe to switch on, judging by 12 steps" in done.stdout
        assert x["command"].startswith("python plain.py steps=12") and "hunter2" not in x["command"]
        assert ("the loss curve" in x["checks"], "loss scaling" in x["checks"]) == (True, name == "fp16")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["convcheck-out", "plain.py"]
    assert {"junit.xml", "report.html"} <= {x.name for x in (tmp_path / "convcheck-out").iterdir()}


@pytest.mark.slow
def test_the_commands_that_it_ends_with_keep_it_as_a_suite(cli, plain, tmp_path):
    done = cli("check", "--quick", "--precision", "bf16", "--steps", 10, "--", "python", "plain.py")
    assert (done.returncode, "This was a quick check" in done.stdout) == (0, True), done.stdout
    result = cli.results()["bf16"]
    assert (result["band_used"], [x["check"] for x in result["not_checked"]]) == (None, ["bands"])
    assert not list(tmp_path.glob("convcheck-out/runs/*/+reruns/twin-*"))
    init, refresh, run = (shlex.split(line)[1:] for line in done.stdout.splitlines()[-3:])
    assert "A refresh is 19 runs, and will take about" in cli(*init).stdout
    assert "preload: [" in (tmp_path / "convcheck.yaml").read_text()
    assert [cli(*refresh, "--yes").returncode, cli(*run).returncode] == [0, 0]
    assert {name: x["ran_as"] for name, x in cli.results().items()} == {"fp32": "100% fp32", "bf16": "100% bf16"}


@pytest.mark.slow
def test_a_half_precision_command_is_judged_as_it_is(cli, plain):
    done = cli("check", "--steps", 10, "--", "python", "plain.py", "fp16", "clip_scaled")
    result = cli.results()["fp16"]
    assert (done.returncode, result["findings"][0]["cause"]) == (1, "clip-before-unscale")
    assert result["reproduce"] == "convcheck check --steps 10 -- python plain.py fp16 clip_scaled"
    refused = cli("check", "--precision", "bf16", "--", "python", "plain.py", "fp16")
    assert (refused.returncode, "trains in fp16 already" in refused.stdout) == (2, True)


@pytest.mark.slow
def test_a_fault_that_spoils_the_reference_too_is_the_answer(cli, plain):
    done = cli("check", "--", "python", "plain.py", "bf16", "stale")
    assert (done.returncode, cli.results()["bf16"]["findings"][0]["cause"]) == (1, "stale-optimizer")


def test_a_program_that_cannot_be_watched_is_an_error_in_the_reports(cli):
    done = cli("check", "--", "python", "missing.py")
    (result,) = cli.results().values()
    assert (done.returncode, result["outcome"], "missing.py" in result["reason"]) == (3, "error", True)
    assert "convcheck init" not in done.stdout
