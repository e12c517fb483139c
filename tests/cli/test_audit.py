"""`convcheck audit`. One test plants real faults, and the others search through the sizes with a made-up judge."""

import re
from dataclasses import replace

import pytest
from chosen_experiments import only_experiments

from convcheck.api import audit
from convcheck.core.findings import found
from convcheck.core.results import CaseResult
from convcheck.judge.experiments.twins import ConfirmDeparture

pytestmark = pytest.mark.slow
ONE_RANK = {"command": "python mlp.py fp16", "precision": "fp16"}


def table(done):
    """Return each fault's row, as the smallest size caught, its cause and the largest size missed."""
    return {name: cells for name, *cells in (re.split(r"  +", line.strip()) for line in done.stdout.splitlines())}


@pytest.fixture
def judge_with(monkeypatch):
    """Replace the judge by one that fails a case if `is_caught(plant)`. Returns the plants that were judged."""

    def install(is_caught):
        def judge(jobs, baseline, case, explained=True):
            plants.append(case.plant)
            if is_caught(case.plant):
                return CaseResult(case.name, "failed", findings=[found("curve", 1, None, "It differs.", None)])
            return CaseResult(case.name, "passed")

        plants = []
        monkeypatch.setattr(audit, "judge", judge)
        return plants

    return install


@only_experiments(ConfirmDeparture)
def test_the_smallest_real_fault_of_each_kind_is_caught(cli, project, monkeypatch):
    def smallest_only(*arguments, plan=audit._plan_faults):
        return [replace(fault, sizes=dict([fault.sizes.popitem()])) for fault in plan(*arguments)]

    monkeypatch.setattr(audit, "_plan_faults", smallest_only)
    monkeypatch.setattr(audit, "_EXCESSES", (0.02,))
    project({"one": ONE_RANK, "two": {"command": "python mlp.py forked_ranks", "gpus": 2}})
    done = cli("audit", "mlp.yaml", "--healthy", 2)
    rows = table(done)
    assert done.returncode == 0, done.stdout
    assert rows["learning rate"][0] == "2% too high"
    assert "head.bias" in rows["frozen tensor"][0]
    assert rows["unsynchronised rank"][1] == "rank-divergence"
    assert "0 in 2 healthy runs" in done.stdout


def test_each_fault_shrinks_until_it_is_missed(cli, project, judge_with):
    plants = judge_with(lambda x: x.learning_rate or (x.gradient or 0) >= 1.1 or x.freeze or x.lose_state_at == 10)
    project({"one": ONE_RANK})
    done = cli("audit", "mlp.yaml", "--healthy", 1)
    rows = table(done)
    assert done.returncode == 0, done.stdout
    assert [x.learning_rate for x in plants if x.learning_rate] == [2, 1.5, 1.2, 1.1, 1.05, 1.02, 1.01]
    assert [x.gradient for x in plants if x.gradient] == [2, 1.5, 1.2, 1.1, 1.05]
    assert [x.freeze for x in plants if x.freeze][::2] == ["second.weight", "head.bias"]
    assert rows["learning rate"] == ["1% too high", "curve"]
    assert rows["gradient scale"] == ["10% too high", "curve", "5% too high"]
    assert rows["lost optimizer state"] == ["at step 10 of 20", "curve", "at step 15 of 20"]
    assert rows["unsynchronised rank"][0].startswith("not tried")


def test_a_suite_that_misses_the_largest_fault_fails(cli, project, judge_with):
    judge_with(lambda x: x.gradient or x.freeze or x.lose_state_at)
    project({"one": ONE_RANK})
    done = cli("audit", "mlp.yaml", "--healthy", 1)
    assert (done.returncode, "these kinds: learning rate." in done.stdout) == (1, True), done.stdout
