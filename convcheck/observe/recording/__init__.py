"""Measures what goes into the trace for every step. `observer.py` decides when each of these is called.

Start with `pending.py`, which collects what happens between two updates, and `optimizers.py`, which measures an update.
`trained.py` and `inventory.py` work out which tensors an optimizer trains and what they are called. `sketches.py` and
`targets.py` summarise tensors and batches in a few numbers. `environment.py` describes the run as a whole.
"""
