from collections import Counter

import pytest

LM_CASES = "fp32 or bf16_O2 or overflow or resumed"
DDP_CASES = "fp32_ranks4 or bf16 or overflow_ranks2 or resumed"


# smoke runs each level with each kind of loss scale. The other suites run the cases that add something to that.
@pytest.mark.parametrize(
    ("suite", "chosen", "shadowed"),
    [
        ("smoke", None, ["fp16_overflow"]),
        pytest.param("lm_short", LM_CASES, ["fp16_overflow", "bf16_O2"], marks=pytest.mark.slow),
        pytest.param("ddp", DDP_CASES, ["bf16_ranks2"], marks=pytest.mark.slow),
    ],
    ids=["smoke", "lm_short", "ddp"],
)
def test_passes_against_its_committed_baseline_and_its_overflows_happen(suite, chosen, shadowed, passing_cases):
    cases = passing_cases(suite, shadowed, k=chosen)
    assert [bool(case.skipped_steps) for case in cases if "overflow" in case.name] == [True]
    # lm_short's warm-up makes updates of about one bf16 rounding interval, so bf16_O2 needs twins of its own.
    assert [case.name for case in cases if case.twin_folders] == ["bf16_O2"] * (suite == "lm_short")


@pytest.mark.slow
def test_fsdp2_passes_unless_the_optimizer_is_built_before_sharding(passing_cases):
    cases = passing_cases("fsdp2", ["bf16"], k="not ranks4")  # test_shards.py runs four ranks
    assert [case.cause for case in cases] == [None, None, "stale-optimizer"]


@pytest.mark.slow
def test_fp8_passes_and_its_planted_faults_are_caught(passing_cases):
    cases = passing_cases("fp8", ["fp8", "scale_too_large", "rate_too_high"])
    assert [case.cause for case in cases] == [None, "precision-loss", "update-scale"]


@pytest.mark.slow
def test_safe_orders_of_set_up_end_in_the_same_weights_and_the_others_are_caught(passing_cases):
    identical = ["ddp_after_optimizer_O2", "scheduler_last_O2"]
    cases = passing_cases("init_order", shadowed=identical, k="O2")  # incidents/set_up_order has O1
    caught = {"init-order": 3, "stale-optimizer": 1, "stale-scheduler": 1, "rank-divergence": 2}
    assert Counter(case.cause for case in cases) == {None: 6, **caught}
    assert sum(len(case.notes_of("same-as")) for case in cases) == 5
    assert [case.probe_folders for case in cases if case.name in identical] == [[], []]


@pytest.mark.slow
def test_smoke_passes_with_another_instruction_set_and_thread_count(cli):
    older = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    assert cli("run", "smoke", "-k", "fp32 or overflow", "--threads", 2, env=older).returncode == 0
    environment = cli.results()["fp32"]["environment"]
    assert (environment["cpu"].split()[1], environment["threads"]) == ("DEFAULT", "2")
