"""Text as outlines. matplotlib's own text takes most of a plot's time, and would read `$` in a name as mathematics."""

from __future__ import annotations

from functools import cache, lru_cache
from pathlib import Path as FilePath

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from matplotlib.path import Path

from convcheck.report import text

_SIZE = 100


def outline(words: str, widest: float) -> tuple[Path, float]:
    """One line at a font size of 1, cut to `widest`, and its width."""
    # A character that the font lacks is spelled out. It would be drawn as an empty box, with a warning.
    letters = "".join(x if _font().get_char_index(ord(x)) else ascii(x)[1:-1] for x in text.one_line(words[:1000]))
    ends = np.cumsum([_glyph(letter)[1] for letter in letters])
    if letters and ends[-1] > widest:
        letters = letters[: np.searchsorted(ends, widest - 1)] + "…"
    vertices, codes, width = [np.empty((0, 2))], [np.empty(0, np.uint8)], 0.0
    for shape, advance in map(_glyph, letters):
        vertices.append(shape.vertices + np.array([width, 0]))
        codes.append(np.asarray(shape.codes))
        width += advance
    return Path(np.concatenate(vertices), np.concatenate(codes)), width


@cache
def _font() -> FT2Font:
    font = FT2Font(str(FilePath(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")))
    font.set_size(_SIZE, 72)
    return font


@lru_cache(maxsize=1024)
def _glyph(letter: str) -> tuple[Path, float]:
    advance = _font().load_char(ord(letter)).linearHoriAdvance / 2**16
    vertices, codes = _font().get_path()
    return Path(vertices / _SIZE, codes), advance / _SIZE
