"""`convcheck explain`. One test runs a real command, and the others search with a made-up judge."""

import pytest
from chosen_experiments import only_experiments

from convcheck.core.findings import found
from convcheck.core.results import CaseResult

pytestmark = pytest.mark.slow
OPTIONS = {"precision": "fp16", "level": "O2", "loss_scale": "2**-10", "channels_last": True, "resume_at": 5}


def smallest_set(done):
    return [line.strip() for line in done.stdout.partition("still fails:\n")[2].splitlines()]


@pytest.fixture
def explain(cli, smoke_suite, monkeypatch):
    """Return the smallest set for a built-in case with OPTIONS, if `cause_of(case)` gives each trial's verdict."""

    def run(cause_of, **keys):
        def judge(jobs, baseline, case):
            if cause := cause_of(case):
                return CaseResult(case.name, "failed", findings=[found(cause, 1, None, "It differs.", None)])
            return CaseResult(case.name, "passed")

        monkeypatch.setattr("convcheck.api.explain.judge", judge)
        suite = smoke_suite({"name": "bad", **OPTIONS, **keys}, {"name": "good"})
        return smallest_set(cli("explain", suite, "-k", "bad"))

    return run


@only_experiments()
def test_the_harmless_flags_of_a_command_are_dropped(cli, project):
    project({"bad": {"command": "python mlp.py parts=2 fp16 scale=0.001953125", "precision": "fp16"}})
    assert smallest_set(cli("explain", "mlp.yaml")) == ["fp16", "scale=0.001953125"]


def test_the_harmless_options_of_a_built_in_case_are_dropped(explain):
    needed = explain(lambda case: case.precision == "fp16" and case.loss_scale == 2**-10 and "gradient-underflow")
    assert needed == ["loss_scale: 0.0009765625", "precision: fp16"]


def test_a_resume_that_forgets_state_is_kept(explain):
    assert explain(lambda case: case.plant.forget and "resume", plant={"forget": "optimizer"}) == ["resume_at: 5"]


def test_an_option_is_kept_if_the_case_fails_for_another_cause_without_it(explain):
    assert explain(lambda case: "non-finite" if case.channels_last else "curve") == ["channels_last: True"]


def test_an_option_that_only_a_dropped_one_needed_is_tried_again(explain):
    needed = explain(lambda case: case.precision == "fp16" and (case.channels_last or not case.level) and "curve")
    assert needed == ["precision: fp16"]
