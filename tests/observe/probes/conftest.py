import shlex

import pytest

from convcheck.judge.checks.lints import collect_lints
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.events import Unprobed


class Flawed:
    """Runs tests/programs/flawed.py. Each keyword replaces the line of that name in the program."""

    def __init__(self, lab):
        self._lab = lab

    def command(self, **lines):
        return shlex.join(["python", "flawed.py", *(f"{name}={code}" for name, code in lines.items())])

    def ranks(self, steps=10, **lines):
        run = self._lab.watch(self.command(**lines), steps=steps)
        assert find_run_error(run) is None
        assert [x for x in run.ranks[0].probed(Unprobed) if not x.rerun] == []
        return run.ranks

    def lints(self, **lines):
        return [(x.cause, x.step, x.source) for x in collect_lints(self.ranks(**lines))]

    def line_of(self, code):
        lines = (self._lab.programs / "flawed.py").read_text().splitlines()
        return next(f"flawed.py:{number}" for number, line in enumerate(lines, 1) if code in line)


@pytest.fixture(scope="session")
def flawed(lab):
    return Flawed(lab)
