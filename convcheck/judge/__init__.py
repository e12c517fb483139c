"""Runs a suite's cases, and turns their traces into verdicts. Nothing here imports torch.

Start with `verdict.py`. It runs a case (`jobs.py`), makes the further runs that the verdict needs (`experiments/`), and
passes all the traces (`evidence.py`) to the checks (`checks/`, `diagnosis.py`). `record.py` records a baseline.
"""
