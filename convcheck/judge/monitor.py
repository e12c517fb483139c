"""Judges the samples of a job under `convcheck watch` as they arrive, in bounded memory.

The checks are those of any case without a reference. A long run gives them thousands of chances of a false alarm, so
a finding must recur in consecutive samples, and the loss gap must be more significant the more often it was tested.
"""

from __future__ import annotations

import itertools
import math
import signal
import statistics
import time
from collections import Counter, defaultdict, deque
from dataclasses import replace
from pathlib import Path

from convcheck.core.findings import NEEDS_REFERENCE, Finding, NotChecked
from convcheck.core.formats import FP16_MAX, MAX_LOSS_GAP
from convcheck.core.results import CaseResult, Note, SamplePoint
from convcheck.core.watch_limits import FORK_SECONDS, WINDOW, is_collapsed
from convcheck.judge import coverage
from convcheck.judge.checks import (
    clipping,
    distributed,
    format_cost,
    lints,
    model,
    nonfinite,
    number_range,
    precision,
    rounding,
    scaling,
    skipped_losses,
)
from convcheck.judge.diagnosis import Check, diagnose
from convcheck.judge.evidence import Evidence, Purpose, Rerun
from convcheck.judge.verdict import with_loss_gap
from convcheck.trace.events import Origin, SkippedLoss, Step, Unprobed
from convcheck.trace.reader import Trace, read_trace
from convcheck.trace.samples import SampleFile, list_sample_files
from convcheck.trace.shadow_events import Deviation

Sample = list[Trace]
"""The traces of the ranks that sampled the same steps."""

MAX_POINTS = 256
_WINDOWS = (2, 4, 8, 16)
"""The loss gap is judged over each of these numbers of recent samples. A short window reacts sooner to a large gap."""
_RECURRENCES = 3
"""A finding must be in this many samples in a row, or in every sample so far."""
_NEAR_OVERFLOW = FP16_MAX / 8
"""Any value grows at some time in a long run, so its growth is extrapolated only from this size on."""
_SECONDS_FOR_OTHER_RANKS = 5.0
_OF_ONE_SAMPLE: tuple[Check, ...] = (
    scaling.check_scale_rule,
    model.check_stale_optimizer,
    lints.check_lints,
    number_range.check_fp8_scales,
    rounding.check_lost_updates,
    rounding.check_precision_loss,
)
_CHECKS_OF_PROBES = {
    "shadow": "precision-loss and the loss gap",
    "headroom": "gradient-underflow",
    "masters": "stale-weights",
    "origin": "the origin of an inf or NaN",
}
_UNTRACED = (
    "No operator was traced. `watch` can repeat only the model's `forward`, on a CPU, and only if that writes to no "
    "file. Check the batch of that step, or run `convcheck check` on a command that resumes from the last checkpoint "
    "before it."
)
_NOTHING_SAMPLED = (
    "No step was sampled, so nothing was checked. `watch` needs a torch.optim optimizer, in a Python process that "
    "inherits PYTHONPATH and can write to the --out folder."
)


