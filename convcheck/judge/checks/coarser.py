"""Optimizer state and constants are kept as precisely as in the reference."""

from __future__ import annotations

from convcheck.core.findings import NotChecked, Verdicts, found, more
from convcheck.core.formats import HALF_DTYPES, name_of
from convcheck.judge.checks.first_divergence import Phase
from convcheck.judge.evidence import Evidence
from convcheck.judge.facts.shadow import suspected
from convcheck.trace.shadow_events import Kept, Lasting


def check(evidence: Evidence) -> Verdicts:
    yield from evidence.unprobed("lasting", check="dtypes of state and constants")
    # The last of each optimizer, by when its state has had time to fill.
    ours, theirs = ({x.optimizer: x for x in trace.probed(Lasting)} for trace in (evidence.trace, evidence.reference))
    if ours and not theirs:
        yield NotChecked("dtypes of state and constants", "the baseline does not have them; refresh it")
    pairs = [(ours[index], theirs[index]) for index in ours if index in theirs]
    for case, reference in pairs:
        if keys := _coarser(case.state, reference.state):
            seen = f"The optimizer's {keys[0]} {_how(case.state[keys[0]])}, so small changes to it round away."
            remedy = "Keep optimizer state in fp32. A slow decay, such as Adam's 0.999, takes many steps to matter."
            seen += more(len(keys) - 1, "kind of state")
            finding = found("lost-updates", _since(evidence, keys[0]), keys[0], seen, remedy, expected="fp32")
            yield suspected(finding, evidence, Phase.UPDATE)
            break
    for case, reference in pairs:
        names = [x for x in _coarser(case.constants, reference.constants) if x not in evidence.running_statistics]
        if names:
            seen = f"The constant {names[0]} {_how(case.constants[names[0]])}.{more(len(names) - 1, 'constant')}"
            remedy = "Keep it in fp32 when the model is cast. Longer inputs than these can magnify its rounding."
            finding = found("precision-loss", _since(evidence, names[0]), names[0], seen, remedy, expected="fp32")
            yield suspected(finding, evidence, Phase.FORWARD)
            break


def _coarser(ours: dict[str, Kept], theirs: dict[str, Kept]) -> list[str]:
    """A mask or a counter that half precision holds exactly loses nothing."""
    fine = {name for name, kept in theirs.items() if kept.holds not in HALF_DTYPES}
    return [name for name, kept in ours.items() if name in fine and kept.holds in HALF_DTYPES]


def _since(evidence: Evidence, name: str) -> int:
    """The first probed step at which it was seen so."""
    kept = ((x.step, (x.state | x.constants).get(name)) for x in evidence.trace.probed(Lasting))
    return min(step for step, x in kept if x and x.holds in HALF_DTYPES)


def _how(kept: Kept) -> str:
    if kept.dtype in HALF_DTYPES:
        return f"is kept in {name_of(kept.dtype)}, and in fp32 in the reference"
    return f"holds only {name_of(kept.holds)} values, unlike the reference's"
