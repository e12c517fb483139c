"""`convcheck fix`: finds a remedy for a case's precision finding, and proves it by a full check.

Start with remedy.py. It tries places to keep in fp32, and settings. search.py plans and launches the trials that find
the places, whose logic is in `trace/search.py`. candidates.py lists the places that are worth a trial.
"""
