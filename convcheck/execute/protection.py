"""The keeper's care of the user's files: it gives a job the best view and interception that this machine allows."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import sys
from collections.abc import Mapping

from convcheck.execute import mirror, namespace, seccomp
from convcheck.execute.overlay import OverlayView
from convcheck.execute.provenance import Provenance
from convcheck.observe.file_guard import FileGuard, open_action
from convcheck.observe.view import Action, View, is_within
from convcheck.trace.watch import INTERCEPTED_VARIABLE, VIEW_VARIABLE

_AT_REMOVEDIR, _RENAME_NOREPLACE = 0x200, 1


class Protection:
    def __init__(
        self, cwd: str, env: Mapping[str, str], overlaid: bool, intercepted: bool, shared: bool = False
    ) -> None:
        """`overlaid` and `intercepted` are true if an earlier job has proved that they work, which saves a trial.

        A `shared` view is seen from other machines too, which neither a mount nor this keeper reaches.
        """
        self._cwd, root = cwd, env[VIEW_VARIABLE]
        overlaid = not shared and (overlaid or namespace.overlays_work(os.path.dirname(root)))
        self.overlay = OverlayView(root, cwd) if overlaid else None
        self._shared = shared
        self.intercepts = intercepted or seccomp.works()
        self._guard = FileGuard(self.overlay or View(root), env)
        self._provenance = Provenance(self._guard.view)
        self._poll = select.poll()
        self._listeners: list[int] = []

    def lay_out(self) -> None:
        view = self._guard.view
        mirror.lay_out(view, self._cwd)
        if self.overlay and not self.intercepts:  # no one will be asked before C code follows a link
            self.overlay.cover_neighbours()
            with os.scandir(view.root + self._cwd) as entries:
                links = [entry.path for entry in entries if entry.is_symlink()]
            for link in links:
                with contextlib.suppress(OSError):
                    view.prepare("peek", link)

    def confine(self, keeper: socket.socket, env: dict[str, str]) -> None:
        """Called in each new process of the job."""
        for listener in self._listeners:  # held here, it would leave calls waiting for ever if the keeper were killed
            os.close(listener)
        if self.overlay:
            namespace.drop_privileges()
        if self.intercepts:
            seccomp.hold_calls(keeper)
        if self.intercepts and not self._shared:  # a launcher would pass it on to other machines
            env[INTERCEPTED_VARIABLE] = "1"

    def attend(self, child: socket.socket) -> None:
        """The keeper's half of `confine`."""
        if (listener := seccomp.receive_listener(child)) is not None:
            self._listeners.append(listener)
            self._poll.register(listener, select.POLLIN)

    def serve(self, convcheck: socket.socket, seconds: float) -> bool:
        """Waits at most so long for calls to answer. False once convcheck has hung up."""
        self._poll.register(convcheck, select.POLLIN)
        for descriptor, events in self._poll.poll(1000 * seconds):
            if descriptor == convcheck.fileno():
                return False
            if not events & select.POLLIN:  # its processes have all ended
                self._poll.unregister(descriptor)
            elif call := seccomp.next_call(descriptor):
                self._answer(call)
        return True

    def close(self) -> None:
        if self.overlay:
            self.overlay.close()

    def _answer(self, call: seccomp.HeldCall) -> None:
        try:
            paths = [call.path(argument) for argument in call.syscall.paths]
            actions = _actions(call)
        except (OSError, OverflowError):  # a call on a descriptor has no path, and a bad one fails by itself
            call.resume()
            return
        try:
            places = [self._before(call, action, *path) for action, path in zip(actions, paths, strict=True)]
            done = call.syscall.name.startswith("rename") and self._moved(call, *places)
            done = done or (call.syscall.name.startswith("link") and self._guard.linked(*places))
        except OSError as error:
            call.finish(error.errno or errno.EACCES)
            return
        if done:
            call.finish(0)
        else:
            call.resume()

    def _before(self, call: seccomp.HeldCall, action: Action | None, start: str, path: str) -> str:
        """Returns where the path leads."""
        whole = os.path.join(start, path)
        if action is None:
            return whole
        if action != "peek":
            place = self._guard.before(action, whole, self._provenance.doubt(start, path))
            if action == "enter":
                self._provenance.entered(start, path, place)
            return place
        # Without overlays, following a path costs a link for each file on the way: too much for reading data.
        if self.overlay and self.overlay.holds(whole):
            with contextlib.suppress(OSError):
                self.overlay.prepare(action, whole)
        if call.syscall.name.startswith("readlink"):
            self._provenance.read_link(whole)
        return whole

    def _moved(self, call: seccomp.HeldCall, source: str, target: str) -> bool:
        """Whether the keeper has renamed it on the caller's behalf."""
        self._guard.before_move(source, target)
        if not self.overlay or not (self.overlay.holds(source) or self.overlay.holds(target)):
            return False
        flags = call.arguments[4] if call.syscall.name == "renameat2" else 0
        if is_within(source, "/proc") or is_within(target, "/proc"):
            return False
        if flags not in (0, _RENAME_NOREPLACE) or (flags and os.path.lexists(target)):
            return False
        self.overlay.move(source, target)
        return True


def _actions(call: seccomp.HeldCall) -> list[Action | None]:
    syscall = call.syscall
    if syscall.flags is not None:
        return [open_action(call.arguments[syscall.flags] & 0xFFFFFFFF)]
    if syscall.name == "openat2":
        return [open_action(int.from_bytes(call.read(2, 8), sys.byteorder))]
    if syscall.name == "unlinkat" and call.arguments[2] & _AT_REMOVEDIR:
        return ["rmdir"]
    return [argument.action for argument in syscall.paths]
