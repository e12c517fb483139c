"""`convcheck run`: its exit codes, result keys and files."""

import subprocess

import pytest
from chosen_experiments import only_experiments

from convcheck.core.errors import Exit, choose_exit_code
from convcheck.judge.experiments.twins import ConfirmDeparture

CASES = {
    "good": {"command": "python mlp.py fp16", "precision": "fp16"},
    "bad": {"command": "python mlp.py fp16 unscale_twice", "precision": "fp16"},
    "../crash <b>": "python mlp.py at=2 do=1/0",
    "tf32": {"command": "python mlp.py", "precision": "tf32"},
}


@pytest.mark.slow
@only_experiments(ConfirmDeparture)
def test_every_outcome_is_reported_whatever_the_number_of_jobs(cli, project, tmp_path):
    project(CASES)
    baseline = (tmp_path / "baselines" / "mlp.json").read_bytes()
    done = cli("run", "mlp.yaml")
    results = cli.results()
    assert done.returncode == 1
    assert [case["outcome"] for case in results.values()] == ["passed", "failed", "error", "skipped"]
    assert results["bad"]["findings"][0].keys() == {
        *("cause", "severity", "step", "where", "message"),
        *("source", "source_text", "remedy", "seen", "expected", "unit", "accepted", "in_fp32_too"),
        "depends_on_dtype",
    }
    assert "FAILED mlp::bad  gradient-scale at step 1\n" in done.stdout
    assert "  Reproduce: convcheck run mlp.yaml -k bad\n" in done.stdout
    out = tmp_path / "convcheck-out"
    assert {x.name for x in out.iterdir()} == {"junit.xml", "results.json", "summary.md", "report.html", "runs"}
    assert (out / results["../crash <b>"]["folder"] / "rank0.log").resolve().is_relative_to(out / "runs" / "mlp")
    assert (tmp_path / "baselines" / "mlp.json").read_bytes() == baseline

    cli("run", "mlp.yaml", "--jobs", 1, "--out", "one")
    for name, case in cli.results("one").items():
        assert (case["findings"], case["band_used"]) == (results[name]["findings"], results[name]["band_used"])

    page = (out / "report.html").read_text()
    (out / "report.html").unlink()
    assert cli("report", out).returncode == 0
    assert (out / "report.html").read_text() == page


@pytest.mark.parametrize(
    ("arguments", "code", "phrase"),
    [
        (["-k", "good or tf32"], 0, "1 passed, 1 skipped"),
        (["-k", "crash"], 3, "ZeroDivisionError"),
        (["-k", "tf32"], 5, "TF32 needs a GPU"),
        (["-k", "tf32", "--strict"], 3, "--strict turns a skip"),
        (["-k", "absent"], 5, "no case was selected"),
        (["-k", "absent", "--bisect"], 125, "no case was selected"),
        (["-k", "good and"], 2, "expected words"),
        (["--device", "cuda"], 2, "hides every GPU"),
        (["--jobs", "0"], 2, "at least 1"),
        (["--out", "mlp.py"], 2, "Choose another --out"),
        (["--unknown"], 2, "--unknown"),
    ],
)
@only_experiments()
def test_exit_codes(cli, project, arguments, code, phrase):
    project(CASES)
    done = cli("run", "mlp.yaml", *arguments)
    assert (done.returncode, phrase in done.stdout) == (code, True), done.stdout


def test_the_first_exit_code_that_applies():
    codes = [Exit(code) for code in (130, 2, 1, 3, 5, 0)]
    assert [choose_exit_code(codes[at:][::-1]) for at in range(6)] == codes


@pytest.mark.parametrize(
    ("keys", "content", "phrase"),
    [
        ({"steps": 21}, None, "steps changed from 20 to 21"),
        ({"reference": {"command": "python mlp.py bn"}}, None, "to `python mlp.py bn`"),
        ({"env": {"SEED": "1"}}, None, "env.SEED changed from unset to 1"),
        ({"baseline": "elsewhere.json"}, None, "is missing"),
        ({}, "{", "is damaged"),
    ],
)
def test_an_unusable_baseline_exits_2_with_the_refresh_command(cli, project, tmp_path, keys, content, phrase):
    project(CASES, **keys)
    if content:
        (tmp_path / "baselines" / "mlp.json").write_text(content)
    done = cli("run", "mlp.yaml")
    assert done.returncode == 2
    assert phrase in done.stdout
    assert "convcheck baseline refresh mlp.yaml" in done.stdout
    assert cli.results()["good"]["outcome"] == "error"


@pytest.mark.parametrize(("keys", "flags"), [({"stepz": 3}, []), ({}, ["--stirct"]), ({}, ["--jobs", "x"])])
def test_an_old_report_does_not_outlive_bad_usage(cli, project, tmp_path, keys, flags):
    project(CASES)
    cli("run", "mlp.yaml", "-k", "tf32")
    assert (tmp_path / "convcheck-out" / "junit.xml").exists()
    project(CASES, **keys)
    assert cli("run", "mlp.yaml", *flags).returncode == 2
    left = {x.name for x in (tmp_path / "convcheck-out").iterdir()}
    assert left == {"runs", "junit.xml.stale", "results.json.stale", "summary.md.stale", "report.html.stale"}


def test_a_folder_of_the_users_is_not_cleared(cli, project, tmp_path):
    project(CASES)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "precious.pt").touch()
    done = cli("run", "mlp.yaml", "--out", ".")
    assert (done.returncode, "did not write" in done.stdout) == (2, True)
    assert (tmp_path / "runs" / "precious.pt").exists()


@only_experiments()
def test_a_fresh_baseline_is_said_to_be_one_and_is_not_kept(cli, project, fewer_twins, tmp_path):
    project(CASES, baseline="absent/mlp.json", steps=10)
    done = cli("run", "mlp.yaml", "-k", "good", "--fresh-baseline")
    assert (done.returncode, "No stored baseline" in done.stdout) == (0, True)
    assert not (tmp_path / "absent").exists()


@pytest.mark.slow
@only_experiments()
def test_git_bisect_finds_the_commit_past_one_that_crashes(cli, project, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(["git", *identity, *arguments], cwd=tmp_path, check=True, capture_output=True, text=True)

    project({"good": CASES["good"]})
    script = tmp_path / "mlp.py"
    healthy = script.read_text()
    faulty = healthy.replace('"clip_scaled" not in given', "False")
    git("init")
    versions = {"start": healthy, "crashes": "1 / 0\n", "fixed": healthy, "faulty": faulty, "later": faulty}
    for name, text in versions.items():
        script.write_text(f"{text}# {name}\n")
        git("add", ".")
        git("commit", "-m", name)
    git("bisect", "start", "HEAD", "HEAD~4")
    git("checkout", ":/crashes")
    meanings, answer = {0: "good", 1: "bad", 125: "skip"}, ""  # as `git bisect run` reads exit codes
    while "first bad commit" not in answer:
        answer = git("bisect", meanings[cli("run", "mlp.yaml", "--bisect").returncode]).stdout
    assert git("log", "-1", "--format=%s", "bisect/bad").stdout == "faulty\n"
    assert "git bisect skip" in git("bisect", "log").stdout
