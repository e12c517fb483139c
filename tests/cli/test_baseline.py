import pytest

import convcheck
from convcheck.baseline import store


@pytest.fixture
def baseline_file(project, fewer_twins, tmp_path):
    return tmp_path / "baselines" / "mlp.json"


@pytest.fixture
def change_reference(lab, project, fewer_twins, monkeypatch):
    """Give the suite another reference. Its baseline is recorded once, however many refreshes ask for it."""

    def change(command):
        project({"fp32": "python mlp.py"}, reference={"command": command})
        recorded = lab.baseline(command)
        monkeypatch.setattr("convcheck.judge.record.record", lambda jobs: recorded)

    return change


@pytest.mark.slow
def test_a_refresh_shows_old_against_new_and_asks(cli, change_reference, baseline_file, tmp_path):
    change_reference("python mlp.py lr=0.011")
    old = baseline_file.read_bytes()
    unanswered = cli("baseline", "refresh", "mlp.yaml")
    assert (unanswered.returncode, baseline_file.read_bytes()) == (1, old)
    assert "add --yes" in unanswered.stdout and "`python mlp.py lr=0.011`" in unanswered.stdout
    assert (tmp_path / "convcheck-out" / "refresh" / "mlp" / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert "is stale" in cli("baseline", "show", "mlp.yaml").stdout
    assert cli("baseline", "refresh", "mlp.yaml", answer="y\n").returncode == 0
    assert store.read(baseline_file).definition["command"][-1] == "lr=0.011"


@pytest.mark.slow
def test_a_reference_that_learns_worse_needs_another_flag(cli, change_reference, baseline_file):
    change_reference("python mlp.py lr=0.002")
    old = baseline_file.read_bytes()
    refused = cli("baseline", "refresh", "mlp.yaml", "--yes")
    assert (refused.returncode, baseline_file.read_bytes()) == (1, old)
    assert "--allow-worse" in refused.stdout
    assert cli("baseline", "refresh", "mlp.yaml", "--yes", "--allow-worse").returncode == 0
    assert baseline_file.read_bytes() != old


def test_show_takes_a_suite_or_a_file(cli, repository):
    by_name, by_file = (cli("baseline", "show", x) for x in ("smoke", repository / "baselines" / "smoke.json"))
    assert (by_name.returncode, by_name.stdout) == (0, by_file.stdout)
    assert all(word in by_name.stdout for word in ("torch", "commit", "fingerprint", "fp16 band", "convnet"))
    assert cli("baseline", "show", "gpu/rn50_full").returncode == 2


def test_a_refresh_says_when_the_old_baseline_cannot_be_compared(project, baseline_file, tmp_path):
    remarks, text = [], baseline_file.read_text()
    baseline_file.write_text(f"<<<<<<< HEAD\n{text}=======\n{text}>>>>>>> theirs\n")
    suite = project({"fp32": "python mlp.py"}, steps=10)
    convcheck.refresh(suite, device="cpu", out=tmp_path / "out", review=lambda _, x, __: remarks.extend(x.remarks))
    assert "merge conflict" in remarks[0]
