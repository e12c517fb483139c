"""Users' text on a figure: names and messages of any length, in any script."""

from __future__ import annotations

from matplotlib.font_manager import findfont, get_font
from matplotlib.text import Text

from convcheck.report import text

_MOST_LETTERS = 400  # more than any line holds


def fit(label: Text, widest: float) -> None:
    """Makes the label one legible line, of at most `widest` pixels."""
    font = get_font(findfont(label.get_fontproperties()))
    line = text.one_line(label.get_text()[:_MOST_LETTERS])
    # A character that the font lacks is spelled out. It would be drawn as an empty box, with a warning.
    line = "".join(x if font.get_char_index(ord(x)) else ascii(x)[1:-1] for x in line)
    label.set_text(line)
    while line and (width := label.get_window_extent().width) > widest:
        line = line[: int(len(line) * widest / width)]
        label.set_text(f"{line}…")
