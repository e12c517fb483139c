import re

import pytest

pytestmark = pytest.mark.slow

# Compiling is slow, so each precision runs on one model. ResNet in fp16 with a static scale runs in rn50_short, and a
# convolutional network on two ranks in incidents/xla_nan.
CHOSEN = {"xla/resnet": ["bf16_ranks1"], "xla/transformer": ["fp32_ranks1", "fp16_dynamic_ranks2"]}


@pytest.mark.parametrize("suite", CHOSEN)
def test_passes_against_its_committed_baseline(suite, passing_cases):
    # The shadow step runs in eager mode, so it would show nothing about XLA.
    cases = passing_cases(suite, shadowed=[], k=" or ".join(CHOSEN[suite]))
    assert [x.name for x in cases] == CHOSEN[suite]
    assert all(re.search(r"XLA compiled [1-9]\d* graphs for cpu", " ".join(x.notes)) for x in cases)
