"""A reference must earn its place."""

import pytest

from convcheck.core.errors import RefreshRefused, RunError
from convcheck.judge.record import record

UNFIT = [
    ("bf16", "not really fp32.*100% bf16"),
    ("jitter=1e-5", "does not repeat"),
    ("lr=1e-7", "does not learn"),
    ("lr=0", "does not learn"),
    ("lr=3", "recipe-unstable"),
    ("at=5 do=bare.head.bias.data.fill_(torch.nan)", "non-finite.*step 5"),
    ("forked_ranks bypass", "rank-divergence"),
]


@pytest.mark.parametrize(("words", "why"), UNFIT)
def test_an_unfit_reference_is_refused(lab, words, why):
    with pytest.raises(RefreshRefused, match=why):
        lab.baseline(f"python mlp.py {words}")


def test_a_reference_that_crashes_is_an_error_with_its_log(lab):
    with pytest.raises(RunError, match=r"(?s)The reference did not finish.*ZeroDivisionError"):
        lab.baseline("python mlp.py at=2 do=1/0")


def test_force_fp32_gives_the_reference_of_a_program_with_no_fp32_flag(lab):
    forced = record(lab.jobs(reference={"command": "python mlp.py fp16", "force_fp32": True}))
    assert forced.reference.records[-1].digests == lab.baseline().reference.records[-1].digests
