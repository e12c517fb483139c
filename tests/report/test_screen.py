import io

import pytest
from rich.console import Console

from convcheck.report import screen


@pytest.mark.parametrize("interactive", [False, True])
@pytest.mark.parametrize("width", [70, 80, 200])
def test_a_narrow_table_breaks_no_word(width, interactive):
    row = (
        "fp16_static_scale_1024",
        "passed",
        "99% fp16, 1% fp32",
        "1.0 s",
        "gradient-underflow at step 1, as expected",
    )
    console = Console(file=(stream := io.StringIO()), color_system=None, width=width, force_interactive=interactive)
    screen.table(console, ("suite", "outcome", "ran as", "time", ""), [row])
    assert set(" ".join(row).split()) <= set(stream.getvalue().split())
    assert max(map(len, stream.getvalue().split("\n"))) <= width
