"""The keeper's side of the file guard: it builds a run's view, puts its processes there, and answers their calls."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import shutil
import socket
import time
from collections.abc import Mapping
from pathlib import Path

from convcheck.sandbox import changes, namespace, seccomp
from convcheck.sandbox.actions import Refused, is_folder, looks_like_folder
from convcheck.sandbox.interception import Interceptor
from convcheck.sandbox.journal import Journal
from convcheck.sandbox.level import Level
from convcheck.sandbox.links import LinkView
from convcheck.sandbox.mailbox import Mailbox
from convcheck.sandbox.overlay import OverlayView
from convcheck.sandbox.policy import Policy, is_within, library_caches
from convcheck.sandbox.union import UnionView


def policy_for(
    scratch: str, output: str, cwd: str, writable: list[str], env: Mapping[str, str], level: Level
) -> Policy:
    own = [f"{scratch}/scratch", f"{scratch}/tmp", str(Mailbox(scratch).folder), os.path.realpath(output)]
    # Without overlays, a socket can be created only in a real folder, and DataLoader creates one under TMPDIR.
    shared = ["/dev/shm"] if level.overlays else ["/dev/shm", os.path.join(cwd, env.get("TMPDIR") or "/tmp")]
    folders = (os.path.realpath(folder) for folder in shared if os.access(folder, os.R_OK))
    temporary = {folder: os.listdir(folder) for folder in folders if not is_within(folder, scratch)}
    real = [os.path.realpath(os.path.join(cwd, path)) for path in writable]
    return Policy(scratch, *level, own, real, library_caches(env, cwd), temporary)


class Guard:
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
        if policy.overlays and not policy.interception:  # nobody would see the call that creates one, to mount it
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

    def confine(self, keeper: socket.socket, env: dict[str, str]) -> None:
        """Called in each new process of the job."""
        for listener in self._listeners:  # held here, it would leave calls waiting for ever if the keeper were killed
            os.close(listener)
        if self._policy.overlays:
            os.chroot(self._policy.view)
            namespace.drop_privileges()
        env["PWD"] = self._view.locate(self._cwd) if isinstance(self._view, LinkView) else self._cwd
        os.chdir(env["PWD"])
        if self._policy.interception:
            seccomp.hold_calls(keeper, reads=not self._policy.overlays)

    def attend(self, child: socket.socket) -> None:
        """The keeper's half of `confine`."""
        if (listener := seccomp.receive_listener(child)) is not None:
            self._listeners.append(listener)
            self._poll.register(listener, select.POLLIN)

    def serve(self, convcheck: socket.socket | None, seconds: float) -> bool:
        """Answers calls for so long. Returns False once convcheck has hung up."""
        if convcheck:
            self._poll.register(convcheck, select.POLLIN)
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            for descriptor, events in self._poll.poll(1000 * left):
                if descriptor not in self._listeners:
                    self._poll.unregister(descriptor)
                    return False
                if not events & select.POLLIN:  # its processes have all ended
                    self._poll.unregister(descriptor)
                elif self._interceptor and (call := seccomp.next_call(descriptor)):
                    self._interceptor.answer(call)
        return True

    def measure(self, output: Path) -> changes.Changes:
        if isinstance(self._view, LinkView):
            self._view.remove_unused_folders()
        return changes.measure(self._policy, self._journal.entries(), self._view.locate, self._cwd, output)

    def close(self) -> None:
        """Call this once the run's processes have ended."""
        if isinstance(self._view, OverlayView):
            self._view.close()
        for path in self._journal.temporary:
            with contextlib.suppress(OSError):
                (shutil.rmtree if is_folder(path) else os.unlink)(path)


def remove_scratch(scratch: Path) -> None:
    """Folders without permissions too: an overlay leaves one, and a program may."""
    if os.path.exists("/proc/self/mounts") and any(is_within(point, str(scratch)) for point in namespace.mounts()):
        return  # real folders are mounted in it. convcheck removes it from outside this namespace.
    for folder, inside, _ in os.walk(scratch):
        for path in (os.path.join(folder, name) for name in inside):
            if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(scratch, ignore_errors=True)
