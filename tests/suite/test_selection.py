import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcheck.core.errors import SuiteError, UsageError
from convcheck.suite.selection import bundled_names, load_suites, select

SUITE = "steps: 10\nrecipe:\ncases: [{name: a}]\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text=SUITE):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")

    return write


@pytest.mark.parametrize("name", bundled_names())
def test_every_bundled_suite_loads_by_its_name(name):
    [suite] = load_suites([name])
    assert suite.argument == name


def test_a_file_wins_over_a_bundled_suite(write):
    write("smoke.yaml")
    assert [case.name for case in load_suites(["smoke.yaml"])[0].cases] == ["a"]


def test_a_folder_stands_for_the_suites_directly_in_it(write):
    for name in ("b.YML", "a 模型.yaml", ".hidden.yaml", "c.json", "more.yaml/d.yaml"):
        write(f"my suites/{name}")
    assert [suite.name for suite in load_suites(["my suites"])] == ["a 模型", "b"]


def test_a_suite_named_twice_is_loaded_once(write, tmp_path):
    write("a.yaml")
    assert len(load_suites(["a.yaml", tmp_path / "a.yaml", "."])) == 1


def test_the_errors_of_all_arguments_come_together_and_once(write):
    write("sub/mine.yaml", SUITE + "zebra: 1\n")
    with pytest.raises(SuiteError) as caught:
        load_suites(["sub/mine.yaml", "sub", "sub/mine.yml", "smok", "."])
    unknown, misspelled, bundled, empty = str(caught.value).split("\n")
    assert unknown.startswith("sub/mine.yaml:4: unknown key")
    assert misspelled.endswith("Did you mean `sub/mine.yaml`?")
    assert bundled.endswith("Did you mean `smoke`?")
    assert "no .yaml or .yml file" in empty


@pytest.mark.parametrize("argument", ["", "x" * 5000 + "/a", "[a/b"], ids=["empty", "long", "bracket"])
def test_an_odd_argument_is_simply_not_found(argument):
    with pytest.raises(SuiteError, match="no such file"):
        load_suites([argument])


def test_two_suites_cannot_share_a_name(write):
    write("a.yaml")
    write("b.yaml", SUITE + "name: a\n")
    with pytest.raises(SuiteError, match=r"a\.yaml is also named"):
        load_suites(["."])


def test_only_suites_with_one_reference_can_share_a_baseline(write):
    write("a.yaml")
    write("b.yaml", SUITE + "baseline: baselines/a.json\n")
    assert len(load_suites(["."])) == 2
    write("a.yaml", SUITE.replace("10", "11"))
    with pytest.raises(SuiteError, match="cannot share a baseline"):
        load_suites(["."])


def test_suites_of_one_name_in_two_folders_are_told_apart_and_keep_their_baselines(tmp_path):
    for folder in ("vision", "text/small"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "convcheck.yaml").write_text("steps: 2\nrecipe:\ncases: [{name: a}]\n")
    together = load_suites([tmp_path / "vision", tmp_path / "text/small"])
    assert [x.name for x in together] == ["vision/convcheck", "text/small/convcheck"]
    assert [x.baseline_path for x in together] == [load_suites([x.path])[0].baseline_path for x in together]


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
        ("it's or \"\\ or in", []),
        ("checks::", NAMES),
    ],
)
def test_selection(picked, expression, names):
    assert picked(expression) == names


@pytest.mark.parametrize(
    "expression", ["a b", "a and", "(a", "a)", "not", "or a", "()", "(" * 999, "a (b)", "a not b"], ids=range(10)
)
def test_a_malformed_expression_is_a_usage_error(picked, expression):
    with pytest.raises(UsageError, match="-k"):
        picked(expression)


expressions = st.recursive(
    st.sampled_from(["fp", "16", "o2", "z"]),
    lambda x: st.one_of(*(st.builds(form.format, x, x) for form in ("{} and {}", "{} or {}", "not {}", "({})"))),
    max_leaves=8,
)


@given(expressions)
def test_an_expression_and_its_negation_partition_the_cases(picked, expression):
    assert sorted(picked(expression) + picked(f"not ({expression})")) == sorted(NAMES)
