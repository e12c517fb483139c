"""How many skipped batches make a failure, on made-up traces."""

import pytest

from convcheck.api.watch import _Reporter
from convcheck.core.secrets import Secrets
from convcheck.judge.monitor import Monitor
from convcheck.trace.events import Call, SkippedLoss
from convcheck.trace.reader import Trace


def judge(*skips):
    monitor = Monitor()
    for count, in_a_row, ends_run in skips:
        counts = {"count": count, "in_a_row": in_a_row}
        skip = SkippedLoss(step=90, first_step=7, ends_run=ends_run, test=Call(source="train.py:12"), **counts)
        monitor.add_losses(Trace(probes=[skip]))
    (finding,) = monitor.result().findings
    return finding


@pytest.mark.parametrize(
    ("count", "in_a_row", "ends_run", "severity"),
    [
        (1, 1, False, "warning"),
        (900, 15, False, "warning"),
        (16, 16, False, "failure"),
        (1, 1, True, "failure"),
        (9, 5, True, "failure"),  # it gave up after five in a row
        (9, 1, True, "warning"),  # its last batch was one more of those that it skips
    ],
)
def test_a_rare_skip_is_a_warning_at_the_programs_own_test(count, in_a_row, ends_run, severity):
    finding = judge((count, in_a_row, ends_run))
    assert (finding.cause, finding.severity, finding.source) == ("non-finite", severity, "train.py:12")


def test_a_warning_is_printed_again_only_as_a_failure(tmp_path):
    monitor, printed = Monitor(), []
    reporter = _Reporter(["job"], Secrets([], []), tmp_path, printed.append)
    for count, line in [(1, "train.py:12"), (4, "model.py:3"), (16, "model.py:3")]:
        skip = SkippedLoss(step=7, first_step=7, count=count, in_a_row=count, ends_run=False, test=Call(source=line))
        monitor.add_losses(Trace(probes=[skip]))
        reporter._print_news(monitor)
    assert ["FAILED" in x for x in printed] == [False, True]


def test_a_later_count_replaces_a_warning_but_not_a_failure():
    assert "in 40 batches" in judge((1, 1, False), (40, 1, False)).seen
    assert judge((1, 1, False), (17, 16, False), (32, 1, False)).severity == "failure"
