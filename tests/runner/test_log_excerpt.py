"""Which of the stacks in a log is shown after a time-out."""

import itertools

import pytest

from convcheck.runner import preloaded
from convcheck.runner.run_errors import excerpt


def stack(*files):
    frames = (f'  File "{file}", line 7 in f' for file in files)
    return "\n".join(["Current thread 0x7f (most recent call first):", *frames])


LAUNCHER = stack("/env/site-packages/torch/distributed/run.py", "<frozen runpy>")
WAITING = stack("/env/site-packages/torch/autograd/graph.py", "/project/train.py")
HUNG = stack("/project/data.py", "/project/train.py")
IDLE = stack("/usr/lib/python3.11/threading.py")


@pytest.mark.parametrize("stacks", list(itertools.permutations([LAUNCHER, WAITING, HUNG])), ids=range(6))
def test_the_stack_that_is_nearest_to_the_programs_own_code(stacks):
    shown = excerpt("\n".join(["step 2", IDLE, *stacks]))
    assert [line[2:] for line in shown.splitlines()] == ["step 2", *HUNG.splitlines()]


def test_the_last_if_none_has_any_of_it():
    assert "run.py" in (shown := excerpt(f"{IDLE}\n{LAUNCHER}")) and "threading" not in shown


def test_what_started_a_fork_is_left_out():
    forked = stack("/project/data.py", "/project/train.py", preloaded.__file__, "/env/site-packages/torch/run.py")
    assert excerpt(forked) == excerpt(HUNG)
