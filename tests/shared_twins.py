"""Lets the xdist workers share their twins. Otherwise each would make the same ones for its own baselines."""

import pickle
from dataclasses import replace

from convcheck.core.files import locked


class SharedTwins:
    """Wraps a machine's job cache, and keeps the twins' runs in a folder that all workers know."""

    def __init__(self, cache, folder):
        self._cache, self._folder, self.adopt = cache, folder, cache.adopt

    def get(self, job, folder):
        if job.run_plan.numerics.twin is None:
            return self._cache.get(job, folder)
        # Each worker has its own copy of the programs, so the key must not depend on the working folder.
        stored = self._folder / replace(job, cwd="").key / "run.pickle"
        with locked(stored.parent):
            if not stored.exists():
                stored.write_bytes(pickle.dumps(self._cache.get(job, folder)))
            return pickle.loads(stored.read_bytes())
