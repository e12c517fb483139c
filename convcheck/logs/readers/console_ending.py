"""Finds out from the last lines of console output whether the program crashed or was interrupted.

Only the name of an exception is reported, because its message may hold a secret.
"""

from __future__ import annotations

import re

from convcheck.logs.model import Ending
from convcheck.logs.readers.text import Text

_INTERRUPTION = re.compile(r"KeyboardInterrupt|SignalException|CANCELLED(?= AT)|[Rr]eceived SIG(TERM|INT)")
_FATAL_SIGNAL = re.compile(r"Segmentation fault|core dumped|oom[-_]kill|\bKilled\b")
_EXCEPTION = re.compile(r"\b(\w+Error|\w*Exception)(?=: |\s*$)")
_SURVIVED = re.compile(r"Exception ignored|Exception in thread|Logging error|Error in atexit")
"""Python prints one of these above a traceback that does not end the program."""
_NOT_FINITE = re.compile(r"(?i)(?=.*\b(nan|non-?finite|not finite)\b).*(loss|grad|backward)")


def find_ending(text: Text, last_loss_line: int) -> Ending | None:
    """Return the first sign of an unplanned end after the last loss. A run that logs again has survived any other."""
    has_traceback = is_survived = False
    for first, block in text.blocks():
        has_traceback = has_traceback or "Traceback" in block
        start = max(first, last_loss_line)
        for number, line in enumerate(block.split("\n")[start - first :], start):
            if found := _INTERRUPTION.search(line):
                return Ending("interrupted", f'Line {number:,} shows that the run was interrupted: "{found[0]}".')
            if found := _FATAL_SIGNAL.search(line):
                return Ending("crashed", f'Line {number:,} shows that the program died: "{found[0]}".')
            if _SURVIVED.search(line):
                is_survived = True
            elif has_traceback and (found := _EXCEPTION.search(line)):
                if is_survived:
                    is_survived = False
                elif _NOT_FINITE.match(line, found.end()):
                    seen = f"The program stopped at line {number:,}, where {found[0]} reports an inf or NaN."
                    return Ending("non-finite", seen)
                else:
                    return Ending("crashed", f"Line {number:,} shows that the program raised {found[0]}.")
    return None
