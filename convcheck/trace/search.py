"""The search of `convcheck fix`, for the fewest places whose keeping in fp32 removes a finding.

A *trial* is one training step in which some places are kept in fp32, and the finding's own figure is measured. The
search is a pure function of the trials so far: `advance(plan, trials)` returns what to try next, or the answer. The
observer calls it after each step (`observe/interventions/trials.py`), and the judge calls it on the finished trace. A
program that ends too soon is launched again with the trials that are already known.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

Measure = Literal["floor", "gap", "error", "non-finite"]
"""The floor of the loss gap, the gap itself, the largest local error, or 1 for a step with an inf or NaN."""
IsEnough = Callable[[list[str]], bool]

_MOST_PLACES = 4
"""If more places than this are needed, the search starts again with larger ones."""
_BATCHES_OF_OVERFLOW = 3
"""An overflow may spare some batches, so it takes this many steps to show that it recurs, or that it is gone."""


@dataclass(kw_only=True)
class Survey:
    """What a program's first step shows of the places that it has."""

    kind: Literal["survey"] = "survey"
    modules: list[str]
    """The modules that were called, in order."""
    models: list[str]
    """The outermost of those that have parameters."""
    own_modules: list[str]
    """Those whose `forward` is in the program's own files."""
    model_calls: list[str]
    """The program's lines from which a model was called, directly or not. Keeping one keeps that whole model."""
    is_transformers: bool


@dataclass(kw_only=True)
class Trial:
    kind: Literal["trial"] = "trial"
    places: list[str]
    figure: float


@dataclass(frozen=True)
class SearchPlan:
    measure: Measure
    limit: float
    """The finding is gone if its figure is at most this."""
    first_step: int
    """The program trains as usual up to this step. From there on its weights are not updated."""
    narrow: list[str] = field(default_factory=list)
    """Single lines and layers, the likeliest first."""
    wide: list[str] = field(default_factory=list)
    """Functions and blocks of layers, the smallest first."""
    sinks: list[str] = field(default_factory=list)
    """The uses of a value at which a local error counts."""
    optimizer: int = 0
    """The optimizer whose loss has the gap."""
    known: list[Trial] = field(default_factory=list)
    """The trials of earlier launches."""


@dataclass(frozen=True)
class Next:
    places: list[str]
    is_answer: bool = False
    """If False, the places are to be tried. An answer is empty if the finding did not recur, or nothing removed it."""


class _Untried(Exception):
    pass


def advance(plan: SearchPlan, trials: Sequence[Trial]) -> Next:
    measured = group_figures(trials)
    unchanged = measured[frozenset()]
    batches = _BATCHES_OF_OVERFLOW if plan.measure == "non-finite" and all(unchanged) else 1
    if len(unchanged) < batches and math.inf not in unchanged:
        return Next([])

    def is_enough(places: list[str]) -> bool:
        figures = measured[frozenset(places)]
        if any(figure > plan.limit for figure in figures):
            return False
        if len(figures) < batches:
            raise _Untried(places)
        return True

    try:
        return Next(find_places(plan.narrow, plan.wide, is_enough), is_answer=True)
    except _Untried as untried:
        return Next(untried.args[0])


def needs_same_batch(plan: SearchPlan, trials: Sequence[Trial]) -> bool:
    """Whether the first step overflows and a later one does not. Each trial then repeats that step in a new launch."""
    unchanged = [x.figure for x in trials if not x.places]
    return plan.measure == "non-finite" and any(unchanged[:1]) and not all(unchanged)


def group_figures(trials: Sequence[Trial]) -> defaultdict[frozenset[str], list[float]]:
    figures = defaultdict[frozenset[str], list[float]](list)
    for trial in trials:
        figures[frozenset(trial.places)].append(trial.figure)
    return figures


def find_places(narrow: list[str], wide: list[str], is_enough: IsEnough) -> list[str]:
    """Return places that are enough, of which none can be left out. Earlier candidates are preferred."""
    kept = _collect(narrow + wide, is_enough) or _collect(wide, is_enough)
    while spare := next((place for place in kept if is_enough([x for x in kept if x != place])), None):
        kept.remove(spare)
    return kept


def _collect(candidates: list[str], is_enough: IsEnough) -> list[str]:
    """Find the shortest prefix of the candidates that is enough. Its last place is needed, so keep that, and repeat.

    This is Junker's QuickXplain in its iterative form. Each place costs a number of trials that is logarithmic in its
    position.
    """
    kept: list[str] = []
    while not is_enough(kept):
        if len(kept) == _MOST_PLACES or not (count := _count_needed(kept, candidates, is_enough)):
            return []
        kept, candidates = [candidates[count - 1], *kept], candidates[: count - 1]
    return kept


def _count_needed(kept: list[str], candidates: list[str], is_enough: IsEnough) -> int:
    """Return how many of the candidates must be added to `kept`, or 0 if all of them are not enough."""
    too_few, count = 0, 1
    while not is_enough(kept + candidates[:count]):
        if count >= len(candidates):
            return 0
        too_few, count = count, min(4 * count, len(candidates))
    return bisect.bisect_left(range(count), True, too_few + 1, key=lambda n: is_enough(kept + candidates[:n]))
