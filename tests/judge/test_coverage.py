from dataclasses import replace

from made_up import evidence, healthy

from convcheck.core.findings import NotChecked
from convcheck.judge.coverage import checks_that_ran


def test_a_check_with_nothing_to_look_at_is_not_listed():
    bf16, fp16 = (set(checks_that_ran(evidence(healthy(x)), [])) for x in ("bf16", "fp16"))
    assert {"input data", "the loss curve"} <= bf16
    assert "loss scaling" in fp16 - bf16
    assert not {"agreement between ranks", "fp8 scales", "gradient clipping"} & fp16


def test_nor_is_one_that_could_not_run_or_whose_difference_is_intended():
    run = evidence(healthy("bf16"))
    assert "input data" not in checks_that_ran(run, [NotChecked("data", "it was not seen")])
    assert "learning rates" not in checks_that_ran(replace(run, intended=frozenset({"schedule"})), [])
    assert "the loss curve" not in checks_that_ran(
        replace(run, baseline=replace(run.baseline, spreads={}, early={})), []
    )
