"""The outcome of a watched job, from made-up samples."""

import math
from dataclasses import asdict

import pytest
from made_up import healthy

from convcheck.core.results import SamplePoint
from convcheck.judge import monitor as monitor_module
from convcheck.judge.monitor import MAX_POINTS, Monitor, Points, SampleReader
from convcheck.trace import writer
from convcheck.trace.events import Origin, SkippedLoss, Step
from convcheck.trace.reader import Trace
from convcheck.trace.samples import SampleFile


@pytest.mark.parametrize(("code", "outcome"), [(0, "passed"), (None, "passed"), (1, "error"), (-9, "error")])
def test_a_job_that_ends_badly_does_not_pass(code, outcome):
    monitor = Monitor()
    monitor.add_sample([healthy()])
    monitor.end(code)
    assert monitor.result().outcome == outcome
    assert ("at least" in monitor.describe_samples()) == (code in (None, -9))


def test_a_million_steps_keep_their_mean_and_their_worst_error_in_few_points():
    points = Points()
    for step in range(100, 1_000_001, 100):
        points.add(SamplePoint(step, step, None, None, float(step == 777_700), None))
    merged = points.to_list()
    assert MAX_POINTS / 2 <= len(merged) <= MAX_POINTS
    assert sum(x.loss * x.count for x in merged) / 10_000 == pytest.approx(500_050)
    assert [x.step for x in merged if x.local_error] == [pytest.approx(777_700, abs=5000)]


@pytest.mark.parametrize(("last_scale", "causes"), [(0.5, ["scale-collapse"]), (1.0, [])])
def test_a_loss_scale_has_collapsed_once_it_is_below_1(last_scale, causes):
    monitor = Monitor()
    steps = [Step(step=x, loss=2.0, skipped=True, scale=last_scale * 2 ** (120 - x)) for x in range(101, 121)]
    monitor.add_losses(Trace(records=steps))
    assert [x.cause for x in monitor.result().findings] == causes


def origin_at(step, source):
    inf = {"value": "inf", "dtype": "float16", "from_finite": True, "overflow": True}
    return Origin(step=step, phase="forward", module=None, operator="exp", source=source, **inf)


def skips_from(first_step, origin=None):
    return SkippedLoss(step=900, first_step=first_step, count=2, in_a_row=1, ends_run=False, origin=origin)


@pytest.mark.parametrize(
    ("report", "source"),
    [
        (Trace(probes=[skips_from(6)]), "fork.py:1"),
        (Trace(probes=[skips_from(6, origin_at(8, "own.py:1"))]), "fork.py:1"),
        (Trace(probes=[skips_from(6, origin_at(900, "own.py:1"))]), "own.py:1"),
        (Trace(probes=[skips_from(800)]), None),
        (Trace(probes=[skips_from(6)], rank=1, world=2), None),
        (Trace(records=[Step(step=6, loss=math.nan)], probes=[origin_at(6, "own.py:1")]), "fork.py:1"),
        (Trace(records=[Step(step=900, loss=math.nan)]), None),
    ],
)
def test_the_origin_from_a_fork_explains_only_its_own_rank_and_steps(report, source):
    monitor = Monitor()
    monitor.add_losses(Trace(probes=[origin_at(6, "fork.py:1")]))
    monitor.add_losses(report)
    assert [x.source for x in monitor.result().findings] == [source]


def test_a_crash_long_after_a_skipped_batch_is_not_blamed_on_it():
    monitor = Monitor()
    monitor.add_losses(Trace(probes=[origin_at(6, "fork.py:1")]))
    monitor.add_losses(Trace(probes=[skips_from(6)]))
    monitor.end(1)
    assert [x.severity for x in monitor.result().findings] == ["warning"]


def write_losses(folder, number, *events):
    with (folder / SampleFile(5, "losses", 0, number).name).open("w") as stream:
        for fields in map(asdict, events):
            writer.append(stream, fields.pop("kind"), **fields)


@pytest.mark.parametrize("source", ["fork.py:1", None])
def test_a_finding_waits_for_a_fork_until_that_reports_or_has_been_ended(tmp_path, monkeypatch, source):
    monitor, reader = Monitor(), SampleReader(tmp_path)
    write_losses(tmp_path, 0)
    write_losses(tmp_path, 1, skips_from(6))
    assert not reader.read_into(monitor)
    if source:
        write_losses(tmp_path, 0, origin_at(6, source))
    else:
        monkeypatch.setattr(monitor_module, "FORK_SECONDS", 0)
    reader.read_rest_into(monitor)
    assert [x.source for x in monitor.result().findings] == [source]
    assert not list(tmp_path.iterdir())
