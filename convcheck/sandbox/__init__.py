"""The file guard, which keeps a checked program from changing the user's files or publishing a model.

Each run gets a private *view* of the whole file system. The view shows the real files, keeps the run's changes in a
scratch folder (`scratch.py`), and is discarded when the run ends. Start with `policy.py`, which lists the few places
where writes are real, and then `guard.py`, which builds the best view that the machine allows:

- With mount namespaces, the view is made of overlay mounts, and the run is chrooted into it (`overlay.py`).
- Without them, as in a container, the kernel pauses each system call that takes a path (`seccomp.py`, `syscalls.py`),
  and the supervisor makes that call on a private copy instead (`interception.py`, `union.py`).
- Without either, only Python's own calls can be observed (`python_guard.py`). The run works in a folder of symbolic
  links to the real files (`links.py`), and a write by an absolute path is refused.

`journal.py` records what the run changed, and `rewind.py` undoes one fork's changes for the next. `uploads.py` switches
off experiment trackers and pushes to the Hugging Face Hub. The checked program's interpreter imports this package, so
it uses only the standard library.
"""
