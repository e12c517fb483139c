import pytest

from convcheck.core.errors import SuiteError
from convcheck.suite.load import load


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Session-wide, so that hypothesis can use it. Each call replaces the file."""
    path = tmp_path_factory.mktemp("suite") / "suite.yaml"

    def write(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def loaded(written):
    return lambda content: load(written(content))


@pytest.fixture(scope="session")
def refused(written):
    """The errors of a suite, each as `LINE: message`."""

    def errors(content):
        path = written(content)
        with pytest.raises(SuiteError) as caught:
            load(path)
        lines = str(caught.value).split("\n")
        assert all(line.startswith(f"{path}:") for line in lines)
        return [line.removeprefix(f"{path}:") for line in lines]

    return errors
