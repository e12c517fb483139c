import json
import os
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convcheck.core.errors import SuiteError
from convcheck.suite.schema import Case, Options, Plant, Recipe, Reference, SuiteFile, Training

HEAD = "steps: 10\nrecipe:\ncases:\n  - name: a\n"


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        *((f"precision: {x}", "precision: fp16") for x in ("FP16", "float16", "torch.float16", "half")),
        ("precision: bfloat16, level: o2", "precision: bf16, level: O2"),
        ("loss_scale: 2**16", "loss_scale: 65536"),
        ("loss_scale: 'off'", "loss_scale: 1"),
        ("ranks: '1', seeds: 1e1", "seeds: 10"),
        ("compile: yes", "compile: inductor"),
        ("compile: off, level: , repeat: No", ""),
        ("expect: Gradient_Underflow", "expect: gradient-underflow"),
        ("order: 'Device, optimizer'", "order: [device, optimizer]"),
        ("recipe: {lr: '1e-4', optimizer: AdamW}", "recipe: {optimizer: adamw, lr: 0.0001}"),
        ("recipe: {betas: '(0.8, 0.9)', decay: off, clip_norm: None}", "recipe: {betas: [0.8, 0.9]}"),
    ],
)
def test_a_spelling_gives_the_case_that_the_clean_one_does(loaded, typed, clean):
    first, second = (loaded(f"steps: 5\nrecipe:\ncases: [{{name: a, {x} }}]").cases[0] for x in (typed, clean))
    assert first.model_dump() == second.model_dump()


def test_a_case_inherits_from_the_suite_but_not_from_the_reference(loaded):
    suite = loaded(
        "steps: 5\nenv: {A: 1, B: 010}\ncwd: my src\ntimeout: 2 min\nreference: {command: a, env: {R: 1}}\n"
        "cases: [{name: a, command: b, env: {A: no}}]"
    )
    case = suite.case("a")
    assert (case.env, case.cwd, case.timeout) == ({"A": "no", "B": "010"}, "my src", 120)
    assert suite.reference.env == {"A": "1", "B": "010", "R": "1"}


@pytest.mark.parametrize("off", ["null", "none"])
def test_a_case_overrides_only_the_recipe_keys_that_it_sets(loaded, off):
    suite = loaded(
        "steps: 5\nrecipe: {lr: 0.3, clip_norm: 1}\n"
        f"cases: [{{name: a, recipe: {{batch_size: 8, clip_norm: {off}, lr: null}}}}]"
    )
    recipe = suite.case("a").recipe
    assert (recipe.lr, recipe.micro_batch, recipe.clip_norm) == (0.3, 8, None)
    assert suite.reference.recipe.clip_norm == 1


def test_the_trainer_receives_what_was_read(loaded):
    case = loaded(HEAD + "    loss_scale: 8\n    recipe: {model_args: {a: 'off', b: off, c: 007}}\n").cases[0]
    options = Options.model_validate(case.model_dump(include=set(Options.model_fields)))
    sent = Training(steps=10, recipe=case.recipe, options=options)
    received = Training.model_validate_json(sent.model_dump_json())
    assert received.model_dump() == sent.model_dump()
    assert received.recipe.model_args == {"a": "off", "b": False, "c": "007"}


def test_all_errors_come_at_once_in_the_order_of_their_lines(refused):
    errors = refused(
        "steps: 10\nsteps: 20\nrecipe:\n  learning_rate: 1\n  micro_batch: 5\ncases:\n"
        "  - name: a\n    precision: fp16\n    level: 02\n    resume_at: 10\n  - name: a\n    level: O2\n"
    )
    causes = {2: "line 1", 4: "`lr`", 5: "must divide", 9: "`O2`", 10: "`resume_at: 10`", 11: "line 7", 12: "fp32"}
    for error, (line, cause) in zip(errors, causes.items(), strict=True):
        assert error.startswith(f"{line}: ") and cause in error


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        (HEAD + "    precison: fp16\n    level: O2\n", 5, "Did you mean `precision`?"),
        (HEAD + "    precision: fp61\n    level: O2\n", 5, "Did you mean `fp16`?"),
        (HEAD + "    Loss-Scale: 2\n", 5, "Did you mean `loss_scale`?"),
        (HEAD + "    lr: 1\n", 5, "belongs under `recipe:`"),
        (HEAD + "precision: fp16\n", 5, "belongs in a case"),
        (HEAD + "    plant: {lr: 2}\n", 5, "Did you mean `learning_rate`?"),
        (HEAD + "    zebra: 1\n", 5, "The keys here are"),
        (HEAD + "    precision: [fp16, bf16]\n", 5, "use a `matrix:`"),
        (HEAD + "    recipe:\n      lr: 0,01\n", 6, "a point for decimals"),
        (HEAD + "    recipe:\n      betas: [0.9]\n", 6, "two values"),
        (HEAD + "    ranks: 1.5\n", 5, "a whole number, but is `1.5`"),
        (HEAD + "    env:\n      A:\n", 6, "`env.A`: has no value"),
        (HEAD + '    cwd: "a\\0"\n', 5, "NUL"),
        (HEAD + "  - {name: other, same_as: A}\n", 5, "Did you mean `a`?"),
        (HEAD + "  - precision: fp16\n", 5, "`name` is missing"),
        (HEAD + "  - fp16\n", 5, "a case is a mapping"),
        (HEAD + "baseline: .\n", 5, "is a folder"),
        (HEAD + "baseline: suite.yaml\n", 5, "overwrite this suite"),
        (HEAD.replace("recipe:", "recipe: {}") + "reference: {command: a}\n", 5, "not both"),
        (HEAD.replace("recipe:\n", ""), 1, "either `recipe:`"),
        (HEAD.replace("recipe", "recipie"), 2, "Did you mean `recipe`?"),
        (HEAD.replace("10", "100001"), 1, "at most 100,000"),
        (HEAD.replace("10", "1"), 1, "at least 2"),
        ("steps: 5\nrecipe:\n", 1, "no cases"),
        ("steps: 5\nrecipe:\ncases:\n  a: {}\n", 3, "should be a list"),
        ("steps: 5\nreference: a\ncases: [{name: a, command: b}]", 2, "as `command:`"),
        ("steps: 5\nreference: {command: ['']}\ncases: [{name: a, command: b}]", 2, "names no program"),
    ],
)
def test_one_mistake_gets_one_error_with_advice(refused, text, line, advice):
    [error] = refused(text)
    assert error.startswith(f"{line}: ")
    assert advice in error


