import pytest
from made_up import evidence, healthy, summary

from convcheck.judge.checks.model import check_starting_weights
from convcheck.judge.diagnosis import diagnose
from convcheck.trace.events import Masters

FAILS = [("starting-weights", 1, "head.bias", "failure")]


def starting_from(sketch):
    run = healthy()
    run.tensor("head.bias").start = sketch
    return run


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([100.0, 0.29], [100.0, 0.0], []),  # a projection may move by 3% of the norm
        ([100.0, 0.31], [100.0, 0.0], FAILS),
        ([9.71**2, 0.0], [100.0, 0.0], []),  # and so may the norm
        ([9.69**2, 0.0], [100.0, 0.0], FAILS),
        ([0.0, 0.9e-6], [0.0, 0.0], []),
        ([0.0, 1.1e-6], [0.0, 0.0], FAILS),
        ([], [100.0, 0.0], []),  # a tensor on the meta device has no values
    ],
)
def test_starting_weights_may_differ_by_their_rounding(ours, theirs, expected):
    assert summary(check_starting_weights(evidence(starting_from(ours), reference=starting_from(theirs)))) == expected


def test_a_tensor_that_only_one_side_has_is_left_to_another_check():
    run = healthy()
    del run.models[0].tensors["head.bias"]
    assert (
        summary(check_starting_weights(evidence(run)))
        == summary(check_starting_weights(evidence(healthy(), reference=run)))
        == []
    )


@pytest.mark.parametrize(("step", "of_masters"), [(1, True), (20, False)])
def test_masters_that_were_copied_before_the_weights_were_loaded(step, of_masters):
    run = starting_from([100.0, 9.0]).with_probes(Masters(step=step, apart={"head.bias": 1.4}))
    findings = diagnose(evidence(run, reference=starting_from([100.0, 0.0]))).findings
    assert ("Copy the model into its masters" in findings[0].message) == of_masters
    assert ("stale-weights" in [x.cause for x in findings]) != of_masters


@pytest.mark.parametrize(
    ("theirs", "words"),
    [(None, "here, and not quantised in the reference"), ("NF4Tensor", "to other values than in the reference")],
)
def test_a_quantised_base_is_part_of_the_model(theirs, words):
    run, reference = starting_from([100.0, 1.0]), starting_from([100.0, 0.0])
    run.tensor("head.bias").quantised, reference.tensor("head.bias").quantised = "NF4Tensor", theirs
    (finding,) = check_starting_weights(evidence(run, reference=reference))
    assert finding.seen == f"head.bias is quantised (NF4Tensor) {words}."
