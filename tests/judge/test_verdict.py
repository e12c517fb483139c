import json
from dataclasses import replace

import pytest
from chosen_experiments import only_experiments
from made_up import INPUTS, baseline, headroom, healthy
from made_up_verdicts import healthy_reference, judge_made_up

import convcheck
from convcheck.judge.experiments.reference import TodaysReference
from convcheck.judge.experiments.reruns import OtherSeeds, RequestedRepeat, WithoutResume
from convcheck.judge.verdict import judge_alone


def with_another_decay(_):
    run = healthy("fp16").multiply("loss", 1.5, since=8)
    run.at(1).groups[0]["weight_decay"] = 0.5
    return run


def test_an_expected_cause_passes_and_stays_listed(lab):
    result = judge_made_up(lab, with_another_decay, expect="settings")
    assert (result.outcome, result.cause) == ("passed", "settings")


def test_a_secondary_finding_does_not_satisfy_expect(lab):
    result = judge_made_up(lab, with_another_decay, expect="curve")
    assert result.outcome == "failed"
    assert "curve" in [finding.cause for finding in result.findings]


def test_a_healthy_case_fails_its_expectation(lab):
    result = judge_made_up(lab, lambda _: healthy("fp16"), expect="curve")
    assert (result.outcome, result.cause) == ("failed", "unexpected-pass")


@pytest.mark.parametrize(
    ("skips", "probes", "outcome", "cause"),
    [
        (16, [], "error", None),
        (20, [], "error", None),
        (20, [headroom(overflows=True, highest=-22)], "error", None),
        (20, [headroom(overflows=True, highest=None)], "failed", "scale-collapse"),
    ],
)
def test_a_scale_that_is_still_settling_is_not_judged_unless_no_scale_helps(lab, skips, probes, outcome, cause):
    run = replace(healthy("fp16", skipped=range(1, skips + 1)), probes=probes)
    for step in run.records:  # as in DeepSpeed, the first overflow leaves the scale as it is
        step.scale, step.scaler = 2.0 ** (32 - min(max(step.step - 2, 0), skips - 1)), None
    result = judge_made_up(lab, lambda _: run)
    assert (result.outcome, result.cause) == (outcome, cause)
    assert cause or ("2^32" in result.reason and "`steps:`" in result.reason)


def test_a_crash_does_not_satisfy_expect(lab):
    assert lab.mlp("at=3 do=1/0", expect="curve").outcome == "error"


def test_a_finding_quotes_its_source_line_with_secrets_masked(lab):
    line = 'x = model(inputs).float().neg().abs().neg().log(); api_key = "sk-proj-Ab3dEf6hIj9lMn2pQr5tUv8x"'
    program = "import torch\nmodel, inputs = torch.nn.Linear(2, 2), torch.ones(4, 2)\n"
    program += f"optimizer = torch.optim.SGD(model.parameters(), 0.1)\nfor _ in range(20):\n    {line}\n"
    (lab.programs / "quoted.py").write_text(program + "    x.sum().backward(); optimizer.step()\n")
    jobs = lab.jobs(reference={"command": "x"}, cases=[{"name": "case", "command": "python quoted.py"}])
    finding = judge_alone(jobs, jobs.suite.cases[0], jobs.run(jobs.suite.cases[0]), "No reference.").findings[0]
    assert (finding.cause, finding.source) == ("non-finite", "quoted.py:5")
    assert finding.source_text.startswith(line.partition(";")[0]) and "Ab3dEf" not in finding.source_text


@only_experiments(OtherSeeds)
def test_a_case_with_several_seeds_reports_which_of_them_fail(lab):
    odd_seeds_break = "at=3 'do=torch.initial_seed() % 2 and bare.head.bias.data.fill_(torch.nan)'"
    result = lab.mlp(odd_seeds_break, seeds=4)
    assert (result.outcome, result.seeds, result.seeds_failed) == ("failed", 4, 2)
    assert "2 of 4 seeds fail (seed 1, 3)." in result.findings[0].message


def test_a_program_that_stops_itself_on_a_nan_fails(lab):
    result = lab.mlp("fp16 bad_log at=12 do=sys.exit(1)")
    assert (result.outcome, result.cause) == ("failed", "non-finite")