def test_an_accent_typed_apart_gives_the_same_name(refused):
    [error] = refused(HEAD + "  - name: caf\xe9\n  - name: cafe\u0301\n")
    assert "already on line 5" in error


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere paths are UTF-8 in every locale")
def test_a_path_that_the_locale_cannot_spell_is_explained(written):
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "convcheck", "validate", written(HEAD + "name: zoë\n")]
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 2
    assert "Set PYTHONUTF8=1" in result.stderr


def assert_loads_or_is_refused_by_line(loaded, content):
    try:
        suite = loaded(content)
    except SuiteError as error:
        assert all(re.search(r"suite\.yaml:\d+: \S", line) for line in str(error).split("\n"))
    else:
        assert suite.cases
        assert json.loads(json.dumps(suite.definition(), allow_nan=False)) == suite.definition()


KEYS = sorted({key for x in (SuiteFile, Case, Recipe, Plant, Reference) for key in x.model_fields} | {"exclude", ""})
scalars = st.sampled_from([None, "", "a", "fp16", "O2", "a:b", "\0", "~x", True, 0, -1, 2, 0.5, 1e308, "2**99"])
values = st.recursive(
    scalars, lambda x: st.lists(x, max_size=2) | st.dictionaries(st.sampled_from(KEYS), x, max_size=2), max_leaves=4
)


def sections(model):
    return st.dictionaries(st.sampled_from([*model.model_fields, "exclude", "matrix"]), values, max_size=2)


@settings(max_examples=100)
@given(sections(SuiteFile), sections(Recipe) | sections(Reference), sections(Case), sections(Case), st.booleans())
def test_any_value_under_any_key_loads_or_is_refused(loaded, top, inner, case, axes, own):
    cases = [{"name": "a", **case}, {"matrix": axes or {"seeds": 2}}]
    content = {"steps": 5, "reference" if own else "recipe": inner, "cases": cases} | top
    assert_loads_or_is_refused_by_line(loaded, json.dumps(content))


SAMPLE = "x-a: &a {precision: fp16}\n" + HEAD + '    <<: *a\n    cwd: "b"\n    matrix:\n      level: [O1, O2]\n'
edits = st.tuples(
    st.integers(0, len(SAMPLE)), st.integers(0, 3), st.text("\t\n :-[]{}&*!|>'\"%#?,\\\xa0\x85", max_size=2)
)


@settings(max_examples=100)
@given(st.lists(edits, min_size=1, max_size=3))
def test_any_typing_mistake_loads_or_is_refused(loaded, edits):
    text = SAMPLE
    for at, deleted, inserted in edits:
        text = text[:at] + inserted + text[at + deleted :]
    assert_loads_or_is_refused_by_line(loaded, text)


@given(st.binary(max_size=40))
def test_any_bytes_load_or_are_refused(loaded, content):
    assert_loads_or_is_refused_by_line(loaded, content)


def test_a_case_adds_its_places_to_the_suites(loaded):
    suite = loaded("steps: 2\nrecipe:\nkeep_fp32: 1.10\naccept: curve@*\ncases: [{name: a, keep_fp32: [2, head]}]")
    assert [(x.keep_fp32, x.accept) for x in (suite.reference, *suite.cases)] == [
        ([], []),
        (["1.10", "2", "head"], ["curve@*"]),
    ]
