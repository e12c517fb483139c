from dataclasses import replace

import pytest
from made_up import baseline, evidence, healthy, rerun, summary, the_finding
from made_up_investigations import investigation

from convcheck.baseline.bands import spreads
from convcheck.judge.checks.format_cost import check_final_loss, worse_final_losses
from convcheck.judge.evidence import Purpose
from convcheck.judge.experiments.twins import FinalLoss
from convcheck.judge.notes import notes_on
from convcheck.suite.schema import Case
from convcheck.trace.signals import signals_of

FAILS = [("precision-loss", None, None, "failure")]


def ending_at(factor, precision="bf16"):
    return healthy(precision).multiply("loss", factor, since=11)


def seen(case, twins, exact=(), reference=None, reruns=(), **options):
    """With bands that are centred on those twins, as a baseline's are."""
    stored = baseline(reference)
    spread = spreads(stored.signals, [signals_of([x], 20) for x in twins])
    made = [*(rerun(Purpose.TWIN, x) for x in twins), *(rerun(Purpose.FP32_TWIN, x) for x in exact), *reruns]
    return evidence(
        case, baseline=replace(stored, spreads=dict.fromkeys(stored.spreads, spread)), reruns=made, **options
    )


def said(case, twins, exact, **options):
    return summary(
        check_final_loss(seen(ending_at(case), list(map(ending_at, twins)), list(map(ending_at, exact)), **options))
    )


def test_the_finding_gives_the_levels():
    finding = the_finding(
        check_final_loss(seen(ending_at(3), [ending_at(2), ending_at(4)], [ending_at(1), ending_at(1.5)]))
    )
    assert all(x in finding.seen for x in ("steps 16 to 20", "2.52 against 0.838", "1.68 to 3.35"))
    assert finding.expected == "0.838 to 1.26"


@pytest.mark.parametrize(("factor", "expected"), [(1.09, []), (1.11, FAILS)])
def test_a_tenth_above_fp32_is_clearly_worse(factor, expected):
    assert said(factor, [2, 2], [1]) == said(2, [factor, 2], [1]) == expected


@pytest.mark.parametrize(("limit", "expected"), [(0.49, FAILS), (0.51, [])])
def test_a_user_may_accept_more(limit, expected):
    assert said(1.5, [1.6, 2], [1], max_loss_gap=limit) == expected


@pytest.mark.parametrize(("unlucky", "expected"), [(1.89, FAILS), (1.91, [])])
def test_one_fp32_twin_that_ends_as_high_shows_a_lucky_reference(unlucky, expected):
    assert said(2, [2, 3], [1, unlucky]) == expected


def test_a_spike_is_no_worse_ending():
    spiking = healthy("bf16").multiply("loss", 9, since=18)
    assert summary(check_final_loss(seen(spiking, [spiking] * 2, [healthy()]))) == []


def test_the_comparison_is_with_a_replay_of_the_skipped_steps():
    assert said(2, [2, 2], [1], reruns=[rerun(Purpose.REPLAY, ending_at(2))]) == []


@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"must_learn": False}, {"intended": ["data"]}])
def test_where_a_higher_loss_says_nothing_of_a_format(options):
    assert said(2, [2, 2], [1], **options) == []


def line(first, last, raised=0.0):
    run = healthy("bf16")
    for record in run.records:
        record.loss = first + (last - first) * min(record.step // 5, 3) / 3 + raised * (record.step > 10)
    return run


@pytest.mark.parametrize(
    ("first", "last", "raised", "expected"), [(1, -1, 0.19, []), (1, -1, 0.21, FAILS), (-0.01, -0.01, 0.5, [])]
)
def test_a_signed_loss_is_held_to_a_tenth_of_its_fall(first, last, raised, expected):
    run, reference = line(first, last, raised), line(first, last)
    assert summary(check_final_loss(seen(run, [run] * 4, [reference], reference))) == expected


@pytest.mark.parametrize(("floor", "expected", "notes"), [(1.1e-4, FAILS, 0), (0.9e-4, [], 1)])
def test_a_loss_that_has_fallen_ten_thousandfold_gets_only_a_note(floor, expected, notes):
    run, reference = line(1, floor), line(1, 1e-7)
    known = seen(run, [run] * 4, [reference], reference)
    assert summary(check_final_loss(known)) == expected
    assert sum("9e-05, against 1e-07" in x.text for x in notes_on(Case(name="x"), known)) == notes


def test_a_twin_that_does_not_finish_is_no_pass_and_no_failure():
    assert said(2, [2, 2], [1], reruns=[rerun(Purpose.TWIN, problem="It timed out.")]) == [("final loss", "due")]


@pytest.mark.parametrize(
    ("case", "twins", "intended", "is_needed"),
    [(2, 2, [], True), (1, 2, [], False), (2, 1, [], False), (2, 2, ["precision-loss"], False)],
)
def test_fp32_twins_are_made_only_where_they_can_change_the_verdict(case, twins, intended, is_needed):
    known = replace(seen(ending_at(case), [ending_at(twins)] * 2, intended=intended), reruns=())
    assert FinalLoss().is_needed(investigation(known)) is is_needed


def test_a_case_that_leaves_twins_which_end_as_fp32_does_is_left_to_the_bands():
    assert list(worse_final_losses(seen(ending_at(5), [ending_at(0.9), ending_at(1.1)]))) == []


LINE_SEARCH = """
import sys, torch
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1))
x = torch.linspace(-1, 1, 32)[:, None].requires_grad_()
optimizer = torch.optim.LBFGS(net.parameters(), max_iter=5, line_search_fn="strong_wolfe")
def closure():
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in sys.argv):
        u = net(x).float()
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    loss = (curvature + 10 * (3 * x).sin()).square().mean() + u[0].square().sum()
    loss.backward()
    return loss
for _ in range(30):
    optimizer.step(closure)
"""


def test_a_line_search_that_stalls_on_rounding_fails(lab, fewer_twins):
    (lab.programs / "line_search.py").write_text(LINE_SEARCH)
    result = lab.judge("python line_search.py bf16", "python line_search.py")
    assert (result.cause, result.notes_of("chance")) == ("precision-loss", [])
    assert "worse than fp32" in result.findings[0].message
