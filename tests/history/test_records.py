import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from made_up_nights import GREEN, recorded

from convcheck.core.errors import ConvcheckWarning
from convcheck.history import records


def test_jobs_that_start_in_one_second_lose_no_record(tmp_path):
    (record,) = recorded(GREEN)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: records.add(tmp_path, record), range(40)))
    assert records.read_all(tmp_path) == [record] * 40


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"started": "2026', "not JSON"),
        ("[]", "damaged"),
        ('{"format": 2}', "newer convcheck"),
        ("\0\xff", "not JSON"),
    ],
)
def test_a_damaged_record_is_skipped_with_a_warning(tmp_path, content, words):
    records.add(tmp_path, *recorded(GREEN))
    (tmp_path / "20260101T000000Z-00000000.json").write_text(content)
    (tmp_path / ".20260101T000000Z-00000001.json.tmp").write_text("{")  # what a kill leaves
    with pytest.warns(ConvcheckWarning, match=words) as caught:
        assert records.read_all(tmp_path) == recorded(GREEN)
    assert len(caught) == 1


def test_a_record_with_no_reason_and_no_list_of_cases_opens(tmp_path):
    case = {"suite": "suite", "case": "case", "outcome": "error"}
    content = {"started": "2026-03-01T00:00:00Z", "cases": [case], "format": 1}
    (tmp_path / "20260301T000000Z-00000000.json").write_text(json.dumps(content))
    (record,) = records.read_all(tmp_path)
    assert record.suites == {} and "not recorded" in record.cases[0].reason
