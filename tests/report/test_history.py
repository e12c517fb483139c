import json
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from made_up_nights import BOTH, GREEN, OTHER, RED, SKIPPED, recorded

from convcheck.core.errors import Exit
from convcheck.history import records
from convcheck.history.records import Entry, Record
from convcheck.report import history


def nights_of(*runs):
    """Each run is its entries, and the names that its suite then had."""
    first = datetime(2026, 3, 1, tzinfo=UTC)
    return history.Overview(
        [
            Record(first + timedelta(days=at), entries, suites={"suite": names} if names else {})
            for at, (entries, names) in enumerate(runs)
        ]
    )


def test_the_page_plots_each_measure_and_keeps_names_as_text():
    every = recorded(*(replace(x, case="<script>") for x in (GREEN, GREEN, RED)))
    page = history.page(history.Overview(every))
    assert "<script>" not in page and page.count('<path class="measured"') == 3 and "commit aaa -&gt; bbb" in page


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
    assert [bool(x) for x in overview.rows[0].latest_nights(5)] == [True, False]


def test_a_case_that_has_left_its_suite_counts_again_only_if_it_returns():
    runs = [([RED, OTHER], BOTH), ([OTHER], ["other"])]
    gone = nights_of(*runs)
    assert (gone.verdict.words, gone.verdict.strict_exit) == ("Green", Exit.PASSED)
    assert gone.tally.startswith("0 of 1 red") and "removed from its suite" in gone.rows[-1].absence
    assert nights_of(*runs, ([RED], BOTH)).verdict.words == "Red"


def test_skipping_a_red_case_does_not_make_it_green():
    overview = history.Overview(recorded(RED, SKIPPED))
    assert overview.verdict.words == "Red"
    assert '<details class="case failed"' in history.page(overview)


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
    flipping = history.Overview(recorded(GREEN, replace(RED, commit="aaa"), GREEN))
    unread = history.Overview(recorded(GREEN), newest_is_unread=True)
    assert [(x.verdict.tone, x.verdict.strict_exit) for x in (flipping, unread)] == [("error", 1), ("error", 3)]


def test_a_crash_has_its_reason_and_a_marked_gap_in_each_plot():
    crash = Entry("suite", "case", "error", reason="It crashed. KeyError: '<b>'")
    page = history.page(history.Overview(recorded(GREEN, GREEN, crash, GREEN, GREEN, crash)))
    assert "KeyError: &#39;&lt;b&gt;&#39;" in page.partition("</summary>")[0]
    assert [path.count("M") for path in re.findall('class="measured" d="(.*?)"', page)] == [2, 2, 2]
    assert re.findall('<rect class="red" x="(.*?)"', page) == ["33.3%", "83.3%"] * 3
