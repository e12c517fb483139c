import pytest
from chosen_experiments import only_experiments

from convcheck.judge.jobs import Variation
from convcheck.trace.run_plan import ProbePlan
from convcheck.trace.shadow_events import LossInFp32

REFERENCE = "python by_hand.py"
SUITE = {"steps": 10}


def test_a_loop_with_no_optimizer_is_judged_like_any_other(lab, fewer_twins):
    assert lab.judge("python by_hand.py bf16", REFERENCE, SUITE, strict=True).outcome == "passed"
    with only_experiments():
        lead = lab.judge("python by_hand.py bf16 fast", REFERENCE, SUITE).failures[0]
    assert (lead.cause, lead.step) == ("update-scale", 1)


@pytest.mark.parametrize("way", ["data", "replace", "foreach", "in_place", "own_optimizers"])
def test_every_way_to_write_to_the_weights_gives_the_same_steps(lab, way):
    steps, expected_steps = (lab.watch(f"python by_hand.py {words}").ranks[0].steps for words in (way, ""))
    assert len(steps) == 3
    for step, expected in zip(steps, expected_steps, strict=True):
        assert len(step.updates) == 4
        assert step.updates == pytest.approx(expected.updates, rel=1e-4)
        # This variant scales each gradient in place before the write, where it is measured.
        factor = 0.3 if way == "in_place" else 1
        assert (step.gradient_factor or 1) == factor
        assert step.gradients == pytest.approx({name: factor * x for name, x in expected.gradients.items()}, rel=1e-4)


def test_a_weight_that_is_never_written_has_a_gradient_and_no_update(lab):
    step = lab.watch("python by_hand.py skip_first").ranks[0].steps[0]
    assert (step.gradients["0.weight"] > 0, step.updates["0.weight"]) == (True, 0)


def test_gradients_may_be_unscaled_in_the_update_itself(lab, fewer_twins):
    result = lab.judge("python raw_weights.py in_update", "python raw_weights.py fp32", SUITE, precision="fp16")
    assert (result.outcome, result.findings) == ("passed", [])
    assert 0 < abs(result.loss_gap) < 1e-3


@pytest.mark.parametrize("way", ["in_place", "by_tensor", "foreach", "replace"])
def test_a_scaler_that_never_steps_scales_neither_the_recorded_loss_nor_the_clipping(lab, way):
    steps, expected = (lab.watch(f"python raw_weights.py {words}").ranks[0].steps for words in (way, "fp32"))
    assert [x.loss for x in steps] == pytest.approx([x.loss for x in expected], rel=0.01)
    assert [(x.scale, x.clips[0].scaled) for x in steps] == [(1024, False)] * 3


def test_the_multiplication_inside_clipping_is_not_taken_for_unscaling(lab):
    assert [x.clips[0].scaled for x in lab.watch("python raw_weights.py in_update").ranks[0].steps] == [True] * 3


def test_the_loss_gap_of_plain_tensors_is_the_same_as_with_an_optimizer(lab):
    def measure_gaps(words):
        jobs = lab.jobs(reference={"command": "x"}, cases=[{"name": "x", "command": f"python raw_weights.py {words}"}])
        shadowed = Variation(steps=3, probes=ProbePlan(shadow_steps=[1], gap_steps=[2, 3]))
        (trace,) = jobs.rerun("run", jobs.suite.cases[0], shadowed).ranks
        return {x.step: (x.loss - x.in_fp32) / 1024 for x in trace.probed(LossInFp32)}

    gaps = measure_gaps("in_place")
    assert [step for step, gap in gaps.items() if gap] == [2, 3]
    assert gaps == measure_gaps("in_place optimizer")
