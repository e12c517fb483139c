import pytest


def judged(lab, words, **case):
    return lab.judge(f"python two_groups.py {words}", "python two_groups.py", **case)


@pytest.mark.parametrize("words", ["fp16", "fp16 guarded", "reversed", "fp16 reversed", "fp16 guarded reversed"])
def test_healthy(lab, words):
    result = judged(lab, words)
    assert (result.outcome, result.findings, result.not_checked) == ("passed", [], [])


def test_a_missing_zero_grad_is_named(lab):
    assert "zero_grad" in judged(lab, "no_zero_grad").findings[0].message


@pytest.mark.parametrize("tensor", ["0.weight", "2.bias"])
def test_either_optimizers_tensor_can_be_frozen(lab, tensor):
    assert judged(lab, "", plant={"freeze": tensor}).findings[0].where == tensor


def test_a_metric_that_stops_is_listed_as_not_checked(lab):
    (unchecked,) = judged(lab, "stops_logging").not_checked
    assert (unchecked.check, "at step 10, 11" in unchecked.reason) == ("rate", True)
