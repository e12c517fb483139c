import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcheck.core.errors import SuiteError
from convcheck.suite.document import MAX_BYTES, MAX_ERRORS, read_document

TEXT = "name: Größe 模型\ncases:\n  - lr: 1e-4\n    flag: no\n"
VALUE = {"name": "Größe 模型", "cases": [{"lr": "1e-4", "flag": "no"}]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_neither_values_nor_lines(written, encoding, ending):
    document = read_document(written(TEXT.replace("\n", ending).encode(encoding)))
    assert document.value == VALUE
    assert document.line_of(("cases", 0, "flag")) == 4


@pytest.mark.parametrize(
    ("old", "new"), [(": ", ":\t"), (": ", ":\xa0"), ("  ", "\xa0\xa0"), ("\n", "\t\n"), ("\n", "\t# note\n")]
)
def test_other_blanks_separate_as_spaces_do(written, old, new):
    assert read_document(written(TEXT.replace(old, new))).value == VALUE


texts = st.text("a1 \t\n\0\"'\\/:#-{é模\U0001f600\u2028", max_size=6)
trees = st.recursive(st.none() | texts, lambda x: st.lists(x, max_size=3) | st.dictionaries(texts, x), max_leaves=6)


@given(st.dictionaries(texts, trees, max_size=3), st.sampled_from([None, 2, "\t"]))
def test_json_is_read_as_json(written, value, indent):
    assert read_document(written(json.dumps(value, indent=indent))).value == value


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(written):
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {<<: [*a, *b], x: 3}\n"
    assert read_document(written(text)).value["c"] == {"x": "3", "y": "1", "z": "2"}


@pytest.mark.parametrize("merge", ["<<: *a, <<: *b", '"<<": [*a, *b]', "<<: {<<: *b, x: 1, y: 1}"])
def test_every_spelling_of_a_merge_gives_the_same_keys_in_the_same_order(written, merge):
    document = read_document(written(f"a: &a {{x: 1, y: 1}}\nb: &b {{y: 2, z: 2}}\nc: {{{merge}, x: 3}}\n"))
    assert list(document.value["c"].items()) == [("y", "1"), ("z", "2"), ("x", "3")]
    assert [document.line_of(("c", key)) for key in "zx"] == [2, 3]


@pytest.mark.filterwarnings("error")
def test_an_anchor_can_be_defined_again(written):
    assert read_document(written("a: &x 1\nb: &x 2\nc: *x\n")).value["c"] == "2"


def test_a_tag_builds_nothing(written):
    assert read_document(written("a: !!python/object/apply:int ['1']\n")).value == {"a": ["1"]}


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("", "1: a suite is a mapping"),
        ("- a\n", "1: a suite is a mapping"),
        ("a: 1\nb: Größe\n".encode("cp1252"), "2: this is not UTF-8"),
        ("```yaml\na: 1\n```\n", "1: this is a Markdown fence"),
        ("a: 1\n<<<<<<< HEAD\nb: 1\n", "2: this is a merge conflict"),
        ("a: 1\nb:2\nc: 3\n", "2: a key needs a space"),
        ("a:1\nb: 2\n", "1: a key needs a space"),
        ("a: 1\nb = 2\nc: 3\n", "2: a key must be followed by"),
        ("a: 1\nb: {python} train.py\n", "2: text that starts with `{`"),
        ("a: 1\nb: note: this\n", "2: text with `: `"),
        ("a: 'open\nb: 1\nc: 2\n", "1: a quote that opens"),
        ("a: [1, 2\nb: 1\n", "1: a bracket opens"),
        ("a: 1\nb: *c\n", "2: this alias has no"),
        ('a: 1\nb: "C:\\data"\n', "2: in double quotes"),
        ("a: 1\nb: \x01\n", "2: there is a control character"),
        ("a: 1\n\tb: 2\n", "2: indented with a tab"),
        ("a:\n  b: 1\n  \tc: 2\n", "3: indented with a tab"),
        ("a: |\n\tb\n", "2: indented with a tab"),
        ("a: 1\n---\nb: 1\n", "2: a file holds one suite"),
        ("a:\n    b: 1\n  c: 1\n", "3: not valid YAML"),
        ("%YAML 1.3\n---\na: 1\n", "1: not valid YAML"),
        ('a: 1\nb: 2\nc: 3\nd: "\\UFFFFFFFF"\n', "4: not valid YAML"),
    ],
)
def test_a_malformed_file_gets_its_line_and_cause(refused, content, start):
    [error] = refused(content)
    assert error.startswith(start)


def test_every_tab_indent_is_reported(refused):
    errors = refused("steps: 5\nrecipe:\n\tlr: 1\ncases:\n\t- name: a\n\t\tprecison: fp16\n")
    assert [(error.partition(":")[0], "tab" in error) for error in errors] == [("3", True), ("5", True), ("6", True)]


def test_a_tab_inside_text_is_not_blamed_for_another_mistake(refused):
    [error] = refused("a: |\n  x\n  \ty\nb: *c\n")
    assert error.startswith("4: this alias has no")


def test_an_invisible_character_is_shown(refused):
    assert "2: unknown key `steps\\u200b`. Did you mean `steps`?" in refused("recipe:\nsteps\u200b: 5\n")


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(9))
PAST_A_LIMIT = {
    "size": ("#" * (MAX_BYTES + 1), "256 KiB"),
    "nesting": ("a: " + "[" * 40 + "]" * 40, "32 levels"),
    "written": ("a: [" + "x," * 20_000 + "]", "10,000 keys and values"),
    "aliases": (LAUGHS, "100,000 values"),
    "merges": (MERGES, "100,000 values"),
    "long aliases": (f"a: &a {'x' * 50_000}\nb: [{'*a,' * 300}]", "100,000 values"),
    "cycle": ("a: &a [*a]", "contain itself"),
    "merged cycle": ("a: &a {<<: *a}", "contain itself"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_told_the_limit(refused, name):
    content, limit = PAST_A_LIMIT[name]
    [error] = refused(content)
    assert limit in error


def test_errors_are_cut_off(refused):
    errors = refused("a: 1\n" * 300)
    assert ["100 errors" in line for line in errors[MAX_ERRORS:]] == [True]


def test_an_unreadable_file_is_named(tmp_path):
    with pytest.raises(SuiteError, match=r"gone\.yaml: cannot be read"):
        read_document(tmp_path / "gone.yaml")
