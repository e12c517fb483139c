import pytest
from chosen_experiments import only_experiments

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
