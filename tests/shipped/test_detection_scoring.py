"""The detection benchmark's quick subset, and its scoring of the peers' rules on whole runs."""

import pytest

import convcheck
from benchmarks.detection import catalogue
from benchmarks.detection.__main__ import QUICK_SEED
from benchmarks.detection.scoring import run_to_the_end, score
from convcheck.core.errors import RunError
from convcheck.core.results import SuiteResult
from convcheck.runner.machine import Placement
from convcheck.trace.reader import read_run


def test_every_case_that_the_quick_run_names_exists():
    named = {(model, case) for model, cases in catalogue.QUICK.items() for case in cases}
    assert named <= {(x.model, x.case) for x in catalogue.trials(QUICK_SEED)}


def test_the_peers_are_not_scored_without_a_reference(tmp_path):
    def results(outcome):
        return convcheck.Results([SuiteResult("mlp", "mlp.yaml", [convcheck.CaseResult("case", outcome)])])

    assert score([], results("skipped"), tmp_path, {}) == []
    with pytest.raises(RunError, match="no run of the reference"):
        score([], results("passed"), tmp_path, {})


@pytest.mark.slow
def test_a_case_that_was_stopped_early_runs_again_to_its_end(project, tmp_path):
    suite = project({"healthy": "python mlp.py", "not_applied": {"command": "python mlp.py", "precision": "fp16"}})
    results = convcheck.run(suite, device="cpu", out=tmp_path / "out")
    whole = run_to_the_end(results, Placement("cpu"), tmp_path / "out")
    assert {name: len(read_run(folder)[0].steps) for name, folder in whole.items()} == {"mlp::not_applied": 20}
