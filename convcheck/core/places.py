"""Places in a program, as `keep_fp32:` and `accept:` name them: modules by name, or source lines."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property

_FORMS = "A place is a module's name such as `blocks.*.norm`, or `FILE:LINE`, or `FILE:FIRST-LAST`."


@dataclass(frozen=True)
class ModulePlace:
    """The modules whose names match a pattern, with everything inside them. `*` stands for any characters."""

    text: str

    def contains(self, name: str) -> bool:
        """Return whether the module or tensor of this name is in the place."""
        return self._pattern.fullmatch(name) is not None

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(".*".join(map(re.escape, re.split(r"\*+", self.text))) + r"(\..*)?")


@dataclass(frozen=True)
class LinePlace:
    text: str
    file: str
    """The end of a path, so that a library's file can be named without its installation folder."""
    lines: range

    def is_in(self, path: str) -> bool:
        return os.path.abspath(path).endswith((os.sep + self.file, os.path.abspath(self.file)))

    def contains(self, source: str) -> bool:
        """Return whether a FILE:LINE is in the place."""
        file, _, line = source.rpartition(":")
        return line.isdecimal() and int(line) in self.lines and self.is_in(file)


def parse_place(text: str) -> ModulePlace | LinePlace:
    """Raise ValueError, with a message for the user, if the text cannot name a place."""
    if not text:
        raise ValueError(f"the place is empty. {_FORMS}")
    if not text.isprintable():
        raise ValueError(f"{text!r} is not a place. {_FORMS}")
    if ":" not in text and not text.endswith(".py"):
        return ModulePlace(text)
    if not (match := re.fullmatch(r"(.+):([0-9]{1,9})(?:-([0-9]{1,9}))?", text)):
        raise ValueError(f"`{text}` is not a place. {_FORMS}")
    first, last = int(match[2]), int(match[3] or match[2])
    if not 1 <= first <= last:
        raise ValueError(f"`{text}` contains no line. Lines count from 1, and a range gives its first line first.")
    return LinePlace(text, os.path.normpath(match[1]), range(first, last + 1))
