import pytest

REFERENCE = "python by_hand.py"


def test_a_loop_with_no_optimizer_is_judged_like_any_other(lab):
    assert lab.judge("python by_hand.py bf16", REFERENCE, strict=True).outcome == "passed"
    lead = lab.judge("python by_hand.py bf16 fast", REFERENCE).failures[0]
    assert (lead.cause, lead.step) == ("update-scale", 1)


@pytest.mark.parametrize("way", ["data", "replace", "foreach", "in_place"])
def test_every_way_to_write_to_the_weights_gives_the_same_steps(lab, way):
    ours, theirs = (lab.watch(f"python by_hand.py {words}").ranks[0].steps for words in (way, ""))
    assert len(ours) == 3
    for step, expected in zip(ours, theirs, strict=True):
        assert len(step.updates) == 4
        assert step.updates == pytest.approx(expected.updates, rel=1e-4)
        # Scaled in place, a gradient is measured as the write finds it.
        factor = 0.3 if way == "in_place" else 1
        assert step.gradients == pytest.approx({name: factor * x for name, x in expected.gradients.items()}, rel=1e-4)


def test_a_weight_that_is_never_written_has_a_gradient_and_no_update(lab):
    step = lab.watch("python by_hand.py skip_first").ranks[0].steps[0]
    assert (step.gradients["0.weight"] > 0, step.updates["0.weight"]) == (True, 0)
