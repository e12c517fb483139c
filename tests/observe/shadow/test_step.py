"""Which steps the shadow step covers, and its verdicts from end to end."""

import pytest

from convcheck.judge.probe_rerun import shadow_variation
from convcheck.trace.shadow_events import Evaluation, PersistentDtypes


def test_the_rerun_goes_as_far_as_the_first_evaluation_or_with_half_copies_to_the_end(lab):
    def planned(words):
        trace = lab.watch(f"python half_arithmetic.py {words}", steps=8).ranks[0]
        assert [x.step for x in trace.probed(Evaluation)] == [5]
        assert trace.probed(PersistentDtypes)[-1].state["square"].holds == "float32"
        variation = shadow_variation(trace, logs_all=False)
        return variation.steps, variation.probes.shadow_steps, shadow_variation(trace, logs_all=True).steps

    assert planned("bf16") == (5, [1, 5], 3)
    assert planned("bf16 average") == (8, [1, 8], 8)


@pytest.mark.slow
def test_only_the_precision_losses_that_the_reference_does_not_have_fail_a_case(lab, fewer_twins):
    reference = "python half_arithmetic.py average always"

    def findings(words):
        result = lab.judge(f"{reference} {words}", reference, {"must_learn": False, "steps": 6})
        return {(x.cause, x.severity) for x in result.findings}, [x.where for x in result.warnings]

    assert findings("")[0] == {("lost-updates", "warning")}
    assert ("precision-loss", "failure") in findings("bf16 angles")[0]
    verdicts, places = findings("bf16 constant")
    assert verdicts == {("lost-updates", "warning"), ("precision-loss", "warning")} and "offsets" in places
