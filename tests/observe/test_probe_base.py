"""What every probe inherits."""

import re

import pytest

from convcheck.observe import probes
from convcheck.observe.probes.base import NeedsRerun, Probe
from convcheck.trace.watch import Interventions, ProbePlan, Watch


def broken_by(error, eager=False):
    events = []
    probe = Probe(Watch(9, probes=ProbePlan([1, 9]), interventions=Interventions(eager=eager)), events.append)
    probe.name = "any"
    with probe.running(1):
        raise error
    assert not probe.is_due(9)
    (event,) = events
    return event


def test_an_exception_ends_the_probe_and_names_its_line():
    event = broken_by(KeyError("x"))
    assert re.fullmatch(r"convcheck/observe/probes/base.py:\d+: KeyError: 'x'", event.reason)
    assert not event.rerun


@pytest.mark.parametrize(("eager", "rerun"), [(False, True), (True, False)])
def test_a_probe_that_cannot_run_in_its_rerun_either_has_broken(eager, rerun):
    assert broken_by(NeedsRerun("why"), eager).rerun == rerun


def test_every_probe_is_found():
    found = [probe.name for probe in probes.all_of(Watch(1), print)]
    assert len(found) == len(set(found))
    assert {"draws", "headroom", "masters", "modules", "opaque", "origin", "shadow"} <= set(found)
