from dataclasses import replace

import pytest
from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.checks.optimizer import check_optimizer_steps
from convcheck.trace.events import Call, OptimizerState


def said(run, **options):
    return summary(check_optimizer_steps(evidence(run, **options)))


def reset_at(step, run=None):
    run = run or healthy()
    for count, record in enumerate(run.since(step)):
        record.state = OptimizerState(tensors=4, sizes={"step": count, "exp_avg": 0.1})
    run.at(step).state = OptimizerState(tensors=0)
    return run


def from_a_checkpoint():
    run = healthy()
    for record in run.records:
        record.state = OptimizerState(tensors=4, sizes={"step": 500 + record.step, "exp_avg": 0.1})
    return run


def test_healthy():
    assert said(healthy()) == said(healthy("fp16", skipped=(1, 2, 9))) == []


@pytest.mark.parametrize("step", [2, 12])
def test_state_that_is_lost_in_mid_run(step):
    assert said(reset_at(step)) == [("resume", step, None, "failure")]
    assert "has lost its state (step, exp_avg)" in the_finding(check_optimizer_steps(evidence(reset_at(step)))).seen


def test_state_that_a_checkpoint_did_not_bring():
    finding = the_finding(check_optimizer_steps(evidence(healthy(), reference=from_a_checkpoint())))
    assert (finding.cause, finding.step) == ("resume", 1)
    assert finding.seen == "The optimizer starts with no state (step, exp_avg). The reference's has it for 4 tensors."


def test_state_that_only_some_tensors_lose():
    run = healthy()
    run.at(7).state.tensors = 3
    assert said(run) == [("resume", 7, None, "failure")]


def test_a_reset_within_a_step_shows_in_the_next_steps_count():
    run = reset_at(12)
    run.at(12).state = healthy().at(12).state
    assert said(run) == [("resume", 12, None, "failure")]


def test_state_that_is_zeroed_in_place_is_a_suspect():
    run = healthy()
    run.at(7).state.sizes["exp_avg"] = 0.0
    assert said(run) == [("resume", 7, None, "silent suspect")]


def test_a_reset_that_the_reference_has_too_is_meant():
    assert said(reset_at(12), reference=reset_at(12)) == []
    assert said(reset_at(12, healthy("fp16", skipped=(1, 2))), reference=reset_at(12)) == []
    assert said(reset_at(14, healthy("fp16", skipped=(1, 2))), reference=reset_at(12)) == []


def test_another_class_may_keep_its_state_elsewhere():
    run = reset_at(12)
    run.models[0].optimizer_class = "Wrapper"
    assert said(run) == []


def with_backwards(*pattern):
    run = healthy()
    for record in run.records:
        record.backwards = pattern[(record.step - 1) % len(pattern)]
    return run


def test_two_steps_for_one_backward():
    assert said(with_backwards(1, 0)) == [("update-scale", 2, None, "failure")]
    assert said(with_backwards(1, 0), reference=with_backwards(1, 0)) == []
    assert said(with_backwards(0)) == []


@pytest.mark.parametrize(
    ("words", "cause", "step", "seen"),
    [
        ("reset=7", "resume", 7, "has lost its state (step, mean, square)"),
        ("twice", "update-scale", 2, "steps twice for one backward"),
        ("rule=sign", "settings", 1, "rule is 'sign' for first.weight, and None in the reference"),
    ],
)
def test_a_real_run(lab, repository, words, cause, step, seen):
    lead = lab.judge(f"python own_optimizer.py {words}", "python own_optimizer.py").failures[0]
    assert (lead.cause, lead.step, seen in lead.seen) == (cause, step, True), lead
    if words == "twice":
        last_line = len((repository / "tests" / "programs" / "own_optimizer.py").read_text().splitlines())
        assert lead.source == f"own_optimizer.py:{last_line}"


def test_a_new_optimizer_that_lacks_the_state_is_named_by_its_line():
    run = reset_at(12)
    run.models.append(replace(run.models[0], step=12, rebuilt=True, built=Call(source="train.py:30")))
    assert [x.source for x in check_optimizer_steps(evidence(run))] == ["train.py:30"]
