import pytest

import convcheck
from convcheck.judge.jobs import Jobs
from convcheck.trace.run_plan import ProbePlan


@pytest.fixture
def passing_cases(tmp_path, monkeypatch):
    """Return a function that runs a shipped suite under --strict, asserts a clean pass, and returns its cases.

    The shadow step doubles the time of a short run, and finds the same in cases that differ only in their loss scale,
    ranks or order of set-up. `shadowed` names the cases that get it. All cases get every other check.
    """

    def run(suite, shadowed, **options):
        planned = Jobs.probes_of

        def probes_of(jobs, case):
            return planned(jobs, case) if case.name in shadowed else ProbePlan(planned(jobs, case).steps)

        monkeypatch.setattr(Jobs, "probes_of", probes_of)
        results = convcheck.run(suite, device="cpu", out=tmp_path, strict=True, **options)
        assert [(x.name, x.findings, x.reason) for x in results.cases if x.outcome != "passed"] == []
        assert [(x.name, x.warnings) for x in results.cases if x.warnings and not x.expect] == []
        assert set(shadowed) <= {x.name for x in results.cases if "operators against fp32" in x.checks}
        assert results.passed
        return results.cases

    return run
