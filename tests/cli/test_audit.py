import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _two_sizes(monkeypatch):
    monkeypatch.setattr("convcheck.api.audit._EXCESSES", (1.0, 0.02))


def test_the_smallest_fault_caught_is_reported(cli, project):
    project(
        {
            "one": {"command": "python mlp.py fp16", "precision": "fp16"},
            "two": {"command": "python mlp.py forked_ranks", "gpus": 2},
        }
    )
    done = cli("audit", "mlp.yaml", "--healthy", 3)
    rows = {line[:20].strip(): line[20:] for line in done.stdout.splitlines()}
    assert done.returncode == 0, done.stdout
    assert rows["learning rate"].split()[0] == "2%"
    assert "head.bias" in rows["frozen tensor"]
    assert "rank-divergence" in rows["unsynchronised rank"]
    assert "0 in 3 healthy runs" in done.stdout


def test_a_suite_that_misses_the_largest_fault_fails(cli, project):
    project({"blind": {"command": "python mlp.py fp16 data_seed=1", "precision": "fp16", "intended": "data"}})
    done = cli("audit", "mlp.yaml", "--healthy", 1)
    assert (done.returncode, "these kinds: learning rate" in done.stdout) == (1, True)
