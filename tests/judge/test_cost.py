"""Runs that cannot change a verdict are not made."""

from pathlib import Path

import pytest

from convcheck.core.errors import ConvcheckWarning
from convcheck.judge.record import formats_of
from convcheck.trace.reader import read_run


@pytest.mark.parametrize(
    ("precisions", "formats"), [(["bf16"], ["bf16"]), (["fp32", "fp16"], ["fp16"]), (["fp8", "fp32"], ["fp16", "bf16"])]
)
def test_twins_are_recorded_for_the_formats_in_use(lab, precisions, formats):
    cases = [{"name": x, "precision": x, "command": "x"} for x in precisions]
    assert formats_of(lab.jobs(reference={"command": "x"}, cases=cases).suite) == formats


def test_a_case_in_another_format_makes_its_own_twins_and_says_so(lab):
    stored = lab.baseline(formats=["fp16"])
    assert list(stored.spreads) == ["fp16"]
    with pytest.warns(ConvcheckWarning, match="no bf16 twins, so this run made them"):
        result = lab.mlp("bf16", baseline=stored)
    assert (result.outcome, result.band_used) == ("passed", pytest.approx(lab.mlp("bf16").band_used, rel=0.1))
    assert lab.mlp("bf16 held_out=1.2", baseline=stored).cause == "held-out"


def test_a_case_that_fails_without_bands_makes_none(lab):
    result = lab.mlp("bf16 seed=1", baseline=lab.baseline(formats=["fp16"]))
    assert (result.cause, result.twin_folders) == ("starting-weights", [])


def test_a_case_is_stopped_once_its_cause_is_settled(lab):
    result = lab.mlp("fp16 autocast_off at=5 do=time.sleep(300)", timeout=200)
    assert (result.cause, [x.check for x in result.not_checked]) == ("precision-not-applied", ["all after step 2"])
    assert len(read_run(Path(result.folder))[0].steps) <= 4
    assert lab.mlp("fp16 autocast_off").findings == result.findings
