"""What the commands do, as functions that print nothing. Each command has a file of its name.

Start with run.py, which hands its cases to session.py; that file judges them and writes the reports. `check` and
`init` have no suite, so they begin with a short run of the command (first_look.py). `explain` and `audit` work
on one case (single_case.py). output.py manages the --out folder.
"""
