"""When attention's dropout draws other masks than the reference's."""

import pytest

from convcheck.baseline.model import Baseline
from convcheck.judge.evidence import Evidence
from convcheck.judge.reference import _other_attention_masks, _own_attention_masks
from convcheck.trace.events import Opaque, Step
from convcheck.trace.reader import Trace


def trace(kernel=None, **more):
    return Trace(records=[Step(step=1, notes={"attention_dropout": kernel} if kernel else {})], **more)


def evidence(case, reference, *intended):
    return Evidence([case], Baseline("suite", {}, {}, reference, {}, {}, 0), "bf16", frozenset(intended))


@pytest.mark.parametrize(
    ("ours", "theirs", "intended", "comparable"),
    [
        ("flash", "math", [], False),
        ("math", "math", [], True),
        (None, "math", [], True),  # dropout that one of them lacks is for the checks to find
        ("flash", None, [], True),
        ("flash", "math", ["data"], True),  # it has no bands anyway
    ],
)
def test_only_dropout_in_two_kernels_is_not_comparable(ours, theirs, intended, comparable):
    assert (_other_attention_masks(evidence(trace(ours), trace(theirs), *intended)) is None) == comparable


@pytest.mark.parametrize(
    ("reshapes", "drew", "named"), [(False, True, True), (True, True, False), (False, False, False)]
)
def test_an_extensions_attention_is_suspected_where_the_forward_draws(reshapes, drew, named):
    case = trace(probes=[Opaque(name="FlashAttnFunc", dtypes=["bfloat16"], reshapes=reshapes)], drew_random=drew)
    assert ("FlashAttnFunc" in (_own_attention_masks(evidence(case, trace())) or "")) == named
