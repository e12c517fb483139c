import pytest

from convcheck.judge.jobs import Variation
from convcheck.trace.events import Origin
from convcheck.trace.watch import ProbePlan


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
