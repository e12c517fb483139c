import pytest
from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.checks.number_range import check_fp16_growth
from convcheck.judge.notes import notes_on
from convcheck.suite.schema import Case
from convcheck.trace.shadow_events import Peak, Peaks, Place

WARNS = [("non-finite", None, "head", "warning")]


def with_sizes(size_at, phase="forward", steps=20):
    """A run in fp16 with a dynamic scale, in which one operator's result has that size at each step."""
    place = Place(operator="aten.mm", phase=phase, module="head", source="train.py:12")
    events = []
    for step in range(1, steps + 1):
        peaks = [Peak(place=place, size=size_at(step))]
        parts = ([], peaks) if phase == "backward" else (peaks, [])
        events.append(Peaks(step=step, activations=parts[0], gradients=parts[1]))
    return healthy("fp16", steps).with_probes(*events)


def said(run):
    return summary(check_fp16_growth(evidence(run)))


def test_the_warning_gives_the_line_the_size_and_the_step_of_the_overflow():
    finding = the_finding(check_fp16_growth(evidence(with_sizes(lambda step: 1000 * step))))
    assert (finding.source, finding.severity) == ("train.py:12", "warning")
    assert all(x in finding.seen for x in ("20,000 at step 20", "31%", "near step 66"))


@pytest.mark.parametrize(("slope", "expected"), [(125, []), (127, WARNS)])
def test_a_trend_counts_for_25_times_the_length_of_the_run(slope, expected):
    assert said(with_sizes(lambda step: slope * step)) == expected


def test_growth_may_be_exponential_or_follow_a_fall():
    assert said(with_sizes(lambda step: 2**step / 100)) == WARNS
    assert said(with_sizes(lambda step: 2000 + 1000 * abs(step - 9))) == WARNS


@pytest.mark.parametrize(
    "size_at",
    [
        lambda step: 60000,
        lambda step: 60000 - 1000 * step,
        lambda step: 20000 + 100 * step + 9000 * (step % 3),
        lambda step: 60000 if step == 20 else 5,
        lambda step: 3000 * min(step, 10),
    ],
    ids=["constant", "falling", "noisy", "spike", "levelled off"],
)
def test_a_large_value_that_does_not_grow_steadily_is_no_warning(size_at):
    assert said(with_sizes(size_at)) == []


@pytest.mark.parametrize(("steps", "expected"), [(8, []), (9, WARNS)])
def test_a_trend_needs_five_late_samples(steps, expected):
    assert said(with_sizes(lambda step: 5000 * step, steps=steps)) == expected


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ({}, []),
        ({"scaler": None}, []),
        ({"scaler": None, "scale": None, "loss_factor": 512}, []),
        ({"scaler": None, "scale": None}, WARNS),
    ],
)
def test_a_gradient_warns_only_where_no_loss_scale_is_in_it(scaling, expected):
    run = with_sizes(lambda step: 3000 * step, "backward")
    for record in run.records:
        vars(record).update(scaling)
    assert said(run) == expected


def test_a_note_says_how_close_the_largest_value_came():
    (note,) = (
        x.text for x in notes_on(Case(name="x"), evidence(with_sizes(lambda step: 32752 / step))) if x.kind == "range"
    )
    assert all(x in note for x in ("activation was 32,800", "50%", "in head"))


GROWING = """
import sys, torch
from torch import nn
torch.manual_seed(0)
net, x = nn.Linear(4, 4), torch.randn(16, 4)
optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu", enabled="fp16" in sys.argv)
for step in range(1, 30):
    with torch.autocast("cpu", torch.float16, enabled="fp16" in sys.argv):
        y = net(x)
        masked = y.masked_fill(x > 1, -65504.0).softmax(1)
        large = y.tanh().abs() * (1000.0 * step if "grows" in sys.argv else 1000.0)
    loss = (y.float() - x).square().mean() + 0.01 * masked[:, 0].float().mean() + 1e-6 * large.float().mean()
    optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
"""


@pytest.mark.parametrize(("word", "sources", "size"), [("grows", ["growing.py:11"], 20000), ("stays", [], 1000)])
def test_a_real_run_is_measured_and_its_mask_is_not(lab, fewer_twins, word, sources, size):
    (lab.programs / "growing.py").write_text(GROWING)
    result = lab.judge(f"python growing.py {word} fp16", f"python growing.py {word}")
    assert (result.outcome, [x.source for x in result.findings]) == ("passed", sources)
    assert result.largest_activation == pytest.approx(size, rel=0.1)
    assert 100 < result.largest_gradient < 65504
