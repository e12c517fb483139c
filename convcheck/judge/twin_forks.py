"""Gets further twins from the launch of the second one, so that a verdict in doubt does not start the program again.

That launch forks the twins after the program's set-up (`observe/interventions/fork_template.py`). A fork can differ
from a launch. For example, it shares a pipe or a connection with the twins before it. So the first fork is a *control*:
it repeats the first twin, which had a launch of its own, and must give the same trace byte for byte.

The twins then go into the job cache. A twin that is not there is launched as usual.
"""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path

from convcheck.judge.investigation import Investigation
from convcheck.judge.jobs import UNCHANGED, Variation
from convcheck.runner.job import Ending, Job, Run
from convcheck.trace.folder import STOP, forked_trace, holds_a_run
from convcheck.trace.reader import Trace, read_trace
from convcheck.trace.writer import trace_file

_POLL_SECONDS = 0.05
_SAVING = threading.Lock()


def may_fork_twins(investigation: Investigation) -> bool:
    """Whether the reference trains in one process, on one CPU thread. CUDA and OpenMP do not survive a fork."""
    run = investigation.run("reference", UNCHANGED, investigation.jobs.suite.reference)
    job, is_one_process = run.job, len(run.ranks) == 1 and not run.ranks[0].resumed_after
    return sys.platform == "linux" and job.is_command and is_one_process and not job.gpus and job.threads == 1


class TwinForks:
    """Launches the first two of these twins. The forks are stopped at the end of the `with` block."""

    def __init__(self, investigation: Investigation, twins: list[Variation]) -> None:
        self._investigation, self._jobs, self._twins = investigation, investigation.jobs, twins
        machine, forking = self._jobs.machine, replace(twins[1], forked_twins=[0, *range(2, len(twins))])
        self._folder = self._jobs.folder_of_rerun("twin", self._job_of(forking))
        self._first = self._launch(twins[0])
        # The forks go on until the judge stops them, and it cannot decide that while the first twin waits for a core.
        if machine.guards_python_only or machine.slots < 2 * len(self._jobs.suite.cases):
            wait([self._first])
        self._forking = self._launch(forking)
        self._made, self._is_stopped = 1, False
        self._failure = ""
        """Why the forks were given up, until the user has been told."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def make(self, count: int) -> None:
        """Wait until the first `count` twins are in the job cache, or until forks have failed to make the next one."""
        while self._made < count and not self._is_stopped:
            if self._made == 2 and not self._control_agrees():
                self._give_up("A fork of your program did not repeat a launch exactly")
            elif self._adopt(self._made):
                self._made += 1
            else:
                self._give_up("Your program could not be forked after its set-up")
        if self._failure and count > 2:
            self._jobs.progress.remark(f"{self._failure}, so each further run starts it again.")
            self._failure = ""

    def _give_up(self, reason: str) -> None:
        self._failure = reason
        self.stop()

    def stop(self) -> None:
        self._is_stopped = True
        while not self._forking.done():
            with contextlib.suppress(OSError):  # the folder does not exist until the run starts
                (self._folder / STOP).touch()
            wait([self._forking], _POLL_SECONDS)
        (self._folder / STOP).unlink(missing_ok=True)

    def _launch(self, twin: Variation) -> Future[Run]:
        reference = self._jobs.suite.reference
        return self._jobs.machine.start(lambda x: self._investigation.run("twin", x, reference), [twin])[0]

    def _job_of(self, twin: Variation) -> Job:
        return self._jobs.of(self._jobs.suite.reference, replace(twin, seed=self._investigation.seed))

    def _control_agrees(self) -> bool:
        control = self._wait_for(0)
        return control is not None and control.read_bytes() == trace_file(self._first.result().folder, 0).read_bytes()

    def _adopt(self, index: int) -> bool:
        """Put a twin in the job cache, and return whether its forking launch may give the next one."""
        job, path = self._job_of(self._twins[index]), self._wait_for(index)
        if path is None:
            if index == 1 and self._forking.done() and (run := self._forking.result()).ending.status == "finished":
                self._jobs.machine.runs.adopt(job, run)  # it could not fork, and ran as usual
            return False
        trace = read_trace(path)
        if not _ends_alike(trace, self._first.result().ranks):  # a launch of its own will show why
            return False
        folder = self._jobs.folder_of_rerun("forked-twin", job)
        with _SAVING:
            if not holds_a_run(folder):  # otherwise another case has needed the same twin
                folder.mkdir(exist_ok=True)
                job.run_plan.save(folder)
                shutil.copy(path, trace_file(folder, 0))
        self._jobs.machine.runs.adopt(job, Run(job, folder, Ending("finished"), [trace]))
        return True

    def _wait_for(self, index: int) -> Path | None:
        """Return the path of a twin's finished trace, or None if the launch ends or hangs without it."""
        seconds = self._first.result().ending.seconds
        while not holds_a_run(self._folder) and not self._forking.done():  # it is waiting for a core
            wait([self._forking], _POLL_SECONDS)
        deadline = time.monotonic() + 3 * seconds + 10  # a fork may wait forever for a thread of native code
        path = forked_trace(self._folder, index)
        while not path.exists() and not self._forking.done() and time.monotonic() < deadline:
            wait([self._forking], _POLL_SECONDS)
        return path if path.exists() else None


def _ends_alike(trace: Trace, launched: list[Trace]) -> bool:
    return [(x.events, x.stop) for x in launched] == [(trace.events, trace.stop)]
