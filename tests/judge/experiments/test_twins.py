import numpy as np
import pytest
from chosen_experiments import only_experiments
from made_up import TENSORS, away, baseline, evidence, healthy
from made_up_investigations import investigation

from convcheck.baseline.build import with_twins
from convcheck.baseline.half_weights import starts_on_grid
from convcheck.core.errors import ConvcheckWarning
from convcheck.judge.experiments.twins import HalfWeightTwins, MissingTwins
from convcheck.trace.signals import LOSS


def holding(dtype, precision="bf16", only=TENSORS):
    run = healthy(precision)
    for name in TENSORS:
        run.tensor(name).start_holds = dtype if name in only else "float32"
    return run


@pytest.mark.parametrize(
    ("dtype", "precision", "on_grid"),
    [("bfloat16", "bf16", True), ("bfloat16", "fp16", True), ("float16", "bf16", False), ("bfloat16", "fp32", False)],
)
def test_initial_weights_are_representable_in_their_own_half_format_and_in_finer_ones(dtype, precision, on_grid):
    assert starts_on_grid(holding(dtype, precision), precision) == on_grid


def test_a_few_rounded_tensors_or_zeros_do_not_count_as_half_precision_initial_weights():
    assert not starts_on_grid(holding("bfloat16", only=["first.weight", "head.bias"]), "bf16")
    run = holding("bfloat16", only=["head.weight"])
    assert starts_on_grid(run, "bf16")
    run.tensor("head.weight").start = [0.0, 0.0]
    assert not starts_on_grid(run, "bf16")


@pytest.mark.parametrize(
    ("dtype", "since", "may"), [("bfloat16", 2, True), ("bfloat16", 1, False), ("float32", 2, False)]
)
def test_half_weight_twins_are_needed_only_for_a_departure_after_the_first_update(dtype, since, may):
    assert (
        HalfWeightTwins().is_needed(investigation(evidence(holding(dtype).turn("gradient", 0.3, since=since)))) == may
    )


def test_new_twins_set_the_width_of_the_bands_but_not_their_centre():
    moved = [healthy().multiply("loss", 2 * factor) for factor in (1, away(4), away(-4))]
    own = with_twins(baseline(), "bf16", moved[:1], [[run] for run in moved[1:]])
    assert np.allclose(own.spreads["bf16"][LOSS].deviation, 4 * own.spreads["fp16"][LOSS].deviation, rtol=0.01)
    assert not evidence(healthy("bf16").multiply("loss", away(20), since=19), baseline=own).comparison.departures
    assert evidence(healthy("bf16").multiply("loss", 2), baseline=own).comparison.departures


@only_experiments(MissingTwins)
def test_a_case_in_another_format_makes_its_own_twins_and_says_so(lab):
    stored = lab.baseline(formats=["fp16"])
    assert list(stored.spreads) == ["fp16"]
    with pytest.warns(ConvcheckWarning, match="no bf16 twins"):
        result = lab.mlp("bf16", baseline=stored)
    assert (result.outcome, result.band_used) == ("passed", pytest.approx(lab.mlp("bf16").band_used, rel=0.1))
    assert lab.mlp("bf16 held_out=1.2", baseline=stored).cause == "held-out"


@only_experiments(MissingTwins)
def test_a_case_that_fails_without_bands_makes_no_twins(lab):
    result = lab.mlp("bf16 seed=1", baseline=lab.baseline(formats=["fp16"]))
    assert (result.cause, result.twin_folders) == ("starting-weights", [])
