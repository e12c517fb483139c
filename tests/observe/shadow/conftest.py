import functools

import pytest

from convcheck.judge.jobs import Variation
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.events import Unprobed
from convcheck.trace.run_plan import ProbePlan


@pytest.fixture(scope="session")
def shadow_run(lab):
    """Returns the trace of a program with these words, shadowed in its first step and its evaluation."""

    @functools.cache
    def run(words, program="half_arithmetic.py"):
        jobs = lab.jobs(reference={"command": f"python {program} {words}"})
        plan = ProbePlan(shadow_steps=[1], shadow_evaluations=[5])
        finished = jobs.rerun("shadow", jobs.suite.reference, Variation(steps=5, eager=True, probes=plan))
        assert find_run_error(finished) is None
        assert finished.ranks[0].probed(Unprobed) == []
        return finished.ranks[0]

    return run


@pytest.fixture(scope="session")
def source_of(lab):
    """Returns FILE:LINE for the first line of a program that has this code."""

    def find(code, program="half_arithmetic.py"):
        lines = (lab.programs / program).read_text().splitlines()
        return next(f"{program}:{number}" for number, line in enumerate(lines, 1) if code in line)

    return find
