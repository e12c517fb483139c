import json
import math
from dataclasses import replace

import pytest

from benchmarks.format_cost import labels
from benchmarks.format_cost.scoring import Score, totals
from benchmarks.format_cost.train import build, train
from convcheck import CaseResult
from convcheck.core.findings import found


def program(first, fp32, mixed):
    return labels.Program("x", "regression", "tuning", "bf16", False, first, fp32, mixed)


def verdict(outcome, cause=None):
    severity = "failure" if outcome == "failed" else "warning"
    return CaseResult("x", outcome, findings=[found(cause, 1, None, "seen", None, severity=severity)] if cause else [])


@pytest.mark.parametrize(
    ("first", "fp32", "mixed", "harmed"),
    [
        pytest.param(3, [1, 1, 1], [1.03, 1.03, 1.03], True, id="3% worse"),
        pytest.param(3, [1, 1, 1], [1.01, 1.01, 1.01], False, id="1% worse"),
        pytest.param(3, [1, 1, 1], [0.5, 0.5, 0.5], False, id="better"),
        pytest.param(3, [1, 1, 1], [2, 2, 1], False, id="worse in two seeds of three"),
        pytest.param(3, [0.8, 1, 1.2], [0.9, 1.1, 1.3], False, id="within the seeds' spread"),
        pytest.param(3, [1e-9] * 3, [1e-5] * 3, False, id="both have fallen ten-thousandfold"),
        pytest.param(3, [1e-9] * 3, [1e-2] * 3, True, id="only fp32 has"),
        pytest.param(3, [-0.01] * 3, [0.01] * 3, False, id="signed, and a small share of the fall"),
        pytest.param(0, [-1, -1, -1], [-0.9, -0.9, -0.9], True, id="signed, and a tenth of the fall"),
        pytest.param(3, [1, 1, 1], [math.nan] * 3, True, id="NaN"),
    ],
)
def test_a_program_is_harmed_only_if_every_seed_ends_worse_by_more_than_the_tolerance(first, fp32, mixed, harmed):
    assert program(first, fp32, mixed).harmed == harmed


@pytest.mark.parametrize(
    ("result", "of_harmed", "of_harmless"),
    [
        (verdict("failed", "precision-loss"), (True, False), (True, False)),
        (verdict("passed", "precision-loss"), (False, True), (False, True)),
        (verdict("passed", "schedule"), (False, False), (False, True)),
        (verdict("error"), (False, False), (True, False)),
        (verdict("passed"), (False, False), (False, False)),
    ],
)
def test_a_doubtful_verdict_counts_against_convcheck(result, of_harmed, of_harmless):
    scores = [Score(program(3, [1], [mixed]), result, [], []) for mixed in (2, 1)]
    assert [(score.failed, score.warned) for score in scores] == [of_harmed, of_harmless]


def test_totals_count_each_rule_for_each_label():
    harmed = Score(program(3, [1], [2]), verdict("failed", "precision-loss"), [3, 2], [3, 2.04])
    harmless = Score(program(3, [1], [1]), verdict("passed"), [3, 2], [3, 2.001])
    rows = totals([harmed, replace(harmed, result=verdict("passed", "precision-loss")), harmless])
    assert [row[1:] for row in rows] == [
        ("1 of 2", "1 of 2", "0 of 1", "0 of 1"),
        ("2 of 2", "", "1 of 1", ""),
        ("0 of 2", "", "0 of 1", ""),
        ("2 of 2", "", "0 of 1", ""),
    ]


def test_every_program_has_the_label_that_its_stored_losses_give():
    programs = labels.load()
    assert set(programs) == {path.stem for path in labels.FILE.parent.glob("programs/[a-z]*.py")}
    assert [row["harmed"] for row in json.loads(labels.FILE.read_bytes())] == [x.harmed for x in programs.values()]


def test_every_program_takes_a_step():
    for name in labels.load():
        assert math.isfinite(next(train(build(name, seed=0), "fp32"))), name
