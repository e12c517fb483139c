import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from convcheck.core.errors import ConvcheckWarning, Exit
from convcheck.history import records
from convcheck.history.records import Entry, Record
from convcheck.history.trends import collect_case_histories, find_trend_warnings
from convcheck.report import nights

GREEN = Entry("suite", "case", "passed", None, 0.3, 0.1, 2**30, "aaa", environment={"torch": "2.11", "driver": "570"})
RED = replace(GREEN, outcome="failed", cause="curve", band_used=4.0, commit="bbb")
OTHER, BOTH = replace(GREEN, case="other"), ["case", "other"]
SKIPPED = Entry("suite", "case", "skipped", reason="It needs a GPU.")


def recorded(*entries):
    return [Record(datetime(2026, 3, 1, tzinfo=UTC) + timedelta(days=at), [x]) for at, x in enumerate(entries)]


def nights_of(*runs):
    """Each run is its entries, and the names that its suite then had."""
    first = datetime(2026, 3, 1, tzinfo=UTC)
    return nights.Overview(
        [
            Record(first + timedelta(days=at), entries, suites={"suite": names} if names else {})
            for at, (entries, names) in enumerate(runs)
        ]
    )


def course(*entries):
    return collect_case_histories(recorded(*entries))[0]


def warned(*entries):
    return " ".join(find_trend_warnings(course(*entries)))


def test_a_red_case_has_its_first_red_night_and_what_changed_then():
    first = replace(RED, environment={"torch": "2.12", "driver": "580"})
    since = course(GREEN, GREEN, first, replace(GREEN, outcome="skipped"), replace(first, commit="ccc")).red_since
    assert re.findall(r"2026-03-\d+|\d nights", since) == ["2026-03-03", "2 nights", "2026-03-02"]
    assert re.findall(r"\w+ [\w.]+ -> [\w.]*\w", since) == [
        "commit aaa -> bbb",
        "torch 2.11 -> 2.12",
        "driver 570 -> 580",
    ]
    assert "never passed" in course(RED).red_since
    assert "No change" in course(GREEN, replace(RED, commit="aaa")).red_since
    assert course(RED, GREEN).red_since is None


def test_flips_are_more_than_a_break_and_its_fix():
    assert not warned(GREEN, RED, GREEN)
    assert "3 times" in warned(GREEN, RED, GREEN, RED)
    assert "no recorded change" in warned(GREEN, replace(RED, commit="aaa"), GREEN)


def test_band_use_that_creeps_is_told_from_noise_and_from_a_new_baseline():
    def using(*shares):
        return [replace(GREEN, band_used=x) for x in shares]

    assert "from 35% to 55%" in warned(*using(0.3, 0.35, 0.4, 0.5, 0.55, 0.6))
    assert not warned(*using(0.3, 0.32, 0.34, 0.36, 0.38, 0.4))
    assert not warned(*using(0.3, 0.6, 0.3, 0.6, 0.3, 0.6))
    assert not warned(*using(0.3, 0.3, 0.3), *(replace(x, baseline="new") for x in using(0.6, 0.6, 0.6)))


def test_time_and_memory_are_held_to_their_own_past_on_the_same_hardware():
    def taking(*seconds):
        return [replace(GREEN, step_seconds=x) for x in seconds]

    calm = taking(0.1, 0.101, 0.099, 0.1, 0.102)
    assert "Step time is 120 ms" in warned(*calm, *taking(0.12))
    assert not warned(*calm, *taking(0.108))
    assert not warned(*calm[1:], *taking(0.2))
    assert not warned(*taking(0.1, 0.12, 0.09, 0.11, 0.08, 0.14))
    assert not warned(*calm, replace(GREEN, step_seconds=0.2, hardware="other"))
    assert "Step time" in warned(*calm, *taking(*(0.1 + 0.004 * x for x in range(12))))
    assert "Peak memory" in warned(*calm, replace(GREEN, memory=1.1 * 2**30))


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
    page = nights.page(nights.Overview(records.read_all(tmp_path)))
    assert "<h1>Red" in page and "reason was not recorded" in page


def test_the_page_plots_each_measure_and_keeps_names_as_text():
    every = recorded(*(replace(x, case="<script>") for x in (GREEN, GREEN, RED)))
    page = nights.page(nights.Overview(every))
    assert "<script>" not in page and page.count('class="ours"') == 3 and "commit aaa -&gt; bbb" in page