class Monitor:
    def __init__(self, max_loss_gap: float = MAX_LOSS_GAP) -> None:
        self.sampled_steps = self._last_sampled_step = 0
        self._max_loss_gap = max_loss_gap
        self._case = CaseResult("job", "passed", precision="")
        self._findings: dict[tuple[str, str | None], Finding] = {}
        self._dropped: dict[str, NotChecked] = {}
        self._first: Sample = []
        """The first sample that has an applied step. It shows how far the loss has fallen since."""
        self._recent: deque[Sample] = deque(maxlen=max(_WINDOWS))
        self._joined: dict[int, Evidence] = {}
        self._count = 0
        self._streaks: Counter[tuple[str, str | None]] = Counter()
        self._points = Points()
        self._of_skips: dict[bool, Finding] = {}
        """The findings of skipped and of absorbed losses."""
        self._fork_origins: defaultdict[int, list[Origin]] = defaultdict(list)
        """What the forks of each rank have found."""
        self._unreported: dict[int, Trace] = {}
        """For each rank, the last report of a fork, until the job itself reports the inf or NaN."""
        self._early_end: str | None = None
        self._has_broken_down = self._has_costly_gap = self._has_exited = False

    def add_sample(self, sample: Sample) -> None:
        self._note_progress(sample)
        if self._has_broken_down or not all(x.records for x in sample):
            return
        evidence = _evidence_of([sample])
        self.sampled_steps += len(evidence.trace.steps)
        self._last_sampled_step = max([self._last_sampled_step, *(x.step for x in evidence.trace.steps)])
        if not evidence.trace.applied:
            return
        self._first, self._count = self._first or sample, self._count + 1
        self._recent.append(sample)
        self._joined.clear()
        findings, not_checked = self._check_sample(sample, evidence)
        self._streaks = Counter({key: self._streaks[key] + 1 for key in map(_key, findings)})
        for finding in findings:
            if self._streaks[_key(finding)] >= min(_RECURRENCES, self._count):
                self._keep(finding)
        self._check_trends()
        self._points.add(_measure_point(evidence))
        self._describe_coverage(evidence, not_checked)

    def add_losses(self, trace: Trace) -> None:
        """Judge the last steps before an inf or a NaN, or before the end. A fork's file has only an origin."""
        self._note_progress([trace])
        own = next(iter(trace.probed(Origin)), None)
        if own and not trace.records:
            self._fork_origins[trace.rank].append(own)
            self._unreported[trace.rank] = replace(trace, records=[Step(step=own.step, loss=math.nan)])
        if skips := trace.probed(SkippedLoss):
            self._judge_skipped_losses(trace, skips[0])
        if skips or self._has_broken_down or not trace.records:
            return
        if origin := self._choose_origin(trace.rank, trace.records[0].step, trace.records[-1].step, own):
            trace = replace(trace, probes=[origin])
        evidence = Evidence([trace], None, "fp32", reruns=(Rerun(Purpose.PROBES, [trace]),))
        checks: list[Check] = [nonfinite.check_non_finite]
        if is_collapsed(trace.records[-1].scale):
            checks.append(nonfinite.check_skipped_steps)
        elif all(x.skipped for x in nonfinite.find_non_finite([trace])):  # those arrive as a `SkippedLoss`
            return
        failures = diagnose(evidence, only=checks).failures
        if breakdown := next((x for x in failures if x.cause in ("non-finite", "scale-collapse")), None):
            self._has_broken_down = True
            if breakdown.cause == "non-finite" and not nonfinite.find_origin(evidence):
                breakdown = _advise_untraced(breakdown)
            self._keep(breakdown.with_remarks("No later step is checked."))

    def _judge_skipped_losses(self, trace: Trace, skip: SkippedLoss) -> None:
        """Each report has a later count, and perhaps an origin, so it replaces the last one."""
        skip = replace(skip, origin=self._choose_origin(trace.rank, skip.first_step, skip.step, skip.origin))
        evidence = Evidence([replace(trace, probes=[skip])], None, "fp32")
        (finding,) = diagnose(evidence, only=[skipped_losses.check_skipped_losses]).findings
        known = self._of_skips.get(skip.absorbed)
        if self._has_broken_down or (known and (known.severity, finding.severity) == ("failure", "warning")):
            return
        self._findings = {key: x for key, x in self._findings.items() if x is not known}
        self._of_skips[skip.absorbed] = finding = finding if skip.origin else _advise_untraced(finding)
        self._keep(finding)

    def _choose_origin(self, rank: int, first_step: int, last_step: int, own: Origin | None) -> Origin | None:
        """A fork's origin in those steps is more exact than the job's own, unless that is of a much later step."""
        of_fork = next((x for x in reversed(self._fork_origins[rank]) if first_step <= x.step <= last_step), None)
        if of_fork is None:
            return own
        self._unreported.pop(rank, None)
        return own if own and own.step >= of_fork.step + WINDOW else of_fork

    def end(self, code: int | None) -> None:
        """Note the job's exit code, which is negative for a signal."""
        self._has_exited = code is not None and code >= 0
        if code:
            how = f"exited with code {code}" if code > 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
            self._early_end = f"The job {how}."
            for trace in list(self._unreported.values()):  # it has crashed before the end of that step
                self.add_losses(trace)

    def result(self) -> CaseResult:
        """Describe the run so far. Findings are in the order in which they appeared, since a cause comes first."""
        findings = list(self._findings.values())
        not_checked = [NotChecked(NEEDS_REFERENCE, "a watched job runs only once"), *self._dropped.values()]
        not_checked += self._case.not_checked
        case = replace(self._case, findings=findings, not_checked=not_checked, samples=self._points.to_list())
        if not self._count and not case.failures:
            skipped = "Every sampled step was skipped by the loss scaler, so nothing was checked."
            reasons = [skipped if self.sampled_steps else _NOTHING_SAMPLED, self._early_end]
            return replace(case, outcome="error", reason=" ".join(filter(None, reasons)))
        if self._early_end and not case.failures:
            reason = f"{self._early_end} Nothing had failed in {self.describe_samples()}, as far as it had reported."
            return replace(case, outcome="error", reason=reason)
        notes = [f"The checks cover {self.describe_samples()}.", *filter(None, [self._early_end])]
        case = replace(case, outcome="failed" if case.failures else "passed")
        return case.with_notes([Note("other", x) for x in notes])

    def describe_samples(self) -> str:
        """A job that is still running, or that was killed, has not reported its steps since the last sample."""
        total = f"{self._case.steps:,}" if self._has_exited else f"at least {self._case.steps:,}"
        last = f" (the last sample was at step {self._last_sampled_step:,})" if self.sampled_steps else ""
        return f"{self.sampled_steps:,} sampled steps of {total}{last}"

    def _check_sample(self, sample: Sample, evidence: Evidence) -> tuple[list[Finding], list[NotChecked]]:
        checks = [*_OF_ONE_SAMPLE, *([distributed.check_ranks] if _are_comparable(sample) else [])]
        diagnosis = diagnose(evidence, only=checks)
        # These two allow for how the loss and the loss scale have changed since the first sample.
        with_first = evidence if sample is self._first else _evidence_of([self._first, sample])
        of_scale = diagnose(with_first, only=[scaling.check_underflow, clipping.check_clipping])
        return [*diagnosis.findings, *of_scale.failures], [*diagnosis.not_checked, *of_scale.not_checked]

    def _check_trends(self) -> None:
        # The chances of a false alarm in all tests together have a finite sum.
        chance = format_cost.CHANCE / self._count**2
        floors = {x.step: x.floor for x in self._points.to_list() if x.floor is not None}
        for size in [x for x in _WINDOWS if x < 2 * len(self._recent) and not self._has_costly_gap]:
            evidence = self._since_first(size)
            if finding := format_cost.find_certain_gap(evidence, chance, floors):
                self._has_costly_gap = finding.severity == "failure"
                self._keep(finding)
                if self._has_costly_gap:
                    break
        evidence = self._since_first(max(_WINDOWS))
        if (number_range.largest_peak(number_range.activation_peaks(evidence)) or 0) > _NEAR_OVERFLOW:
            for finding in diagnose(evidence, only=[number_range.check_fp16_growth]).findings:
                self._keep(finding)

    def _since_first(self, count: int) -> Evidence:
        """Join the steps of the first sample, without its probes, and the most recent samples."""
        samples = list(self._recent)[-count:]
        if (size := len(samples)) not in self._joined:
            first = [] if samples[0] is self._first else [[replace(x, probes=[]) for x in self._first]]
            self._joined[size] = replace(_evidence_of(first + samples), max_loss_gap=self._max_loss_gap)
        return self._joined[size]

    def _keep(self, finding: Finding) -> None:
        """Keep the first finding for each cause and line, until a failure replaces a warning."""
        known = self._findings.get(_key(finding))
        if known is None:
            self._findings[_key(finding)] = finding
        elif (known.severity, finding.severity) == ("warning", "failure"):
            remark = f"It was a warning until step {self._case.steps:,}."
            self._findings[_key(finding)] = replace(finding.with_remarks(remark), step=known.step)

    def _note_progress(self, traces: list[Trace]) -> None:
        before_skips = [x.step - 1 for trace in traces for x in trace.probed(SkippedLoss)]
        steps = max([self._case.steps, *before_skips, *(x.step for trace in traces for x in trace.records)])
        self._case = replace(self._case, steps=steps)
        for x in (x for trace in traces for x in trace.probed(Unprobed)):
            check = _CHECKS_OF_PROBES.get(x.probe, x.probe)
            self._dropped.setdefault(check, NotChecked(check, x.reason, due=x.due and not x.rerun))

    def _describe_coverage(self, evidence: Evidence, not_checked: list[NotChecked]) -> None:
        case, records = self._case, evidence.trace.records
        recent = self._since_first(_WINDOWS[1])
        unmeasured = [x for x in format_cost.check_loss_gap(recent) if isinstance(x, NotChecked)]
        reasons = {x.reason for x in self._dropped.values()}
        peak = number_range.largest_peak(number_range.activation_peaks(evidence))
        self._case = replace(
            with_loss_gap(case, recent),
            precision=evidence.precision,
            ran_as=precision.describe_work(records),
            environment=evidence.trace.environment,
            checks=list(dict.fromkeys(case.checks + coverage.checks_that_ran(evidence, not_checked))),
            not_checked=[replace(x, due=False) for x in [*not_checked, *unmeasured] if x.reason not in reasons],
            largest_activation=max(filter(None, [case.largest_activation, peak]), default=None),
        )


