from dataclasses import replace

import pytest

from convcheck.judge.record import record
from convcheck.judge.verdict import judge


@pytest.fixture
def judge_quickly(lab):
    """Judges a real program as `check --quick` does: with no twins, which would cost eight more runs."""

    def judge_program(command, reference, precision="bf16", steps=20, **case):
        suite = {"steps": steps, "must_learn": False}
        case = {"name": "case", "command": command, "precision": precision, **case}
        jobs = lab.jobs(reference={"command": reference}, cases=[case], **suite)
        jobs = replace(jobs, quick=True)
        return judge(jobs, record(jobs, []), jobs.suite.cases[0])

    return judge_program
