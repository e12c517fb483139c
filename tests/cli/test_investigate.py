import pytest


def smallest_set(done):
    return [line.strip() for line in done.stdout.partition("still fails:\n")[2].splitlines()]


@pytest.mark.slow
def test_explain_drops_the_innocent_switches_of_a_built_in_case(cli, smoke_suite):
    options = {"precision": "fp16", "level": "O2", "loss_scale": "2**-10", "channels_last": True, "resume_at": 5}
    done = cli("explain", smoke_suite({"name": "bad", **options}, {"name": "good"}), "-k", "bad")
    assert smallest_set(done) == ["loss_scale: 0.0009765625", "precision: fp16"], done.stdout


@pytest.mark.slow
def test_explain_drops_the_innocent_flags_of_a_command(cli, project):
    project({"bad": {"command": "python mlp.py parts=2 fp16 scale=0.001953125 fused", "precision": "fp16"}})
    assert smallest_set(cli("explain", "mlp.yaml")) == ["fp16", "scale=0.001953125"]


@pytest.mark.slow
def test_audit_reports_the_smallest_dose_caught(cli, project):
    project(
        {
            "one": {"command": "python mlp.py fp16", "precision": "fp16"},
            "two": {"command": "python mlp.py forked_ranks", "gpus": 2},
        }
    )
    done = cli("audit", "mlp.yaml", "--healthy", 3)
    rows = {line[:20].strip(): line[20:] for line in done.stdout.splitlines()}
    assert done.returncode == 0, done.stdout
    assert rows["learning rate"].split()[0] in ("1%", "2%")
    assert "head.bias" in rows["frozen tensor"]
    assert "rank-divergence" in rows["unsynchronised rank"]
    assert "0 alarms in 3 healthy reruns" in done.stdout


@pytest.mark.slow
def test_audit_fails_a_suite_that_is_blind(cli, project):
    project({"blind": {"command": "python mlp.py fp16 data_seed=1", "precision": "fp16", "intended": "data"}})
    done = cli("audit", "mlp.yaml", "--healthy", 1)
    assert (done.returncode, "blind to a gross fault: learning rate" in done.stdout) == (1, True)
