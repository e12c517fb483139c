"""An investigation of made-up evidence. It has no jobs, so an experiment can be asked whether it is needed, not run."""

from types import SimpleNamespace

from convcheck.judge.investigation import Investigation
from convcheck.suite.schema import Case


def investigation(evidence, compare_in_fp32=None, **case):
    file = SimpleNamespace(reference=SimpleNamespace(compare_in_fp32=compare_in_fp32))
    jobs = SimpleNamespace(quick=False, suite=SimpleNamespace(file=file, reference=None))
    made = Investigation(jobs, evidence.baseline, Case(name="case", **case), evidence.ranks)
    made.evidence = evidence
    return made
