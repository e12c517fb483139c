"""Modules are in train or eval mode as in the reference, where that changes what they compute."""

from __future__ import annotations

from collections import Counter

from convcheck.core.findings import Verdicts, found, module_text, more
from convcheck.judge.evidence import Evidence


def check(evidence: Evidence) -> Verdicts:
    for record, expected in evidence.paired:
        ours, theirs = record.eval_modules, expected.eval_modules
        # Counted, because a wrapper around the model changes the names.
        if not record.skipped and len(ours) != len(theirs):
            if len(ours) > len(theirs):
                mode, other, names = "eval", "train", list(Counter(ours) - Counter(theirs))
            else:
                mode, other, names = "train", "eval", list(Counter(theirs) - Counter(ours))
            seen = f"{module_text(names[0])} trains in {mode} mode, and in {other} mode in the reference."
            remedy = "Call model.train() again after each evaluation."
            yield found("mode", record.step, names[0], seen + more(len(names) - 1, "module"), remedy, expected=other)
            return
