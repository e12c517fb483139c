"""Limits a verdict to the further runs that a test is about. All of them would cost several times the case's own run.

tests/judge/experiments/test_selection.py tests which of them a case needs.
"""

import contextlib
from unittest import mock

from convcheck.judge.experiments import EXPERIMENTS


@contextlib.contextmanager
def only_experiments(*kinds):
    """Leave out every experiment but these. It is a context manager, and a decorator for a test."""
    with mock.patch("convcheck.judge.verdict.EXPERIMENTS", [x for x in EXPERIMENTS if type(x) in kinds]):
        yield
