import pytest
from chosen_experiments import only_experiments

import convcheck


@only_experiments()
def test_run_returns_typed_results(smoke_suite, tmp_path):
    def planted(**fault):
        return {"name": next(iter(fault)), "precision": "fp16", "loss_scale": 128, "plant": fault}

    suite = smoke_suite(
        {"name": "healthy", "precision": "bf16"},
        planted(learning_rate=1.05),
        planted(gradient=1.25),
        planted(freeze="features.3"),
    )
    results = convcheck.run(suite, device="cpu", out=tmp_path / "out")
    assert isinstance(results, convcheck.Results)
    assert [case.cause for case in results.cases] == [None, "update-scale", "gradient-scale", "update-scale"]
    assert results.cases[0].outcome == "passed"
    assert results.cases[3].findings[0].where == "features.3.weight"
    assert (results.passed, results.exit_code) == (False, 1)


@pytest.mark.slow
def test_a_case_compiled_by_inductor_passes(smoke_suite, tmp_path):
    suite = smoke_suite({"name": "inductor", "precision": "bf16", "compile": "inductor"})
    (case,) = convcheck.run(suite, device="cpu", out=tmp_path / "out").cases
    assert (case.outcome, case.findings, len(case.notes_of("compiled"))) == ("passed", [], 1)


def test_a_bad_suite_raises(tmp_path):
    with pytest.raises(convcheck.ConvcheckError, match="no such file"):
        convcheck.run(tmp_path / "absent.yaml", out=tmp_path / "out")


def test_max_ranks_leaves_cases_out(tmp_path):
    results = convcheck.run("ddp", k="fp32_ranks4", max_ranks=2, out=tmp_path)
    assert (results.cases, results.left_out) == ([], ["ddp::fp32_ranks4"])
    assert "left out 1 of the cases" in (tmp_path / "summary.md").read_text()
