"""Reads a text file in blocks of whole lines, so that a large log is never in memory at once."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from charset_normalizer import from_bytes

from convcheck.logs.model import Unreadable

_BLOCK = 2**21
_SAMPLE_LINES = 2000
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_MARKS = "\ufeff\x1a"
"""The byte order mark, and DOS's mark for the end of a file."""


class Text:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            # With the default threshold, the control characters of progress bars would not count as text.
            matches = from_bytes(file.read(2**16), cp_isolation=_ENCODINGS, threshold=100)
        # Colour codes mislead the ranking, and text that is valid UTF-8 is hardly ever anything else.
        found = next((x for x in matches if x.encoding == "utf_8" and "\0" not in str(x)), matches.best())
        if found is None or str(found)[:1000].count("\0") > 2:
            raise Unreadable("The file is neither text nor a TensorBoard event file. Unpack it, or save it as CSV.")
        self._encoding = found.encoding

    @cached_property
    def sample(self) -> list[str]:
        """The first lines, from which the kind of file and a table's header are decided."""
        return next(self.blocks(), (1, ""))[1].split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]

    def blocks(self) -> Iterator[tuple[int, str]]:
        """Yield each block with the number of its first line. Any kind of line ending becomes a newline."""
        first = 1
        with self.path.open(encoding=self._encoding, errors="replace") as file:
            while block := file.read(_BLOCK) + file.readline(_BLOCK):
                yield first, block.strip(_MARKS)
                first += block.count("\n")
