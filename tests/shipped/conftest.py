import pytest

import convcheck
from convcheck.judge.experiments.reruns import ProbeRerun


@pytest.fixture
def passing_cases(tmp_path, monkeypatch):
    """Return a function that runs a shipped suite under --strict, asserts a clean pass, and returns its cases.

    The shadow step costs four times a case's own run, and finds the same in cases that differ only in their loss scale,
    ranks or order of set-up. `shadowed` names the cases that get it. All cases get every other check.
    """

    def run(suite, shadowed, **options):
        has_shadow = ProbeRerun._has_shadow
        monkeypatch.setattr(ProbeRerun, "_has_shadow", lambda self, x: x.case.name in shadowed and has_shadow(self, x))
        results = convcheck.run(suite, device="cpu", out=tmp_path, strict=True, **options)
        assert [(x.name, x.findings, x.reason) for x in results.cases if x.outcome != "passed"] == []
        assert [(x.name, x.warnings) for x in results.cases if x.warnings and not x.expect] == []
        assert set(shadowed) <= {x.name for x in results.cases if x.probe_folders}
        assert results.passed
        return results.cases

    return run
