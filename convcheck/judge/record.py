"""Records a baseline: the reference, proof that it is fit to be one, and its twins."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from convcheck.baseline import learning
from convcheck.baseline.bands import bands_of
from convcheck.baseline.build import build
from convcheck.baseline.comparison import Comparison
from convcheck.baseline.model import Baseline
from convcheck.baseline.store import dumps, loads
from convcheck.checks import ranks
from convcheck.errors import RefreshRefused, RunError
from convcheck.facts import precision
from convcheck.facts.difference import first_difference
from convcheck.facts.divergence import blow_up_step
from convcheck.facts.evidence import Evidence
from convcheck.facts.non_finite import non_finite
from convcheck.findings import Finding
from convcheck.formats import TWIN_FORMATS
from convcheck.judge.jobs import UNPROBED, Jobs, Variation
from convcheck.judge.run_errors import end_of_log, problem
from convcheck.judge.runs import Run
from convcheck.trace.events import Unprobed
from convcheck.trace.merge import merged
from convcheck.trace.reader import Trace
from convcheck.trace.signals import signals_of
from convcheck.trace.watch import TwinId

TWINS = 8
RUNS = 2 + TWINS * len(TWIN_FORMATS)


def record(jobs: Jobs, advance: Callable[[], None] = lambda: None) -> Baseline:
    """`advance` is called after each of the RUNS runs."""
    suite = jobs.suite

    def reference(attempt: int) -> Run:
        # The repeat has no probes, so it also proves that they change no bit.
        run = jobs.rerun("repeat", suite.reference, replace(UNPROBED, attempt=attempt)) if attempt else jobs.reference()
        advance()
        return run

    def twin(which: tuple[str, int]) -> list[Trace]:
        run = jobs.rerun("twin", suite.reference, replace(UNPROBED, twin=TwinId(*which)))
        _require_whole(run, f"A twin of the reference, with {which[0]} rounding noise,")
        advance()
        return run.ranks

    first, repeat = jobs.machine.map(reference, range(2))
    _require_whole(first, "The reference")
    _require_fit(first, suite.file.must_learn)
    _require_whole(repeat, "The reference's second run")
    if suite.file.deterministic and (differs := first_difference(first.ranks, repeat.ranks)):
        raise _refused(_not_repeatable(*differs), repeat)
    if any(probe.rerun for probe in first.ranks[0].probed(Unprobed)):
        # The baseline notes which modules have a backward that is wrong on purpose, and some can be tried only so.
        for trace in jobs.rerun("probe", suite.reference, Variation(eager=True)).ranks[:1]:
            first.ranks[0].probes += trace.probes
    twins = iter(jobs.machine.map(twin, itertools.product(TWIN_FORMATS, range(TWINS))))
    # Through its stored form, so that a fresh baseline judges exactly as it would once saved.
    baseline = loads(dumps(build(suite, first.ranks, {x: list(itertools.islice(twins, TWINS)) for x in TWIN_FORMATS})))
    if departures := Comparison(signals_of(repeat.ranks, suite.steps), bands_of(baseline, "fp32")).departures:
        raise _refused(_not_repeatable(departures[0].step, "more than rounding explains"), repeat)
    for fault in ranks.check(Evidence(first.ranks, baseline, "fp32")):
        if isinstance(fault, Finding):
            raise _refused(f"The reference has a fault of its own ({fault.cause}). {fault.message}", first)
    return baseline


def _refused(message: str, run: Run) -> RefreshRefused:
    return RefreshRefused(message + end_of_log(run))


def _not_repeatable(step: int, what: str) -> str:
    return (
        f"The reference does not repeat (nondeterministic): at step {step}, two identical runs differ in {what}.\n"
        "Seed every generator, and let nothing depend on the time, on thread timing or on files left behind."
    )


def _require_whole(run: Run, subject: str) -> None:
    if value := next((x for x in non_finite(run.ranks) if x.kind != "buffer"), None):
        fault = f"{subject} is non-finite (recipe-unstable). {value} is inf or NaN at step {value.step}, in fp32."
        raise _refused(f"{fault}\nFix its learning rate, warm-up or clipping first.", run)
    if reason := problem(run):
        raise RunError(f"{subject} did not finish. {reason}")


def _require_fit(run: Run, must_learn: bool) -> None:
    trace = merged(run.ranks)
    if not precision.is_really_fp32(run.ranks):
        raise _refused(
            f"The reference is not really fp32: it ran as {precision.what_was_seen(trace)}."
            "\nSwitch mixed precision off in its command, or set `force_fp32: true` under `reference:`.",
            run,
        )
    if skipped := [record.step for record in trace.records if record.skipped]:
        raise _refused(f"The reference skips step {skipped[0]}.\nSwitch its loss scaler off.", run)
    if step := blow_up_step(run.ranks):
        raise _refused(f"The reference diverges at step {step} (recipe-unstable).\nLower its learning rate.", run)
    if not any(any(record.updates.values()) for record in trace.records):
        raise _refused("The reference does not learn: no step changes a weight.\nCheck its learning rate.", run)
    falls = list(learning.falls(signals_of(run.ranks, run.job.watch.steps)).values())
    if must_learn and falls and not any(fall.is_clear for fall in falls):
        raise _refused(
            f"The reference does not learn: its loss goes {falls[0]}, which is no clear fall.\n"
            "Raise `steps:` or the learning rate, or shorten the warm-up. If this loss is not meant to fall, set "
            "`must_learn: false`.",
            run,
        )
