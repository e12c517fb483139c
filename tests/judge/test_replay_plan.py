from made_up import evidence, healthy

from convcheck.judge.replay_plan import replay_plan
from convcheck.trace.events import Clip
from convcheck.trace.run_plan import ReplayedStep


def test_a_healthy_run_needs_no_replay():
    assert replay_plan(evidence(healthy("fp16"))) == []


def test_skipped_steps_are_replayed():
    assert replay_plan(evidence(healthy("fp16", skipped=[4]))) == [ReplayedStep(0, 4, skipped=True)]


def test_another_rate_is_replayed_only_if_it_is_intended():
    run = healthy()
    run.at(3).groups[0]["lr"] = 0.02
    assert replay_plan(evidence(run)) == []
    assert replay_plan(evidence(run, intended=["schedule"])) == [ReplayedStep(0, 3, groups=[{"lr": 0.02}])]


def test_intended_clipping_replaces_the_references_clipping_at_every_step():
    run = healthy(steps=2)
    run.at(2).clips = [Clip(kind="2-norm", limit=0.1)]
    assert [step.clips for step in replay_plan(evidence(run, intended=["clipping"]))] == [[], [("2-norm", 0.1)]]


def test_a_tensor_that_is_meant_to_be_frozen_is_frozen_in_the_replay():
    run = healthy()
    for record in run.records:
        del record.gradients["head.bias"]
    assert replay_plan(evidence(run, intended=["parameters"])) == [ReplayedStep(0, 1, frozen=["head.bias"])]


def test_a_string_setting_of_the_optimizer_is_replayed_only_if_it_is_intended():
    run, reference = healthy("fp16", skipped=(20,)), healthy()
    for ours, theirs in zip(run.records, reference.records, strict=True):
        ours.groups[0]["rule"], theirs.groups[0]["rule"] = "rms", None
    assert not any(step.groups for step in replay_plan(evidence(run, reference=reference)))
    assert replay_plan(evidence(run, reference=reference, intended=["settings"]))[0].groups == [{"rule": "rms"}]
