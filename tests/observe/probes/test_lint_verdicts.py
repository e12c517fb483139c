"""The four probes for bugs that a reference can have too, from the real run to the verdict."""

import pytest
from chosen_experiments import only_experiments

from convcheck.core.errors import ConvcheckWarning, RefreshRefused
from convcheck.judge.checks.lints import collect_lints
from convcheck.judge.jobs import UNPROBED

UNCLEARED, DOUBLED, REPEATED, NOISE = "uncleared-gradients", "double-softmax", "repeated-epochs", "duplicate-noise"


def test_the_probes_change_no_bit(lab, flawed):
    faults = {"clear": "pass", "epoch": "pass", "forward": "model(x + torch.randn_like(x).half()).softmax(1)"}
    jobs = lab.jobs(steps=8, reference={"command": flawed.command(ranks=2, **faults)})
    probed, plain = jobs.reference().ranks, jobs.rerun("repeat", jobs.suite.reference, UNPROBED).ranks
    assert {x.cause for x in collect_lints(probed)} == {REPEATED, NOISE, UNCLEARED, DOUBLED}
    assert [x.records for x in probed] == [x.records for x in plain]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ({"clear": "pass"}, UNCLEARED),
        ({"setup": "net.append(nn.Softmax(1))", "wrap": "torch.compile(net, backend='aot_eager')"}, DOUBLED),
        ({"epoch": "pass"}, REPEATED),
    ],
)
def test_a_bug_that_only_the_case_has_fails_it(lab, flawed, lines, cause):
    result = lab.judge(flawed.command(**lines), flawed.command(), baseline=lab.baseline(flawed.command(), formats=[]))
    assert (result.outcome, result.cause) == ("failed", cause)
    assert result.failures[0].source


@pytest.mark.slow
@only_experiments()
def test_a_bug_that_the_reference_shares_only_warns_and_hides_no_other(lab, flawed, fewer_twins):
    lines = {"ranks": 2, "epoch": "pass", "forward": "model(x + 0.1 * torch.randn_like(x))"}
    reference = flawed.command(setup="torch.manual_seed(rank)", **lines)
    with pytest.warns(ConvcheckWarning, match=f"{REPEATED}.*DistributedSampler"):
        lab.baseline(reference)
    result = lab.judge(reference, reference)
    assert (result.outcome, [x.cause for x in result.warnings]) == ("passed", [REPEATED])
    assert lab.judge(reference, reference, intended=[REPEATED]).findings == []
    assert lab.judge(flawed.command(**lines), reference).cause == NOISE


def test_a_refused_reference_is_told_of_its_bug_and_not_of_its_learning_rate(lab, flawed):
    with pytest.raises(RefreshRefused, match=r"(?s)does not learn.*double-softmax.*forward.py:1") as refused:
        lab.baseline(flawed.command(forward="model(x).softmax(1)", lr=1e-5))
    assert "learning rate" not in str(refused.value)
