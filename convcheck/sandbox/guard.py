"""The supervisor's side of the file guard: it builds a run's view, confines the run to it, and serves its calls."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import select
import shutil
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from convcheck.sandbox import linux, seccomp
from convcheck.sandbox.interception import Interceptor
from convcheck.sandbox.journal import Changes, Journal, summarize_changes
from convcheck.sandbox.links import LinkView
from convcheck.sandbox.overlay import OverlayView
from convcheck.sandbox.policy import Level, Policy, is_within, library_caches
from convcheck.sandbox.scratch import Mailbox
from convcheck.sandbox.union import UnionView
from convcheck.sandbox.view import Refused, is_folder, looks_like_folder


def build_policy(
    scratch: str, output: str, cwd: str, writable: list[str], env: Mapping[str, str], level: Level
) -> Policy:
    """Return a run's policy, given its scratch, output and working folders."""
    own = [f"{scratch}/scratch", f"{scratch}/tmp", str(Mailbox(scratch).folder), os.path.realpath(output)]
    # Without overlays, a socket can be created only in a real folder, and DataLoader creates one under TMPDIR.
    shared = ["/dev/shm"] if level.overlays else ["/dev/shm", os.path.join(cwd, env.get("TMPDIR") or "/tmp")]
    folders = (os.path.realpath(folder) for folder in shared if os.access(folder, os.R_OK))
    temporary = {folder: os.listdir(folder) for folder in folders if not is_within(folder, scratch)}
    real = [os.path.realpath(os.path.join(cwd, path)) for path in writable]
    return Policy(scratch, *level, own, real, library_caches(env, cwd), temporary, os.getpid())


class Guard:
    """Guards one run. Call `build`, then `confine` and `watch_child` for each process, and `serve` while they run."""

    def __init__(self, policy: Policy, cwd: str) -> None:
        self._policy, self._cwd = policy, cwd
        self._journal = Journal(policy)
        self._poll = select.poll()
        self._listeners: list[int] = []
        self._view: OverlayView | UnionView | LinkView
        if policy.overlays:
            self._view = OverlayView(policy, cwd)
        else:
            self._view = UnionView(policy) if policy.interception else LinkView(policy)
        self._interceptor = None if isinstance(self._view, LinkView) else Interceptor(self._view, self._journal)

    def build(self) -> None:
        policy, view = self._policy, self._view
        # Without interception, a folder that the run creates later could not be mounted into the view.
        if policy.overlays and not policy.interception:
            for path in [*filter(looks_like_folder, policy.writable), *policy.caches]:
                with contextlib.suppress(OSError):
                    os.makedirs(path)
        try:
            if isinstance(view, OverlayView):
                view.build()
            elif isinstance(view, LinkView):
                view.build(self._cwd)
        except Refused:  # not even a small file's copy fits
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        policy.save()

    def confine(self, supervisor: socket.socket, env: dict[str, str]) -> None:
        """Put the calling process into the view. Each process of the job calls this just after its fork."""
        # If this process kept a listener open, calls would wait forever after the supervisor was killed.
        for listener in self._listeners:
            os.close(listener)
        if self._policy.overlays:
            os.chroot(self._policy.view)
            linux.drop_privileges()
        env["PWD"] = self._view.locate(self._cwd) if isinstance(self._view, LinkView) else self._cwd
        os.chdir(env["PWD"])
        if self._policy.interception:
            seccomp.hold_calls(supervisor, reads=not self._policy.overlays)

    def watch_child(self, child: socket.socket) -> None:
        """Receive the seccomp listener that a child sends from `confine`, if it sends one."""
        if (listener := seccomp.receive_listener(child)) is not None:
            self._listeners.append(listener)
            self._poll.register(listener, select.POLLIN)

    def serve(self, convcheck: socket.socket | None, seconds: float) -> bool:
        """Answer the run's intercepted calls for this many seconds. Return False once convcheck has disconnected."""
        if convcheck:
            self._poll.register(convcheck, select.POLLIN)
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            for descriptor, events in self._poll.poll(1000 * left):
                if descriptor not in self._listeners:
                    self._poll.unregister(descriptor)
                    return False
                if not events & select.POLLIN:  # all the processes that use this listener have ended
                    self._poll.unregister(descriptor)
                elif self._interceptor and (call := seccomp.next_call(descriptor)):
                    self._interceptor.answer(call)
        return True

    def collect_changes(self, output: Path) -> Changes:
        if isinstance(self._view, LinkView):
            self._view.remove_unused_folders()
        return summarize_changes(self._policy, self._journal.entries(), self._view.locate, self._cwd, output)

    def close(self) -> None:
        """Unmount the view, and remove the run's files from shared temporary folders. Kill its processes first."""
        if isinstance(self._view, OverlayView):
            self._view.close()
        for path in self._journal.temporary:
            with contextlib.suppress(OSError):
                (shutil.rmtree if is_folder(path) else os.unlink)(path)


def main() -> None:
    """Print this machine's `Level` as JSON. The trials fork, so they run in a process of their own."""
    print(json.dumps(Level(linux.overlays_work(sys.argv[1]), seccomp.works())))