def _advise_untraced(finding: Finding) -> Finding:
    return replace(finding, remedy=_UNTRACED, message=finding.message.replace(str(finding.remedy), _UNTRACED))


def _key(finding: Finding) -> tuple[str, str | None]:
    return finding.cause, finding.source


def _evidence_of(samples: list[Sample]) -> Evidence:
    """Join the samples of each rank that took all of them. Ranks may sample at different intervals."""
    by_rank = [{x.rank: x for x in sample} for sample in samples]
    chains = [[x[rank] for x in by_rank] for rank in by_rank[-1] if all(rank in x for x in by_rank)]
    ranks = [
        replace(chain[-1], records=[x for y in chain for x in y.records], probes=[x for y in chain for x in y.probes])
        for chain in chains or [[sample[0] for sample in samples]]
    ]
    return Evidence(ranks, None, precision.infer_precision(ranks))


def _are_comparable(sample: Sample) -> bool:
    """False for a pipeline, and for ranks that get one loss from different weights, as tensor parallelism does."""
    steps = [x.records[0] for x in sample if not x.parts]
    is_split = any(a.loss == b.loss and a.weights != b.weights for a, b in itertools.pairwise(steps))
    return not is_split and not distributed.explain_unreadable_layout(sample)


def _measure_point(evidence: Evidence) -> SamplePoint:
    losses = [x.loss for x in evidence.trace.applied if x.loss is not None and math.isfinite(x.loss)]
    gap = next((x for x in format_cost.loss_gaps(evidence) if x.optimizer == 0), None)
    errors = [x.error for x in evidence.probed(Deviation) if x.sink in ("operand", "gradient") and x.error < math.inf]
    return SamplePoint(
        step=evidence.trace.applied[-1].step,
        loss=statistics.fmean(losses) if losses else None,
        loss_gap=gap.gap.mean if gap else None,
        floor=gap.floor.mean if gap else None,
        local_error=max(errors, default=None),
        largest_activation=number_range.largest_peak(number_range.activation_peaks(evidence)),
    )


