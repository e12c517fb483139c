import re

import pytest

import convcheck

pytestmark = pytest.mark.slow

# Compiling is slow, so the cases are spread over the two models. rn50_short adds ResNet with a static scale.
CHOSEN = {
    "xla/resnet": ["bf16_ranks1", "fp16_dynamic_ranks2"],
    "xla/transformer": ["fp32_ranks1", "bf16_ranks1", "fp16_static128_ranks1", "fp16_dynamic_ranks2"],
}


@pytest.mark.parametrize("suite", CHOSEN)
def test_passes_against_its_committed_baseline(suite, tmp_path):
    results = convcheck.run(suite, k=" or ".join(CHOSEN[suite]), device="cpu", out=tmp_path, strict=True)
    assert [(x.name, x.outcome, x.findings, x.reason) for x in results.cases] == [
        (name, "passed", [], None) for name in CHOSEN[suite]
    ]
    assert all(re.search(r"XLA compiled [1-9]\d* graphs for cpu", " ".join(x.notes)) for x in results.cases)
