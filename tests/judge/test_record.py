"""A baseline is recorded only from a reference that is fit to be one."""

import pytest

from convcheck.core.errors import RefreshRefused, RunError
from convcheck.judge.record import formats_of, record

UNFIT = [
    ("bf16 at=5 do=bare.head.bias.data.fill_(torch.nan)", "non-finite.*step 5, in bf16"),
    ("lr=1e-7", "does not learn"),
    ("lr=0", "no step changes a weight"),
    ("lr=3", "recipe-unstable"),
    ("at=5 do=bare.head.bias.data.fill_(torch.nan)", "non-finite.*step 5"),
    ("forked_ranks bypass", "rank-divergence"),
]


@pytest.mark.parametrize(("words", "why"), UNFIT)
def test_an_unfit_reference_is_refused(lab, words, why):
    with pytest.raises(RefreshRefused, match=why):
        lab.baseline(f"python mlp.py {words}", steps=10)


def test_a_reference_that_crashes_is_an_error_with_its_log(lab):
    with pytest.raises(RunError, match=r"(?s)The reference did not finish.*ZeroDivisionError"):
        lab.baseline("python mlp.py at=2 do=1/0")


def test_force_fp32_gives_the_reference_of_a_program_with_no_fp32_flag(lab):
    forced = record(lab.jobs(reference={"command": "python mlp.py fp16", "force_fp32": True}), formats=[])
    assert forced.reference.records[-1].digests == lab.baseline().reference.records[-1].digests


@pytest.mark.parametrize(
    ("precisions", "formats"), [(["bf16"], ["bf16"]), (["fp32", "fp16"], ["fp16"]), (["fp8", "fp32"], ["fp16", "bf16"])]
)
def test_twins_are_recorded_for_the_formats_in_use(lab, precisions, formats):
    cases = [{"name": x, "precision": x, "command": "x"} for x in precisions]
    assert formats_of(lab.jobs(reference={"command": "x"}, cases=cases).suite) == formats
