import pytest

from convcheck.judge.jobs import Variation
from convcheck.trace.events import Origin
from convcheck.trace.run_plan import ProbePlan


def traced(lab, words):
    """Returns the origin of the first inf or NaN in step 7, and the text of its source line."""
    jobs = lab.jobs(reference={"command": f"python mlp.py {words}"})
    run = jobs.rerun("probe", jobs.suite.reference, Variation(steps=7, eager=True, probes=ProbePlan(origin_step=7)))
    (origin,) = run.ranks[0].probed(Origin)
    file, number = origin.source.split(":")
    return origin, (lab.programs / file).read_text().splitlines()[int(number) - 1]


@pytest.mark.parametrize(
    ("words", "phase", "module", "code", "overflow"),
    [
        ("fp16 bad_log", "forward", "gate", ".log()", False),
        ("bad_sqrt", "backward", "gate", ".sqrt()", False),  # the forward is finite; its slope at zero is not
        ("fp16 scale=1e12", "backward", None, "cross_entropy", True),
    ],
)
def test_the_first_inf_is_traced_to_its_line_in_the_forward_code(lab, words, phase, module, code, overflow):
    origin, line = traced(lab, words)
    assert (origin.phase, origin.module, origin.from_finite, origin.overflow) == (phase, module, True, overflow)
    assert code in line
    assert (origin.backward_of == "aten.sqrt") == (words == "bad_sqrt")


BETWEEN_STEPS = """
import sys, torch
torch.manual_seed(0)
net = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
mask = torch.ones(4, 4).tril().log()
for step in range(1, 5):
    unused = torch.zeros(1) / 0
    x = torch.randn(4, 4).half() * (0 if step == 2 and "batch" in sys.argv else 1)
    x = (x / x.norm()).float()
    optimizer.zero_grad(); (net(x) + mask).softmax(1).square().sum().backward(); optimizer.step()
    if step == 2:
        with torch.no_grad():
            print((net(x).half() + 1e5).sum())
"""


@pytest.mark.parametrize(
    ("word", "phase", "line", "constant"), [("batch", "forward", 10, None), ("evaluation", "evaluation", 14, 1e5)]
)
def test_a_value_from_between_steps_has_its_line_and_a_harmless_one_is_passed_over(lab, word, phase, line, constant):
    (lab.programs / "between_steps.py").write_text(BETWEEN_STEPS)
    jobs = lab.jobs(reference={"command": f"python between_steps.py {word}"})
    run = jobs.rerun("probe", jobs.suite.reference, Variation(steps=2, eager=True, probes=ProbePlan(origin_step=2)))
    origin = run.ranks[0].probed(Origin)[-1]
    assert (origin.phase, origin.source, origin.constant) == (phase, f"between_steps.py:{line}", constant)
    assert origin.from_finite


HARMLESS_INFS = """
import sys, torch
class Net(torch.nn.Linear):
    def forward(self, x):
        buckets = torch.arange(4.0).log().long().clamp(0, 3)
        mask = torch.ones(4, 4).tril().log()
        scores = (super().forward(x)[buckets].half() * (1e6 if "forward" in sys.argv else 1)).float()
        return (mask + scores).softmax(1)
torch.manual_seed(0)
net = Net(4, 4)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
(net(torch.randn(4, 4)).square().sum() * 1e9).backward(); optimizer.step()
"""


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_earlier_inf_that_reaches_neither_the_loss_nor_a_gradient_is_passed_over(lab, phase):
    (lab.programs / "harmless_infs.py").write_text(HARMLESS_INFS)
    jobs = lab.jobs(reference={"command": f"python harmless_infs.py {phase}"})
    run = jobs.rerun("probe", jobs.suite.reference, Variation(steps=1, eager=True, probes=ProbePlan(origin_step=1)))
    origin = run.ranks[0].probed(Origin)[-1]
    assert (origin.phase, origin.source, origin.overflow) == (phase, "harmless_infs.py:7", True)


TOO_LARGE_FOR_FP64 = """
import sys, torch
net = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
getattr(net(torch.randn(4, 4)) + 1000, sys.argv[1])().sum().backward(); optimizer.step()
"""


@pytest.mark.parametrize(("operator", "overflow"), [("exp", True), ("cosh", True), ("acos", False)])
def test_a_result_that_is_too_large_even_for_fp64_is_an_overflow(lab, operator, overflow):
    (lab.programs / "too_large.py").write_text(TOO_LARGE_FOR_FP64)
    jobs = lab.jobs(reference={"command": f"python too_large.py {operator}"})
    run = jobs.rerun("probe", jobs.suite.reference, Variation(steps=1, eager=True, probes=ProbePlan(origin_step=1)))
    origin = run.ranks[0].probed(Origin)[-1]
    assert (origin.operator, origin.overflow) == (f"aten.{operator}", overflow)
