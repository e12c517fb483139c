"""Draws the charts that `report/charts.py` describes. Start with `layout`.

`layout` turns a chart into axes, ticks and lines, using matplotlib's scales and tick locators. `png` paints that with
matplotlib. `svg` gives the page's templates its coordinates instead, because matplotlib's own SVG takes about 25 times
as long (a quarter of a second for each case), is four times as large, and cannot keep its text size as a page resizes.

Importing this package imports matplotlib, which is slow, so other code imports it only when it draws.
"""

import contextlib
import os
import sys

# A notebook passes its MPLBACKEND to every command that it starts. matplotlib refuses to load if that backend is not
# installed, although the reports need no backend.
if "matplotlib" not in sys.modules and (_backend := os.environ.get("MPLBACKEND")):
    del os.environ["MPLBACKEND"]
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = _backend
    with contextlib.suppress(ValueError):
        matplotlib.rcParams["backend"] = _backend  # for the plots of a program that calls convcheck
