"""What the twins do not repeat is not exact, and everything else stays so."""

import pytest
from made_up import INPUTS, healthy

from convcheck.baseline.calibration import calibrated
from convcheck.trace.events import Inputs

STATE = "float[4]"


def with_state(moved=0.0, rows=1):
    run = healthy()
    for record in run.records:
        record.data[STATE] = Inputs(rows=1, sketch=[100.0**2, 0.0])
    run.at(9).data[STATE] = Inputs(rows=rows, sketch=[100.0**2, 100 * moved])
    return run


def inexact(trace, step=1):
    record = trace.steps[step - 1]
    return [key for key, x in (record.data | record.targets).items() if not x.exact]


def test_twins_that_agree_change_nothing():
    assert calibrated(healthy(), healthy(), [healthy()]).records == healthy().records


@pytest.mark.parametrize(
    ("twin", "keys"), [({"moved": 0.011}, []), ({"moved": 0.012}, [STATE]), ({"rows": 2}, [STATE])]
)
def test_an_input_that_one_twin_moves_is_dropped_alone_at_every_step(twin, keys):
    assert inexact(calibrated(with_state(), with_state(), [with_state(), with_state(**twin)])) == keys


def test_an_input_whose_length_varies_is_dropped_at_every_length():
    reference, twin = healthy(), healthy()
    for run, length in ((reference, 7), (twin, 8)):
        run.at(1).data["float[3]"] = run.at(2).data[f"float[{length}]"] = Inputs(rows=4, sketch=[1.0, 1.0])
    assert inexact(calibrated(reference, reference, [twin])) == ["float[3]"]
    assert INPUTS in reference.at(1).data


def test_sampled_targets_are_dropped():
    reference, twin = healthy(), healthy()
    for run, hashes in ((reference, 1e9), (twin, 1e9 + 1)):
        run.at(1).targets = {"class labels": Inputs(rows=64, sketch=[64, hashes])}
    assert inexact(calibrated(reference, reference, [twin])) == ["class labels"]


def test_a_gradient_that_only_some_runs_have_is_sporadic():
    reference, twin = healthy(), healthy()
    del reference.at(2).gradients["head.bias"], reference.at(3).gradients["head.bias"]
    del twin.at(3).gradients["head.bias"]
    twin.at(4).gradients["first.bias"] = 0.0
    sporadic = {x.step: x.sporadic for x in calibrated(reference, reference, [twin]).records if x.sporadic}
    assert sporadic == {2: ["head.bias"], 4: ["first.bias"]}
