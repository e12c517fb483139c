import pytest

from convcheck.judge.jobs import _PRELOADED
from convcheck.suite.schema import SuiteFile


@pytest.fixture
def forked(monkeypatch):
    """Start even the first look from the tests' fork server. A new interpreter takes seconds to import torch."""
    monkeypatch.setattr("convcheck.api.first_look.SuiteFile", lambda **keys: SuiteFile(**keys | {"preload": True}))
    monkeypatch.setattr("convcheck.api.first_look.FirstLook.find_preload", lambda look: _PRELOADED)
