import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

HEAD = "steps: 10\nrecipe:\n"


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ("matrix: {precision: [FP16, bfloat16], level: [o1, O2]}", ["fp16_O1", "fp16_O2", "bf16_O1", "bf16_O2"]),
        ("name: a, matrix: {loss_scale: [2**7, none, Dynamic]}", ["a_static128", "a_unscaled", "a_dynamic"]),
        ("matrix: {compile: [off, xla], seeds: 2}", ["eager_seeds2", "xla_seeds2"]),
        ("matrix: {repeat: [yes, no]}", ["repeat", "no_repeat"]),
        ("matrix: {order: [device, optimizer]}", ["order1"]),
        ("matrix: {precision: [fp16, bf16], exclude: [{precision: half}]}", ["bf16"]),
        ("matrix: {recipe: [{lr: 1}, {lr: 2}], exclude: [{recipe: {lr: 1.0}}]}", ["recipe2"]),
    ],
)
def test_cases_are_named_for_their_values_however_spelled(loaded, entry, names):
    assert [case.name for case in loaded(f"{HEAD}cases: [{{{entry}}}]").cases] == names


counts = st.lists(st.integers(1, 9), min_size=1, max_size=3, unique=True)


@settings(max_examples=25)
@given(counts, counts)
def test_the_cases_are_the_product_less_the_excluded(loaded, seeds, steps):
    axes = {"seeds": [*seeds, 10], "resume_at": steps, "exclude": [{"seeds": "1e1", "resume_at": steps[0]}]}
    cases = loaded(f"{HEAD}matrix: {json.dumps(axes)}").cases
    expected = [(a, b) for a in [*seeds, 10] for b in steps if (a, b) != (10, steps[0])]
    assert [(case.seeds, case.resume_at) for case in cases] == expected


def test_keys_beside_a_matrix_reach_each_case(loaded):
    cases = loaded(HEAD + "cases: [{precision: bf16, matrix: {level: [O1, O2]}}]").cases
    assert [(case.precision, case.level) for case in cases] == [("bf16", "O1"), ("bf16", "O2")]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("matrix:\n  level: []\n", 3, "lists of values"),
        ("cases:\n  - matrix: 5\n", 4, "lists of values"),
        ("cases:\n  - seeds: 1\n    matrix: {seeds: 2}\n", 5, "both in the matrix and beside it"),
        ("matrix:\n  seeds: [1, 2]\n  precison: fp16\n", 5, "Did you mean `precision`?"),
        ("matrix:\n  precision: [fp32, fp16]\n  level: O2\n", 5, "under the matrix's `exclude:`"),
        ("matrix:\n  precision: [fp16, half]\n", 3, "Keep one of each value"),
        ("matrix:\n  seeds: [1]\n  exclude: [{level: O1}]\n", 5, "keys among seeds"),
        ("matrix:\n  seeds: [1]\n  exclude:\n    - seeds: 2\n", 6, "excludes nothing"),
        ("matrix:\n  seeds: [1]\n  exclude: [{seeds: 1}]\n", 5, "leaves no case"),
        (f"x-a: &a {list(range(1, 100))}\nmatrix: {{seeds: *a, ranks: *a, gpus: *a, timeout: *a}}", 4, "1,000 cases"),
        (f"x-a: &a {{matrix: {{seeds: {list(range(1, 100))}}}}}\ncases: [{'*a,' * 11}]", 3, "1,000 cases"),
    ],
    ids=range(11),
)
def test_a_faulty_matrix_gets_one_error(refused, text, line, cause):
    [error] = refused(HEAD + text)
    assert error.startswith(f"{line}: ")
    assert cause in error
