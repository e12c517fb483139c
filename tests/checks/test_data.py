import math

import pytest
from made_up import INPUTS, evidence, healthy, healthy_ranks, summary, the_finding

from convcheck.checks.data import check
from convcheck.trace.events import Inputs

AT_5 = [("data", 5, None, "failure")]


def given(inputs, moved=0.0):
    """Gives a run these rows by key. At step 5, a projection is moved by this share of the norm."""
    run = healthy()
    for record in run.records:
        projection = 100 * moved if record.step == 5 else 0.0
        record.data = {key: Inputs(rows=rows, sketch=[100.0**2, projection]) for key, rows in inputs.items()}
    return run


def said(run, reference):
    return summary(check(evidence(run, reference=reference)))


@pytest.mark.parametrize("world", [1, 2, 4])
def test_ranks_may_split_the_batch(world):
    assert summary(check(evidence(*healthy_ranks(world)))) == []


@pytest.mark.parametrize(
    ("key", "rows", "inside", "outside"),
    [("float[16]", 1, 0.033, 0.035), ("float[16]", 256, 0.092, 0.093), ("int[16]", 256, 0.0009, 0.0011)],
)
def test_inputs_may_differ_by_their_rounding(key, rows, inside, outside):
    assert said(given({key: rows}, inside), given({key: rows})) == []
    assert said(given({key: rows}, outside), given({key: rows})) == AT_5


def test_another_number_of_samples():
    run = healthy()
    run.at(5).data[INPUTS].rows = 63
    assert said(run, healthy()) == AT_5
    assert the_finding(check(evidence(run))).expected == "64 samples"


def test_inputs_that_are_not_finite_are_left_to_another_check():
    assert said(given({INPUTS: 64}, math.nan), given({INPUTS: 64})) == []


def test_a_further_input_hides_nothing():
    assert said(given({INPUTS: 64, "int[]": 64}, 1.0), given({INPUTS: 64})) == AT_5


@pytest.mark.parametrize("inputs", [{}, {"float[17]": 64}, {INPUTS: 32, "float[17]": 32}])
def test_inputs_of_other_shapes_are_not_checked(inputs):
    assert said(given(inputs), given({INPUTS: 64})) == [("data", "not checked")]
