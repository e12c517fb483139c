"""Reads the logs of finished training runs, from any framework, and judges their curves (`convcheck compare`).

`readers/` turns a file into a `Table` of columns. `curves.py` picks the loss and the other curves out of it, which
gives a `Log`, with `restarts.py`. `verdict.py` judges that log, by its own curves (`non_finite.py`, `shape_checks.py`)
and against the logs of healthy runs (`reference_band.py`). Start with `model.py` for the types, then read `verdict.py`.
"""
