"""The application as a whole, and the commands that train nothing."""

import subprocess
import sys
import warnings
from importlib.metadata import version

import pytest

import convcheck
from convcheck.core.errors import ConvcheckWarning
from convcheck.core.results import Results


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (["list"], ["rn50_short", "fp16_O1_dynamic", "no: "]),
        (["validate", "smoke", "xla"], ["valid, with 7 cases", "resnet.yaml"]),
        (["doctor"], [version("torch"), "gloo", "jax"]),
        (["--version"], [convcheck.__version__]),
    ],
)
def test_commands_that_only_print(cli, arguments, phrases):
    done = cli(*arguments)
    assert done.returncode == 0
    assert [phrase for phrase in phrases if phrase not in done.stdout] == []


def test_shell_completion(cli):
    words = {"_CONVCHECK_COMPLETE": "complete_bash", "COMP_WORDS": "convcheck ba", "COMP_CWORD": "1"}
    assert cli(env=words).stdout.split() == ["baseline"]


@pytest.mark.parametrize(("arguments", "code"), [("run --help", 0), ("run bad.yaml", 2), ("validate bad.yaml", 2)])
def test_help_and_errors_go_to_their_streams_and_import_nothing_heavy(tmp_path, arguments, code):
    (tmp_path / "bad.yaml").write_text("stepz: 3\n")
    command = [sys.executable, "-X", "importtime", "-m", "convcheck", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == code
    assert "bad.yaml:1: unknown key" in done.stderr if code else "Usage" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "matplotlib", "jinja2"}


def test_an_internal_error_is_one_message_and_not_a_failure(cli, monkeypatch):
    monkeypatch.setattr("convcheck.suite.schema.json_schema", lambda: 1 / 0)
    done = cli("schema")
    assert (done.returncode, "ZeroDivisionError" in done.stdout, "CONVCHECK_DEBUG=1" in done.stdout) == (3, True, True)


def test_a_notice_is_printed_once(cli, monkeypatch):
    def run(*suites, **options):
        warnings.warn("Given during the run.", ConvcheckWarning, stacklevel=1)
        return Results([], notices=["Given during the run.", "Known only at the end."])

    monkeypatch.setattr("convcheck.run", run)
    output = cli("run", "smoke").stdout
    assert (output.count("Given during the run."), output.count("Known only at the end.")) == (1, 1)
