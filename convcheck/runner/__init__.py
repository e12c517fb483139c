"""Runs jobs, each of which is one observed run of a training program, in isolated processes.

Start with `job.py`, which defines a job and how it ends, and `machine.py`, through which the judge asks for runs.
`local.py` then follows one job on this machine: it waits for cores and GPUs (`scheduling.py`), builds the commands and
environments (`launch.py`), and hands them to a supervisor process (`supervisor.py`), which guards the user's files and
kills whatever the job leaves behind. A job may start from a fork server that has already imported torch
(`fork_server.py`, `forked_python.py`). `ray/` does the same on the nodes of a Ray cluster.

`hardware.py` finds the usable GPUs, `requirements.py` checks that a case can run on them, and `run_errors.py` explains
a run that cannot be judged.
"""
