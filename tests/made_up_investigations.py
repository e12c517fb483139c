"""An investigation of made-up evidence. It has no jobs, so an experiment can be asked whether it is needed, not run."""

from types import SimpleNamespace

from convcheck.judge.investigation import Investigation
from convcheck.suite.schema import Case


def investigation(evidence, quick=False, **case):
    made = Investigation(SimpleNamespace(quick=quick), evidence.baseline, Case(name="case", **case), evidence.ranks)
    made.evidence = evidence
    return made
