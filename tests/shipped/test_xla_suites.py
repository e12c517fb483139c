import pytest

import convcheck


@pytest.mark.parametrize("suite", ["xla/resnet", "xla/transformer"])
def test_passes_against_its_committed_baseline(suite, tmp_path):
    # Each precision and each kind of scaling once. Compiling all eight would double the time.
    k = "fp32_ranks1 or bf16_ranks1 or static128_ranks1 or dynamic_ranks2"
    results = convcheck.run(suite, k=k, device="cpu", out=tmp_path, strict=True)
    assert [(case.outcome, case.findings, case.reason) for case in results.cases] == [("passed", [], None)] * 4
    assert all("XLA compiled 3 graphs for cpu." in case.notes for case in results.cases)
