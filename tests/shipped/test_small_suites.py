import pytest

import convcheck


@pytest.mark.parametrize("suite", ["smoke", "lm_short", "init_order", "ddp"])
def test_passes_against_its_committed_baseline(suite, tmp_path):
    results = convcheck.run(suite, device="cpu", out=tmp_path, strict=True)
    assert [(case.name, case.findings, case.reason) for case in results.cases if case.outcome != "passed"] == []
    assert all(case.skipped_steps for case in results.cases if "overflow" in case.name)
    assert results.passed


def test_smoke_passes_with_another_instruction_set_and_thread_count(cli):
    older = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    assert cli("run", "smoke", "-k", "fp32 or overflow", "--threads", 2, env=older).returncode == 0
    environment = cli.results()["fp32"]["environment"]
    assert (environment["cpu"].split()[1], environment["threads"]) == ("DEFAULT", "2")


def test_the_example(repository, fewer_twins, tmp_path):
    results = convcheck.run(repository / "examples" / "digits", fresh_baseline=True, device="cpu", out=tmp_path)
    assert [(case.outcome, case.cause) for case in results.cases] == [("passed", None)] * 3 + [
        ("passed", "clip-before-unscale")
    ]
