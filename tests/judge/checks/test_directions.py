from dataclasses import replace

import pytest
from made_up import TENSORS, baseline, evidence, healthy, healthy_ranks, rerun, summary, the_finding

from convcheck.baseline import store
from convcheck.baseline.change import Change
from convcheck.judge.checks.bands import check_directions
from convcheck.judge.diagnosis import diagnose
from convcheck.judge.evidence import Purpose
from convcheck.judge.notes import notes_on
from convcheck.suite.schema import Case

HEAD = ["head.weight"]


def said(*ranks, **options):
    return summary(check_directions(evidence(*ranks, **options)))


def causes(*ranks, **options):
    return [finding.cause for finding in diagnose(evidence(*ranks, **options)).findings]


@pytest.mark.parametrize(
    ("part", "tensor", "spread", "limit"),
    [
        ("gradient", "head.weight", 0.005, 0.025),  # five times the twins' distance
        ("gradient", "head.weight", 0.0001, 0.01),
        ("update", "head.weight", 0.02, 0.1),
        ("update", "head.weight", 0.0001, 0.05),
        ("update", "head.bias", 0.0001, 2 * (3 / 256) ** 0.5),  # three elements that go the other way
    ],
)
def test_how_far_a_tensor_may_be_turned(part, tensor, spread, limit):
    within, beyond = (healthy().turn(part, x * limit, since=2, only=[tensor]) for x in (0.98, 1.02))
    assert said(within, baseline=baseline(spread=spread)) == []
    assert said(beyond, baseline=baseline(spread=spread)) == [(f"{part}-direction", 2, tensor, "failure")]


def test_the_last_tensor_that_is_turned_is_named():
    finding = the_finding(check_directions(evidence(healthy().turn("gradient", 0.04, only=TENSORS[:2]))))
    assert finding.seen == (
        "The gradient of first.bias has the right size and is turned by 4%, though the loss agrees; "
        "rounding explains up to 2.5%. 1 more tensor is affected."
    )


def test_only_what_parts_first_is_a_cause():
    assert causes(healthy().turn("gradient", 0.3).turn("update", 0.5)) == ["gradient-direction", "curve"]
    assert causes(healthy().turn("gradient", 0.3, since=2).turn("update", 0.5)) == ["update-direction", "curve"]
    assert causes(healthy().turn("gradient", 0.3).multiply("loss", 2)) == ["curve"]
    assert causes(healthy().turn("gradient", 0.3, since=2).multiply("updates", 2)) == ["update-scale", "curve"]
    assert causes(healthy().turn("gradient", 0.3).multiply("gradients", 2, since=5)) == ["gradient-direction", "curve"]


@pytest.mark.parametrize(("factor", "lead"), [(1.29, "gradient-direction"), (1.31, "curve")])
def test_the_turn_must_outweigh_the_change_in_size(factor, lead):
    run = healthy().turn("gradient", 0.3, only=HEAD).multiply("gradients", factor, only=HEAD)
    assert causes(run, baseline=baseline(spread=0.001))[0] == lead


@pytest.mark.parametrize(("factor", "words"), [(1.049, "has the right size"), (1.06, "is 6% off in size")])
def test_a_size_is_called_right_only_within_a_twentieth(factor, words):
    run = healthy().turn("gradient", 0.3, only=HEAD).multiply("gradients", factor, only=HEAD)
    assert words in the_finding(check_directions(evidence(run, baseline=baseline(spread=0.001)))).seen


@pytest.mark.parametrize(("turned", "lead"), [(TENSORS, "curve"), (HEAD, "gradient-direction")])
def test_where_a_batch_is_split_a_turn_all_over_may_be_of_the_parts_weights(turned, lead):
    assert causes(*(run.turn("gradient", 0.3, only=turned) for run in healthy_ranks()))[0] == lead


def test_a_turn_by_chance_is_a_note():
    seen = evidence(healthy().turn("gradient", 0.3), reruns=[rerun(Purpose.CONFIRMING, healthy())])
    assert diagnose(seen).findings == []
    assert [x.kind for x in notes_on(Case(name="x"), seen)].count("chance") == 1
    assert "chance" not in [x.kind for x in notes_on(Case(name="x"), seen, fails=True)]


@pytest.mark.parametrize(("distance", "way", "fails"), [(0.013, 1, True), (0.012, 1, False), (0.3, -1, False)])
def test_confirming_reruns_must_turn_half_as_far_the_same_way(distance, way, fails):
    reruns = [rerun(Purpose.CONFIRMING, healthy().turn("gradient", distance, way=way))]
    assert causes(healthy().turn("gradient", 0.3), reruns=reruns) == (["gradient-direction", "curve"] if fails else [])


def test_after_skipped_steps_the_replay_gives_the_directions():
    def skipping():
        return healthy("fp16", skipped=(1, 2, 3, 4))

    replay = [rerun(Purpose.REPLAY, skipping().turn("gradient", 1.0))]
    assert said(skipping().turn("gradient", 1.0), reruns=replay) == []
    assert said(skipping(), reruns=replay) == [("gradient-direction", 5, "head.bias", "failure")]


def test_an_intended_turn_excuses_its_echoes_and_nothing_else():
    both = healthy().turn("gradient", 0.3).turn("update", 0.5)
    assert causes(both, intended=["gradient-direction"]) == []
    assert causes(both, intended=["update-direction"])[0] == "gradient-direction"
    assert causes(healthy().turn("update", 0.5).turn("gradient", 0.3, since=2), intended=["update-direction"]) == []
    assert causes(both.multiply("updates", 2), intended=["gradient-direction"])[0] == "update-scale"


@pytest.mark.parametrize(("share", "judged"), [(0.9e-4, False), (1.1e-4, True)])
def test_what_is_left_of_a_cancellation_has_no_direction(share, judged):
    def run():
        return healthy().multiply("gradients", share * 3**0.5, only=HEAD)

    assert bool(said(run().turn("gradient", 1.4, only=HEAD), reference=run())) == judged


def test_a_baseline_without_directions_does_not_check_them():
    assert said(healthy().turn("gradient", 1), baseline=replace(baseline(), early={})) == [
        ("directions", "not checked")
    ]


def test_twins_that_point_anywhere_check_nothing():
    assert said(healthy(), baseline=baseline(spread=0.28)) == []
    expected = [("gradient-direction", "not checked"), ("update-direction", "not checked")]
    assert said(healthy(), baseline=baseline(spread=0.29)) == expected


def test_directions_are_stored_on_one_line_each():
    stored = baseline()
    text = store.dumps(stored)
    assert store.loads(text).early == stored.early
    (line,) = (x for x in text.splitlines() if '"gradient turn:head.bias"' in x)
    assert ('"steps":[1,2,3]' in line, '"spreads"' in line, "null" in line) == (True, True, False)


def test_a_refresh_says_that_the_reference_has_turned():
    (remark,) = Change(baseline(), baseline(healthy().turn("gradient", 0.3, only=HEAD))).remarks
    assert remark.endswith("at step 1, in the turn in the gradient of head.weight.")
    (remark,) = Change(replace(baseline(), early={}), baseline()).remarks
    assert remark == "The new reference stays within the old bands."


@pytest.mark.parametrize(
    ("words", "cause", "tensor"),
    [("bf16 detached", "gradient-direction", "first."), ("bf16 transposed", "update-direction", "head.weight")],
)
def test_a_real_run(lab, words, cause, tensor):
    lead = lab.judge(f"python own_optimizer.py {words}", "python own_optimizer.py").findings[0]
    assert (lead.cause, lead.step, lead.where.startswith(tensor)) == (cause, 1, True)
