import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from convcheck.core.errors import UsageError
from convcheck.suite.selection import select

quick = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
NAMES = ["fp32", "fp16", "fp16_O2", "bf16_O2", "café (or not)"]


@pytest.fixture(scope="module")
def picked(loaded):
    suite = loaded("name: fp16_checks\nsteps: 5\nrecipe:\ncases:\n" + "".join(f"- name: {x}\n" for x in NAMES))
    return lambda expression: [case.name for _, cases in select([suite], expression) for case in cases]


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        (None, NAMES),
        (" ", NAMES),
        ("fp16", ["fp16"]),
        ("fp16_checks::fp16", ["fp16"]),
        ("cafe\u0301 (or not)", ["café (or not)"]),
        ("FP1", ["fp16", "fp16_O2"]),
        ("fp32 or o2 and not bf", ["fp32", "fp16_O2"]),
        ("(fp32 or o2) and not fp", ["bf16_O2"]),
        ("checks", []),
        ("checks::", NAMES),
    ],
)
def test_selection(picked, expression, names):
    assert picked(expression) == names


@pytest.mark.parametrize("expression", ["a b", "a and", "(a", "a)", "not", "or a", "()", "(" * 999], ids=range(8))
def test_a_malformed_expression_is_a_usage_error(picked, expression):
    with pytest.raises(UsageError, match="-k"):
        picked(expression)


expressions = st.recursive(
    st.sampled_from(["fp", "16", "o2", "z"]),
    lambda x: st.one_of(*(st.builds(form.format, x, x) for form in ("{} and {}", "{} or {}", "not {}", "({})"))),
    max_leaves=8,
)


@quick
@given(expressions)
def test_an_expression_and_its_negation_part_the_cases(picked, expression):
    assert sorted(picked(expression) + picked(f"not ({expression})")) == sorted(NAMES)
