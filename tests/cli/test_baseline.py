import pytest

import convcheck
from convcheck.baseline import store


@pytest.mark.slow
def test_a_refresh_shows_old_against_new_and_asks(cli, project, tmp_path):
    project({"fp32": "python mlp.py"}, reference={"command": "python mlp.py lr=0.011"})
    path = tmp_path / "baselines" / "mlp.json"
    old = path.read_bytes()
    unanswered = cli("baseline", "refresh", "mlp.yaml")
    assert (unanswered.returncode, path.read_bytes()) == (1, old)
    assert "add --yes" in unanswered.stdout
    assert "command changed from `python mlp.py` to `python mlp.py lr=0.011`" in unanswered.stdout
    assert (tmp_path / "convcheck-out" / "refresh" / "mlp" / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert "It is stale" in cli("baseline", "show", "mlp.yaml").stdout
    assert cli("baseline", "refresh", "mlp.yaml", answer="y\n").returncode == 0
    assert store.read(path).definition["command"][-1] == "lr=0.011"


@pytest.mark.slow
def test_a_reference_that_learns_worse_needs_a_further_flag(cli, project, tmp_path):
    project({"fp32": "python mlp.py"}, reference={"command": "python mlp.py lr=0.002"})
    path = tmp_path / "baselines" / "mlp.json"
    old = path.read_bytes()
    refused = cli("baseline", "refresh", "mlp.yaml", "--yes")
    assert (refused.returncode, path.read_bytes()) == (1, old)
    assert "--allow-worse" in refused.stdout
    assert cli("baseline", "refresh", "mlp.yaml", "--yes", "--allow-worse").returncode == 0
    assert path.read_bytes() != old


def test_show_takes_a_suite_or_a_file(cli, repository):
    by_name, by_file = (cli("baseline", "show", x) for x in ("smoke", repository / "baselines" / "smoke.json"))
    assert (by_name.returncode, by_name.stdout) == (0, by_file.stdout)
    assert all(word in by_name.stdout for word in ("torch", "commit", "fingerprint", "fp16 band", "convnet"))
    assert cli("baseline", "show", "gpu/rn50_full").returncode == 2


def test_a_refresh_says_when_the_old_baseline_cannot_be_compared(project, tmp_path, repository):
    seen, ours = [], (repository / "baselines" / "smoke.json").read_text()
    suite = project({"fp32": "python mlp.py"})
    (tmp_path / "baselines" / "mlp.json").write_text(f"<<<<<<< HEAD\n{ours}=======\n{ours}>>>>>>> theirs\n")
    convcheck.refresh(
        suite, device="cpu", out=tmp_path / "out", review=lambda _, change, __: seen.extend(change.remarks)
    )
    assert "merge conflict. So nothing shows" in seen[0]