class Points:
    """The points of the plots. Whenever there are too many, the range of steps that each one covers is doubled."""

    def __init__(self) -> None:
        self._width = 1
        self._points: dict[int, SamplePoint] = {}

    def add(self, point: SamplePoint) -> None:
        old = self._points.get(at := point.step // self._width)
        self._points[at] = point if old is None else _merge_points(old, point)
        if len(self._points) > MAX_POINTS:
            points, self._points, self._width = self.to_list(), {}, 2 * self._width
            for each in points:
                self.add(each)

    def to_list(self) -> list[SamplePoint]:
        return sorted(self._points.values(), key=lambda x: x.step)


def _merge_points(a: SamplePoint, b: SamplePoint) -> SamplePoint:
    def mean(x: float | None, y: float | None) -> float | None:
        return y if x is None else x if y is None else (a.count * x + b.count * y) / (a.count + b.count)

    def largest(*values: float | None) -> float | None:
        return max((x for x in values if x is not None), default=None)

    return SamplePoint(
        step=max(a.step, b.step),
        loss=mean(a.loss, b.loss),
        loss_gap=mean(a.loss_gap, b.loss_gap),
        floor=mean(a.floor, b.floor),
        local_error=largest(a.local_error, b.local_error),
        largest_activation=largest(a.largest_activation, b.largest_activation),
        count=a.count + b.count,
    )


class SampleReader:
    """Reads and deletes the job's files, and gives them to the monitor in order.

    A sample waits a moment for the other ranks, which may not have taken it. An empty file is reserved for a fork
    that is tracing an inf or NaN. All later files wait for it, so that the finding is first printed with its origin.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: dict[SampleFile, tuple[float, list[Trace]]] = {}

    def read_into(self, monitor: Monitor, is_last: bool = False) -> bool:
        """Return whether the monitor was given anything."""
        self._read_files()
        count = len(self._waiting)
        for group, (since, traces) in sorted(self._waiting.items(), key=lambda x: x[0]):
            waited = time.monotonic() - since
            if not traces:
                if waited <= FORK_SECONDS:
                    break
                (self._folder / group.name).unlink(missing_ok=True)
            elif group.kind == "losses":
                monitor.add_losses(traces[-1])
            elif is_last or len(traces) >= traces[0].world or waited > _SECONDS_FOR_OTHER_RANKS:
                monitor.add_sample(sorted({x.rank: x for x in traces}.values(), key=lambda x: x.rank))
            else:
                break
            del self._waiting[group]
        return len(self._waiting) < count

    def read_rest_into(self, monitor: Monitor) -> None:
        """Call this when the job has ended. It waits for the forks that are still working."""
        self.read_into(monitor, is_last=True)
        while self._waiting:
            time.sleep(0.02)
            self.read_into(monitor, is_last=True)

    def _read_files(self) -> None:
        for file in list_sample_files(self._folder):
            path, traces = self._folder / file.name, []
            try:
                if path.stat().st_size:
                    traces.append(read_trace(path))
                    path.unlink()
            except FileNotFoundError:  # the job has deleted it, because too many files were unread
                continue
            group = file._replace(rank=0, number=0) if file.kind == "sample" else file
            self._waiting.setdefault(group, (time.monotonic(), []))[1].extend(traces)
