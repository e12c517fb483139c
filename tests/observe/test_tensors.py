import pytest

from convcheck.judge.record import record

pytestmark = pytest.mark.slow


def test_an_adapter_on_an_nf4_base_with_an_8_bit_optimizer(lab, fewer_twins):
    baseline = record(lab.jobs(reference={"command": "python quantised.py nf4 bf16", "force_fp32": True}), ["bf16"])
    result = lab.judge("python quantised.py nf4 adam8 bf16", baseline=baseline, env={"TORCHDYNAMO_DISABLE": "1"})
    assert (result.outcome, [x.cause for x in result.warnings]) == ("passed", ["settings"])
    assert "torchao" in result.environment