@pytest.mark.slow
def test_real_nights(cli, project, tmp_path):
    assert cli("history", "nights").returncode == 2
    for command, code in (("python mlp.py bf16", 0), ("python mlp.py", 1)):
        suite = project({"half": {"command": command, "precision": "bf16"}})
        done = cli("run", str(suite), "--history", "nights")
        assert done.returncode == code
    reports = [(tmp_path / "convcheck-out" / x).read_text() for x in ("junit.xml", "summary.md", "report.html")]
    shown = cli("history", "nights")
    assert shown.returncode == 0 and cli("history", "nights", "--strict").returncode == 1
    for text in (done.stdout, shown.stdout, *reports, (tmp_path / "nights" / "history.html").read_text()):
        assert "Changed since the last green night" in text and "s definition" in text
    (entry,) = json.loads(min((tmp_path / "nights").glob("*.json")).read_text())["cases"]
    assert entry["step_seconds"] > 0 and entry["memory"] > 2**26 and 0 < entry["band_used"] < 1


@pytest.mark.slow
def test_real_nights_with_a_crash_and_a_selection(cli, project):
    other = {"other": {"command": "python mlp.py"}}
    suite = project({"crashes": {"command": "python mlp.py at=3 do=1/0"}, **other})
    assert cli("run", str(suite), "-k", "crashes", "--history", "nights").returncode == 3
    assert cli("run", str(suite), "-k", "other", "--history", "nights").returncode == 0
    shown = cli("history", "nights", "--strict")
    assert shown.returncode == 1 and "ZeroDivisionError" in shown.stdout
    assert cli("run", str(project(other)), "--history", "nights").returncode == 0
    assert cli("history", "nights", "--strict").returncode == 0


@pytest.mark.parametrize("names", [BOTH, None], ids=["new records", "records that do not list the suite's cases"])
def test_a_red_case_stays_red_while_only_others_are_selected(names):
    overview = nights_of(([RED, OTHER], names), ([OTHER], names))
    assert overview.verdict == ("Red", "failed", Exit.FAILED)
    assert overview.tally.startswith("1 of 2 red")
    assert overview.rows[0].absence == "last ran 2026-03-01"
    assert [bool(x) for x in overview.rows[0].outcomes(5)] == [True, False]


def test_a_case_that_has_left_its_suite_counts_again_only_if_it_returns():
    runs = [([RED, OTHER], BOTH), ([OTHER], ["other"])]
    gone = nights_of(*runs)
    assert (gone.verdict.words, gone.verdict.strict_exit) == ("Green", Exit.PASSED)
    assert gone.tally.startswith("0 of 1 red") and "left its suite" in gone.rows[-1].absence
    assert nights_of(*runs, ([RED], BOTH)).verdict.words == "Red"


def test_skipping_a_red_case_does_not_mend_it():
    overview = nights.Overview(recorded(RED, SKIPPED))
    assert overview.verdict.words == "Red"
    assert '<details class="case failed"' in nights.page(overview)


@pytest.mark.parametrize("earlier", [SKIPPED, GREEN])
def test_a_night_of_skips_is_not_green(cli, tmp_path, earlier):
    for record in recorded(earlier, SKIPPED):
        records.add(tmp_path, record)
    shown = cli("history", ".", "--strict")
    assert shown.returncode == Exit.NOTHING_RAN and SKIPPED.reason in shown.stdout
    assert "<h1>Nothing ran" in (tmp_path / "history.html").read_text()


def test_a_skip_among_passes_is_counted():
    overview = nights_of(([SKIPPED, OTHER], BOTH))
    assert overview.verdict.words == "Green" and "1 skipped" in overview.tally


def test_neither_a_warning_nor_an_unreadable_last_night_is_plain_green():
    flipping = nights.Overview(recorded(GREEN, replace(RED, commit="aaa"), GREEN))
    unread = nights.Overview(recorded(GREEN), newest_is_unread=True)
    assert [(x.verdict.tone, x.verdict.strict_exit) for x in (flipping, unread)] == [("error", 1), ("error", 3)]


def test_a_crash_has_its_reason_and_a_marked_gap_in_each_plot():
    crash = Entry("suite", "case", "error", reason="It crashed. KeyError: '<b>'")
    page = nights.page(nights.Overview(recorded(GREEN, GREEN, crash, GREEN, GREEN, crash)))
    assert "KeyError: &#39;&lt;b&gt;&#39;" in page.partition("</summary>")[0]
    assert [path.count("M") for path in re.findall('class="ours" d="(.*?)"', page)] == [2, 2, 2]
    assert re.findall('<rect class="red" x="(.*?)"', page) == ["33.3%", "83.3%"] * 3
