import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from convcheck.suite.values import Seconds, Unquoted, infer_types, parse_number, split_command, suggestion


@pytest.mark.parametrize("text", ["65536", " +65536 ", "65_536", "2**16", "2 ^ 16", "2.0**16", "6.5536E4", "065536"])
def test_spellings_of_a_number(text):
    assert parse_number(text) == 65536


@pytest.mark.parametrize("text", ["", "nan", "inf", "1e999", "0,1", "0**-1", "9**9**9", "9" * 5000, "²"], ids=range(9))
def test_what_is_no_finite_number_stays_text(text):
    assert parse_number(text) == text


@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**29), 10**29))
def test_a_printed_number_is_read_back_exactly(value):
    assert parse_number(repr(value)) == value


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("90s", 90), ("2 mins", 120), ("1.5 Hours", 5400)])
def test_times(text, seconds):
    assert TypeAdapter(Seconds).validate_python(text) == seconds


@pytest.mark.parametrize("text", ["5 ms", "1.2.3 s", "0", "soon"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(ValueError, match=r"number|greater"):
        TypeAdapter(Seconds).validate_python(text)


def test_arguments_get_the_type_they_look_like_once():
    given = {"a": ["1e-3", "True", Unquoted("no"), "no", Unquoted("None"), Unquoted("none"), "007", "2024_01", "1_000"]}
    expected = {"a": [0.001, True, False, "no", None, "none", "007", "2024_01", 1000]}
    assert infer_types(given) == infer_types(expected) == expected


@given(st.lists(st.text(" \\\n'\"$>;&#=a模“\xa0", max_size=5), max_size=4))
def test_quoted_words_come_back_unchanged(words):
    assert split_command(shlex.join(["python", *words])) == ["python", *words]


@pytest.mark.parametrize("gap", ["  ", "\n", " \\\n  ", " \\ ", "\xa0"])
def test_a_command_can_be_broken_over_lines(gap):
    assert split_command(f"python my\\ train.py{gap}--amp") == ["python", "my train.py", "--amp"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("python a.py && python b.py", "`&&`"),
        ("python a.py; python b.py", "`;`"),
        ("python a.py | tee log", r"`\|`"),
        ("python a.py >log", "`>`"),
        ("python a.py 2>&1", "`2>&1`"),
        ("python a.py --data=$HOME/x", r"`\$HOME`"),
        ("cd src\npython a.py", "`cwd:`"),
        ("SEED=1 python a.py", "`env:`"),
        ("python a.py \N{EN DASH}amp", "word processor"),
        ("python a.py --name “a b”", "word processor"),
        ("python 'a.py", "no closing quotation"),
    ],
)
def test_what_only_a_shell_would_understand_is_refused(command, cause):
    with pytest.raises(ValueError, match=cause):
        split_command(command)


def test_a_shell_can_be_asked_for():
    assert split_command('bash -c "a > $LOG && b"') == ["bash", "-c", "a > $LOG && b"]


def test_a_suggestion_ignores_case_and_keeps_the_known_spelling():
    assert suggestion("FP16_o2", ["fp16_O2", "bf16"]) == " Did you mean `fp16_O2`?"
    assert suggestion("zebra", ["fp16"]) == ""
