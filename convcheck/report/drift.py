"""Charts the samples of a watched job over its steps, so that a drift shows before the loss does."""

from __future__ import annotations

import numpy as np

from convcheck.core.formats import FP16_MAX
from convcheck.core.results import CaseResult
from convcheck.report import text
from convcheck.report.charts import Chart, ChartSet, Legend, Span


def chart_samples(case: CaseResult) -> ChartSet:
    """A figure that no sample has, such as fp16's headroom in a bf16 job, gets no chart."""
    points, is_merged = case.samples, any(x.count > 1 for x in case.samples)
    lead = next((x for x in [*case.failures, *case.warnings] if x.step), None)
    cursor = (lead.step, text.title(lead)) if lead and lead.step else None
    charts = []

    def add(title: str, values: list[float | None], meaning: str, merged_by: str, unit: str = "") -> None:
        if known := [(x.step, value) for x, value in zip(points, values, strict=True) if value is not None]:
            steps, series = np.array(known, float).T
            caption = f"{meaning} The last value is {series[-1]:,.3g}{unit}."
            caption += f" Each point is the {merged_by} of the samples near it." if is_merged else ""
            span = Span(steps, 0, case.steps)
            charts.append(Chart.without_band(title, caption, series, span=span, cursor=cursor))

    gap = "The loss minus fp32's, at the same weights and batch."
    add("Loss gap", [x.loss_gap for x in points], gap, "mean")
    errors = [x.local_error and 100 * x.local_error for x in points]
    error = "The largest error against fp32 that rounding outside matmuls causes in a matmul's input or a gradient."
    add("Worst local error, in %", errors, error, "largest", "%")
    headroom = [x.largest_activation and FP16_MAX / x.largest_activation for x in points]
    room = "The factor by which the largest fp16 activation can still grow. At 1 it overflows."
    add("Headroom in fp16", headroom, room, "smallest")
    add("Loss", [x.loss for x in points], "The loss in the sampled steps.", "mean")
    return ChartSet(charts, Legend("samples of this job", "", ""))
