"""Rewords advice for `check` and `init`, which take flags and have no suite.

Messages are written once, for suites. They name a suite key in backticks with its colon, as in `timeout:`. Advice that
only a suite can follow has a sentence of its own, which names such a key or begins "In a suite,".
"""

from __future__ import annotations

import re

from convcheck.suite.schema import Case, Reference, SuiteFile

_KEYS_WITH_FLAGS = ("steps", "timeout", "writable", "gpus", "max_loss_gap", "keep_fp32", "accept")
_HAS_FLAG = re.compile(rf"`({'|'.join(_KEYS_WITH_FLAGS)}):`")
_KEYS = "|".join({*SuiteFile.model_fields, *Reference.model_fields, *Case.model_fields})
_NEEDS_SUITE = re.compile(rf"^In a suite,|`({_KEYS}):[ `]")
_BETWEEN_SENTENCES = re.compile(r"(?<=\.) (?=[A-Z`])")


def without_suite_advice(text: str) -> str:
    """Replace each suite key by its flag, and drop the sentences that only a suite can follow."""
    lines = []
    for line in text.split("\n"):
        if not line or line.startswith(" "):  # an indented line quotes the program's log
            lines.append(line)
            continue
        with_flags = _HAS_FLAG.sub(lambda key: f"--{key[1].replace('_', '-')}", line)
        if kept := [x for x in _BETWEEN_SENTENCES.split(with_flags) if not _NEEDS_SUITE.search(x)]:
            lines.append(" ".join(kept))
    return "\n".join(lines)
