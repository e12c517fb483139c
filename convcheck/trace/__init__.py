"""Traces: the typed events that pass from a training process to the judge, and the numbers derived from them.

Start with events.py. The observer reads its instructions (run_plan.py) and appends events to one file per rank
(writer.py). The judge reads those files (reader.py), merges the ranks into one trace (merge.py), and turns that into
the series that are compared with the baseline (signals.py).
"""