def test_a_replay_does_not_hide_a_regression_of_the_reference(lab):
    """The case and the current reference share a fault, so they match each other but not the baseline."""
    result = judge_made_up(
        lab,
        lambda _: healthy("fp16", skipped=[2]).multiply("loss", 1.3),
        lambda run_plan: healthy_reference(run_plan).multiply("loss", 1.3),
    )
    assert result.outcome == "failed"
    assert "The fp32 reference itself no longer matches" in result.findings[0].message


def with_other_weights(run):
    run.tensor("first.weight").start = [200.0, 50.0]
    return run


def with_other_data(run):
    run.at(1).data[INPUTS].sketch = [2048.0, 500.0]
    return run


@pytest.mark.parametrize(("change", "cause"), [(with_other_weights, "starting-weights"), (with_other_data, "data")])
def test_different_initial_weights_or_data_fail_unless_the_environment_changed(lab, change, cause):
    def judged(stored):
        return judge_made_up(lab, lambda _: change(healthy("fp16")), lambda x: change(healthy_reference(x)), stored)

    stored = baseline()
    assert judged(stored).cause == cause
    moved = judged(replace(stored, provenance=stored.provenance | {"torch": "2.0.0"}))
    assert moved.outcome == "error"
    assert "not comparable" in moved.reason


@only_experiments(TodaysReference)
def test_a_changed_library_excuses_no_fault_and_is_named(lab):
    stored = lab.baseline()
    result = lab.mlp("fp16 seed=1", baseline=replace(stored, provenance=stored.provenance | {"torch": "2.0.0"}))
    assert result.cause == "starting-weights"
    assert "Changed from the reference's run: torch 2.0.0 to" in result.findings[0].message


@only_experiments()
def test_a_layout_that_changes_the_arithmetic_is_named(lab, fewer_twins):
    result = lab.mlp("bn fp16 parts=4")
    assert result.outcome == "failed"
    assert "splits the batch in the same way" in result.findings[0].message


def jumping_by_chance(run_plan, skipped=()):
    """Like a ReLU at its kink, the jump at step 9 depends on one rounding, so it does not happen with any other."""
    if run_plan.numerics.twin:
        return healthy("fp16")
    return healthy("fp16", skipped=skipped).multiply("loss", 1.5, since=9, until=10)


def test_a_departure_that_disappears_with_different_rounding_is_only_a_note(lab):
    result = judge_made_up(lab, jumping_by_chance)
    assert (result.outcome, result.band_used > 1) == ("passed", True)
    assert result.findings == []
    assert [note.startswith("At step 10, the loss") for note in result.notes_of("chance")] == [True]


def test_a_chance_departure_hides_no_later_fault(lab):
    result = judge_made_up(lab, lambda x: jumping_by_chance(x).multiply("gradients", 9, since=15, only=["head.bias"]))
    assert (result.outcome, result.findings[0].step) == ("failed", 15)


def test_a_fault_that_needs_an_overflow_is_not_excused_by_reruns_without_one(lab):
    result = judge_made_up(lab, lambda run_plan: jumping_by_chance(run_plan, skipped=[8]))
    assert (result.cause, result.findings[0].step) == ("curve", 9)


@only_experiments(RequestedRepeat)
def test_without_determinism_a_repeat_need_only_agree_within_rounding(lab):
    loose = {"deterministic": False}
    assert lab.mlp("jitter=1e-6", repeat=True).cause == "nondeterministic"
    assert lab.judge("python mlp.py jitter=1e-6", baseline=lab.baseline(), suite=loose, repeat=True).outcome == "passed"
    unseeded = "python mlp.py at=1 'do=torch.manual_seed(time.time_ns()); bare.head.reset_parameters()'"
    assert lab.judge(unseeded, baseline=lab.baseline(), suite=loose, repeat=True).cause == "nondeterministic"


@pytest.mark.slow
@only_experiments(WithoutResume)
def test_without_determinism_a_resume_is_still_judged(smoke_suite, tmp_path):
    case = {"precision": "fp16", "initial_scale": 1024, "resume_at": 9}
    suite = smoke_suite(*({"name": str(x), "plant": {"forget": x}, **case} for x in (None, "optimizer", "scaler")))
    suite.write_text(json.dumps(json.loads(suite.read_text()) | {"deterministic": False}))
    results = convcheck.run(suite, device="cpu", out=tmp_path / "out").cases
    assert [(x.cause, x.reason) for x in results] == [(None, None), ("resume", None), ("resume", None)]
