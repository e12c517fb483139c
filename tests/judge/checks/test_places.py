from dataclasses import replace

import pytest
from made_up import evidence, healthy
from made_up_shadows import place

from convcheck.judge.checks.places import describe_operator, describe_place, group_by_fault


@pytest.mark.parametrize(
    ("operator", "words"),
    [
        ("aten._to_copy", "a cast"),
        ("aten.baddbmm", "a matmul"),
        ("aten._foreach_mul_", "a multiplication"),
        ("aten._softmax_backward_data", "`softmax`"),
        ("aten.native_layer_norm", "`layer_norm`"),
        ("aten._scaled_dot_product_flash_attention_for_cpu", "attention"),
        ("aten.cumsum", "`cumsum`"),
    ],
)
def test_an_operator_is_named_as_a_program_calls_it(operator, words):
    assert describe_operator(operator) == words


def test_a_place_has_its_module_class_its_pass_and_the_users_own_line():
    run = healthy()
    run.models[0].module_classes = {"0": "GELU"}
    in_library = replace(place(phase="backward", module="0"), source="/env/site-packages/timm/a.py:3", caller="t.py:9")
    text = describe_place(in_library, evidence(run))
    assert all(x in text for x in ("backward", "GELU", " timm/a.py:3", "t.py:9"))


def test_a_later_measurement_can_join_two_groups():
    assert group_by_fault(["ab", "xy", "cd", "bc"], set) == [["ab", "cd", "bc"], ["xy"]]


TWO_MODELS = """
import sys, torch
from torch import nn
class Amplify(nn.Module):
    def forward(self, x):
        return (x.half() * 1e4 * 1e4).float() if "fault" in sys.argv else x
torch.manual_seed(0)
maker = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))
critic = nn.Sequential(nn.Linear(2, 4), Amplify(), nn.Linear(4, 1))
optimizers = [torch.optim.Adam(x.parameters()) for x in (maker, critic)]
for _ in range(10):
    for optimizer, sign in zip(optimizers, (1, -1)):
        optimizer.zero_grad()
        (sign * critic(maker(torch.randn(16, 4))).mean()).backward()
        optimizer.step()
"""


def test_a_message_says_which_of_two_models_it_means(lab, judge_quickly):
    (lab.programs / "two_models.py").write_text(TWO_MODELS)
    result = judge_quickly("python two_models.py fault", "python two_models.py", "fp32", steps=3)
    finding = next(x for x in result.failures if x.cause == "non-finite")
    assert (finding.where, finding.source) == ("1", "two_models.py:6")
    assert "(Amplify)" in finding.seen and "17 parameters" in finding.seen
