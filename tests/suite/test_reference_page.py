"""docs/suites.md against the reader."""

import re
from pathlib import Path

import pytest

from convcheck.core.causes import INTENDABLE
from convcheck.suite import document, schema
from convcheck.suite.schema import json_schema

PAGE = (Path(__file__).parents[2] / "docs" / "suites.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
SCHEMA = json_schema()
KEYS = {"Suite": set(SCHEMA["properties"])} | {name: set(x["properties"]) for name, x in SCHEMA["$defs"].items()}


@pytest.mark.parametrize("section", KEYS)
def test_each_key_has_a_row_and_each_row_a_key(section):
    cells = re.findall(r"^\| (`.*?) \|", SECTIONS[section].partition("\n### ")[0], re.MULTILINE)
    expected = KEYS[section] - KEYS["Case"] if section == "Matrix" else KEYS[section]
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == expected


def test_each_fixed_word_is_named():
    words = (*schema.PRECISIONS, *schema.LEVELS, *schema.SET_UP_STEPS, *schema.RESUMED_STATE, *INTENDABLE)
    assert [word for word in words if f"`{word}`" not in PAGE] == []


def test_each_example_loads(loaded):
    examples = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert examples
    for example in examples:
        assert all(case.name in PAGE for case in loaded(example).cases)


@pytest.mark.parametrize(
    ("row", "limit"),
    [
        ("File size", document.MAX_BYTES // 1024),
        ("Nesting", document.MAX_DEPTH),
        ("Keys and values", document.MAX_WRITTEN),
        ("Values", document.MAX_VALUES),
        ("Cases", schema.MAX_CASES),
        ("`steps`", schema.MAX_STEPS),
        ("Errors", document.MAX_ERRORS),
    ],
)
def test_the_stated_limits_are_the_real_ones(row, limit):
    assert re.search(rf"^\| {row}.* \| {limit:,} ", SECTIONS["Limits"], re.MULTILINE)
