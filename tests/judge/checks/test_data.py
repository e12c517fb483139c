import math
from dataclasses import replace

import pytest
from made_up import INPUTS, evidence, healthy, healthy_ranks, summary, the_finding

from convcheck.judge.checks.data import check_data, compare_batches
from convcheck.trace.events import Inputs
from convcheck.trace.sketches import SEVERAL_FORWARDS

AT_5 = [("data", 5, None, "failure")]


def given(inputs, moved=0.0):
    """Gives a run these rows by key. At step 5, a projection is moved by this share of the norm."""
    run = healthy()
    for record in run.records:
        projection = 100 * moved if record.step == 5 else 0.0
        record.data = {key: Inputs(rows=rows, sketch=[100.0**2, projection]) for key, rows in inputs.items()}
    return run


def findings(run, reference):
    return summary(check_data(evidence(run, reference=reference)))


@pytest.mark.parametrize("world", [1, 2, 4])
def test_ranks_may_split_the_batch(world):
    assert summary(check_data(evidence(*healthy_ranks(world)))) == []


@pytest.mark.parametrize(
    ("key", "rows", "inside", "outside"),
    [("float[16]", 1, 0.033, 0.035), ("float[16]", 256, 0.092, 0.093), ("int[16]", 256, 0.0009, 0.0011)],
)
def test_inputs_may_differ_by_their_rounding(key, rows, inside, outside):
    assert findings(given({key: rows}, inside), given({key: rows})) == []
    assert findings(given({key: rows}, outside), given({key: rows})) == AT_5


def test_another_number_of_samples():
    run = healthy()
    run.at(5).data[INPUTS].rows = 63
    assert findings(run, healthy()) == AT_5
    assert the_finding(check_data(evidence(run))).expected == "64 samples"


def test_inputs_that_are_not_finite_are_left_to_another_check():
    assert findings(given({INPUTS: 64}, math.nan), given({INPUTS: 64})) == []


def test_a_further_input_hides_nothing():
    assert findings(given({INPUTS: 64, "int[]": 64}, 1.0), given({INPUTS: 64})) == AT_5


@pytest.mark.parametrize("inputs", [{}, {"float[17]": 64}, {INPUTS: 32, "float[17]": 32}])
def test_inputs_of_other_shapes_are_not_checked(inputs):
    assert findings(given(inputs), given({INPUTS: 64})) == [("data", "not checked")]


def batch(**projections):
    """Each input's projection at step 5, by a key such as `int_2` for the second of integers. It is 0 elsewhere."""
    run = healthy()
    for record in run.records:
        record.data = {}
        for name, moved in projections.items():
            kind, _, nth = name.partition("_")
            size = moved * (record.step == 5)
            record.data[f"{kind}[16]" + f"#{nth}" * bool(nth)] = Inputs(rows=64, sketch=[100.0**2, size])
    return run


def leaving_its_band(run, step=5):
    return run.multiply("loss", 2, since=step)


SUSPECT_AT_5 = [("data", 5, None, "silent suspect")]


def test_every_input_of_one_shape_counts_in_any_order():
    assert findings(batch(int=10, int_2=30), batch(int=10, int_2=20)) == AT_5
    assert findings(batch(int=20, int_2=10), batch(int=10, int_2=20)) == []


def test_one_run_may_pass_fewer_inputs_as_older_baselines_seem_to():
    assert findings(batch(int=20, int_2=10), batch(int=10)) == findings(batch(int=20), batch(int=10, int_2=20)) == []
    assert findings(batch(int=20, int_2=30), batch(int=10)) == AT_5


def test_an_input_of_another_dtype_is_compared_and_may_be_rounded():
    assert findings(leaving_its_band(batch(float=12)), batch(int=10)) == []
    assert findings(leaving_its_band(batch(float=90)), batch(int=10)) == SUSPECT_AT_5


@pytest.mark.parametrize(("departs", "expected"), [(4, []), (7, SUSPECT_AT_5), (8, []), (99, [])])
def test_what_may_be_the_same_data_in_other_units_is_blamed_only_for_what_follows_at_once(departs, expected):
    assert findings(leaving_its_band(batch(int=90), departs), batch(float=10)) == expected


def test_a_mask_that_is_infinite_in_the_reference_is_no_difference():
    assert findings(batch(float=10), batch(float=math.inf)) == []


def not_exact(run, *keys):
    for record in run.records:
        for key in keys:
            (record.data | record.targets)[key].exact = False
    return run


def test_an_input_that_depends_on_the_weights_is_left_out_alone():
    reference = not_exact(batch(float=10, float_2=50), "float[16]#2")
    assert findings(batch(float=10, float_2=90), reference) == [("some of the data", "not checked")]
    assert findings(batch(float=70, float_2=90), reference) == AT_5


def test_it_may_have_any_shape():
    reference = not_exact(given({INPUTS: 64, "int[7]": 3}), "int[7]")
    assert findings(given({INPUTS: 64, "int[9]": 2}, 1.0), reference) == AT_5


def test_all_inputs_may_depend_on_the_weights():
    assert findings(given({INPUTS: 60}), not_exact(healthy(), INPUTS)) == [("data", "not checked")]


def labelled(rows=64, counted=64, hashes=1e9, paired=0.0):
    run = healthy()
    run.at(5).targets = {
        "class labels": Inputs(rows=rows, sketch=[counted, hashes]),
        "class labels by sample": Inputs(rows=64, sketch=[100.0**2, paired]),
    }
    return run


def test_one_other_label_fails():
    assert findings(labelled(), labelled()) == []
    assert findings(labelled(hashes=1e9 + 1), labelled()) == AT_5


def test_a_loss_that_is_written_by_hand_has_no_targets_to_differ():
    assert findings(leaving_its_band(healthy()), labelled()) == []


@pytest.mark.parametrize(("backwards", "expected"), [(1, SUSPECT_AT_5), (2, [])])
def test_another_number_of_labels_counts_only_in_the_references_layout(backwards, expected):
    run = labelled(rows=128, counted=128, hashes=2e9)
    run.at(1).backwards = backwards
    assert findings(run, labelled()) == []
    assert findings(leaving_its_band(run), labelled()) == expected


@pytest.mark.parametrize("change", [{"counted": 60, "hashes": 5.0}, {"paired": 100.0}, {"rows": 80, "paired": 100.0}])
def test_labels_that_are_masked_or_ordered_otherwise_count_if_the_run_departs(change):
    assert findings(labelled(**change), labelled()) == []
    assert findings(leaving_its_band(labelled(**change)), labelled()) == SUSPECT_AT_5


def test_one_of_several_forwards_need_not_be_the_references():
    run, reference = given({INPUTS: 64}, 1.0), given({INPUTS: 64})
    run.at(5).notes[SEVERAL_FORWARDS] = 1
    assert findings(run, reference) == []
    reference.at(5).notes[SEVERAL_FORWARDS] = 1
    assert findings(run, reference) == AT_5


@pytest.mark.parametrize(("hashes", "are_known"), [(1e9, True), (2e9, False)])
def test_targets_that_rounding_may_change_are_known_where_they_match(hashes, are_known):
    expected = labelled().at(5)
    expected.targets = {key: replace(x, exact=False) for key, x in expected.targets.items()}
    compared = compare_batches(labelled(hashes=hashes).at(5), expected)
    assert (compared.targets, compared.differences) == (are_known, [])
