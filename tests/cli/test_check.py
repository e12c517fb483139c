import shlex
import shutil

import pytest


@pytest.fixture
def plain(repository, tmp_path, fewer_twins):
    shutil.copy(repository / "tests" / "programs" / "plain.py", tmp_path)


def suggested_commands(done):
    """The three commands with which `check` ends, without the word convcheck."""
    return [shlex.split(line)[1:] for line in done.stdout.splitlines()[-3:]]


def test_an_fp32_command_is_tried_in_both_formats_and_leaves_only_reports(cli, plain, tmp_path):
    done = cli("check", "--", "python", "plain.py", "steps=12", "--api-key=hunter2hunter2")
    assert done.returncode == 0, done.stdout
    assert "finishes after 12 steps" in done.stdout and "hunter2" not in done.stdout
    verdicts = {name: (x["outcome"], x["ran_as"], x["not_checked"]) for name, x in cli.results().items()}
    assert verdicts == {"bf16": ("passed", "100% bf16", []), "fp16": ("passed", "100% fp16", [])}
    for name, case in cli.results().items():
        assert case["band_used"] and f"{name} is safe to switch on" in done.stdout
        assert case["command"].startswith("python plain.py steps=12") and "hunter2" not in case["command"]
        assert ("the loss curve" in case["checks"], "loss scaling" in case["checks"]) == (True, name == "fp16")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["convcheck-out", "plain.py"]
    assert {"junit.xml", "report.html"} <= {x.name for x in (tmp_path / "convcheck-out").iterdir()}


@pytest.mark.slow
def test_a_quick_check_ends_with_commands_that_keep_it_as_a_suite(cli, plain, forked, tmp_path):
    done = cli("check", "--quick", "--precision", "bf16", "--steps", 10, "--", "python", "plain.py")
    assert done.returncode == 0, done.stdout
    init, refresh, run = suggested_commands(done)
    assert "10 runs" in cli(*init).stdout  # two of the reference, and four twins in each of two formats
    assert [cli(*refresh).returncode, cli(*run).returncode] == [0, 0]
    assert {name: x["ran_as"] for name, x in cli.results().items()} == {"fp32": "100% fp32", "bf16": "100% bf16"}


@pytest.mark.slow
def test_the_limit_on_the_loss_gap_reaches_the_verdict_and_the_suggested_commands(cli, forked, repository, tmp_path):
    shutil.copy(repository / "tests" / "programs" / "coarse.py", tmp_path)
    flags = ["--quick", "--steps", 12, "--max-loss-gap", "2000%"]
    done = cli("check", *flags, "--", "python", "coarse.py", "energy", "bf16")
    result = cli.results()["bf16"]
    assert (done.returncode, result["loss_gap_share"] > 0.5) == (0, True), done.stdout
    assert "--max-loss-gap 2000% " in result["reproduce"]
    assert "2000%" in suggested_commands(done)[0]


@pytest.mark.slow
def test_a_half_precision_command_is_judged_as_it_is(cli, plain, forked):
    done = cli("check", "--steps", 10, "--", "python", "plain.py", "fp16", "clip_scaled")
    result = cli.results()["fp16"]
    assert (done.returncode, result["findings"][0]["cause"]) == (1, "clip-before-unscale")
    assert result["reproduce"] == "convcheck check --steps 10 -- python plain.py fp16 clip_scaled"


@pytest.mark.slow
def test_a_fault_that_also_makes_the_reference_unusable_is_reported_as_the_cause(cli, plain, forked):
    done = cli("check", "--", "python", "plain.py", "bf16", "stale")
    assert (done.returncode, cli.results()["bf16"]["findings"][0]["cause"]) == (1, "stale-optimizer")


@pytest.mark.slow
def test_the_steps_that_follow_a_first_stage_are_counted(cli, forked, repository, tmp_path):
    shutil.copy(repository / "tests" / "programs" / "stages.py", tmp_path)
    done = cli("check", "--quick", "--precision", "bf16", "--", "python", "stages.py")
    assert (done.returncode, "program finishes" in done.stdout) == (0, False), done.stdout
    (warning,) = cli.results()["bf16"]["findings"]
    assert (warning["cause"], "50 steps" in warning["seen"]) == ("inconclusive", True)


def test_a_program_that_does_not_start_is_an_error_in_the_reports(cli):
    done = cli("check", "--", "python", "missing.py")
    (result,) = cli.results().values()
    assert (done.returncode, result["outcome"], "missing.py" in result["reason"]) == (3, "error", True)
    assert "convcheck init" not in done.stdout


def test_a_bisect_flag_in_the_users_command_does_not_change_the_exit_code(cli):
    assert cli("check", "--jobs", 0, "--", "python", "train.py", "--bisect").returncode == 2


@pytest.mark.slow
def test_it_goes_on_until_a_high_loss_scale_has_settled(cli, lab, forked):
    done = cli("check", "--quick", "--steps", 6, "--", "python", lab.programs / "mlp.py", "fp16", f"scale={2**26}")
    result = cli.results()["fp16"]
    assert (done.returncode, result["steps"], result["skipped_steps"][:6]) == (0, 28, [1, 2, 3, 4, 5, 6]), done.stdout
