from collections import Counter

import pytest

import convcheck


def passing_cases(suite, out):
    results = convcheck.run(suite, device="cpu", out=out, strict=True)
    assert [(case.name, case.findings, case.reason) for case in results.cases if case.outcome != "passed"] == []
    assert [(case.name, case.warnings) for case in results.cases if case.warnings and not case.expect] == []
    assert results.passed
    return results.cases


@pytest.mark.parametrize(
    ("suite", "overflowing"),
    [("smoke", 1), pytest.param("lm_short", 1, marks=pytest.mark.slow), pytest.param("ddp", 2, marks=pytest.mark.slow)],
)
def test_passes_against_its_committed_baseline_and_its_overflows_happen(suite, overflowing, tmp_path):
    cases = passing_cases(suite, tmp_path)
    assert [bool(case.skipped_steps) for case in cases if "overflow" in case.name] == [True] * overflowing
    # lm_short's warm-up makes updates of about one bf16 rounding interval, so bf16_O2 needs twins of its own.
    assert [case.name for case in cases if case.twin_folders] == ["bf16_O2"] * (suite == "lm_short")


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["fsdp2", "fp8"])
def test_the_fsdp2_and_fp8_suites_give_their_expected_causes(suite, tmp_path):
    causes = {"fsdp2": [None, None, None, "stale-optimizer"], "fp8": [None, "precision-loss", "update-scale"]}
    assert [case.cause for case in passing_cases(suite, tmp_path)] == causes[suite]


@pytest.mark.slow
def test_safe_orders_of_set_up_end_in_the_same_weights_and_the_others_are_caught(tmp_path):
    cases = passing_cases("init_order", tmp_path)
    caught = {"init-order": 6, "stale-optimizer": 2, "stale-scheduler": 2, "rank-divergence": 3}
    assert Counter(case.cause for case in cases) == {None: 12, **caught}
    assert sum(len(case.notes_of("same-as")) for case in cases) == 10


@pytest.mark.slow
def test_smoke_passes_with_another_instruction_set_and_thread_count(cli):
    older = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    assert cli("run", "smoke", "-k", "fp32 or overflow", "--threads", 2, env=older).returncode == 0
    environment = cli.results()["fp32"]["environment"]
    assert (environment["cpu"].split()[1], environment["threads"]) == ("DEFAULT", "2")


@pytest.mark.slow
def test_the_digits_example_passes_and_its_planted_fault_is_caught(repository, fewer_twins, tmp_path):
    results = convcheck.run(repository / "examples" / "digits", fresh_baseline=True, device="cpu", out=tmp_path)
    assert [(case.outcome, case.cause) for case in results.cases] == [("passed", None)] * 3 + [
        ("passed", "clip-before-unscale")
    ]
