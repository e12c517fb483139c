import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convcheck.core.errors import UsageError
from convcheck.report import files
from convcheck.report.results_json import read_results, render


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.data())
def test_any_results_are_read_back_as_they_were_written(any_results, tmp_path_factory, data):
    written, out = render(data.draw(any_results)), tmp_path_factory.mktemp("out")
    (out / files.RESULTS).write_text(written)
    assert render(read_results(out)) == written


def test_notes_of_the_first_release_get_their_kinds(tmp_path):
    case = {"name": "c", "outcome": "passed", "notes": ["Bit-identical to the baseline.", "Something else."]}
    (tmp_path / files.RESULTS).write_text(json.dumps({"suites": [{"name": "s", "file": "", "cases": [case]}]}))
    assert read_results(tmp_path).cases[0].note_kinds == ["identical", "other"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "not JSON"),
        ('{"suites": 1}', "is damaged: suites"),
        ('{"suites": [], "format": 99}', "Upgrade convcheck"),
        ('{"suites": [{"name": "s", "file": "", "cases": [], "baseline_copy": "../x"}]}', "outside"),
    ],
)
def test_bad_results_are_refused(tmp_path, content, complaint):
    (tmp_path / files.RESULTS).write_text(content)
    with pytest.raises(UsageError, match=complaint):
        read_results(tmp_path)
