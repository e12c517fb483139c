"""The checks: pure functions from a case's `Evidence` to findings, in one file for each subject.

Each public `check_*` function has a row in `CHECKS` in judge/diagnosis.py. A check may import another, without cycles.
Start with clipping.py, a short check that compares a run with the reference exactly. Then read bands.py, which reports
the differences that no exact check explains.
"""
