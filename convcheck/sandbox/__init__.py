"""The file guard, which keeps a checked program from changing the user's files.

Each run gets a private view of the whole file system. The view shows the real files, keeps the run's changes apart, and
is discarded when the run ends. `policy.py` lists the few places where writes are real. `guard.py` is the entry point,
and builds the best view that the machine allows:

- With mount namespaces, the view is made of overlay mounts, and the run is chrooted into it (`overlay.py`).
- Without them, as in a container, the kernel holds each system call on a path (`seccomp.py`), and the keeper makes the
  call on a private copy instead (`interception.py`, `union.py`).
- Without either, only Python's own calls can be seen (`audit.py`). The run works in a folder of links to the real
  files (`links.py`), and a write by an absolute path is refused.

Watched processes import this package, so it uses only the standard library.
"""
