import math

import pytest
from made_up import evidence, healthy, summary

from convcheck.judge.checks import bands
from convcheck.trace.events import HeldOut


def evaluating(*totals):
    run = healthy()
    run.metrics = {}
    run.probes += [HeldOut(step=5, name="eval_loss", total=total, count=1, samples=[1]) for total in totals]
    return run


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        ([2.0], [1.0], []),
        ([math.nan], [1.0], [("held-out", 5, "eval_loss", "failure")]),
        ([math.nan], [math.nan], []),
        ([], [1.0], [("eval_loss", "not checked")]),
    ],
)
def test_it_is_there_and_finite_where_the_references_is(ours, theirs, said):
    assert summary(bands.check_held_out(evidence(evaluating(*ours), reference=evaluating(*theirs)))) == said
