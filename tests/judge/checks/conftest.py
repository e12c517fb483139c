import pytest
from chosen_experiments import only_experiments

from convcheck.judge.experiments.reruns import InFp32, NonFiniteOrigin, ProbeRerun
from convcheck.judge.record import record
from convcheck.judge.verdict import judge


@pytest.fixture
def judge_quickly(lab):
    """Judges a real program with no twins, which would cost several more runs."""

    def judge_program(command, reference, precision="bf16", steps=20, **case):
        suite = {"steps": steps, "must_learn": False}
        case = {"name": "case", "command": command, "precision": precision, **case}
        jobs = lab.jobs(reference={"command": reference}, cases=[case], **suite)
        with only_experiments(ProbeRerun, NonFiniteOrigin, InFp32):
            return judge(jobs, record(jobs, []), jobs.suite.cases[0])

    return judge_program
