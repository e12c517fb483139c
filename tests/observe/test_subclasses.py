import pytest

pytestmark = pytest.mark.slow


def test_an_adapter_on_an_nf4_base_with_an_8_bit_optimizer(lab, fewer_twins):
    result = lab.judge("python quantised.py nf4 adam8 bf16", "python quantised.py", env={"TORCHDYNAMO_DISABLE": "1"})
    assert result.cause == "starting-weights"
    assert result.failures[0].seen == "base is quantised (NF4Tensor) here, and not quantised in the reference."
    assert "torchao" in result.environment
