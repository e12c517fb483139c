import pytest

pytestmark = pytest.mark.usefixtures("fewer_twins")


def judged(lab, words, **case):
    return lab.judge(f"python two_groups.py {words}", "python two_groups.py", **case)


@pytest.mark.parametrize("words", ["fp16 guarded", "fp16 reversed", "fp16 guarded reversed"])
def test_healthy(lab, words):
    result = judged(lab, words)
    assert (result.outcome, result.findings, result.not_checked) == ("passed", [], [])


def test_a_missing_zero_grad_fails_at_the_second_step(lab):
    lead = judged(lab, "no_zero_grad").failures[0]
    assert (lead.step, lead.where in ("2.weight", "2.bias")) == (2, True)


def test_the_second_optimizers_tensor_can_be_frozen(lab):
    assert judged(lab, "", plant={"freeze": "2.bias"}).findings[0].where == "2.bias"
