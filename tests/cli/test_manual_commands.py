"""Follows each page of the manual as a reader would, and parses the commands that cannot run in a test."""

import argparse
import importlib.metadata
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sysconfig

import pytest
from manual_pages import NOT_RUN, PAGES, REPOSITORY, RUN_BY_CI, read_blocks, read_text

from docs.generate import list_commands

BLOCKS = {page: read_blocks(page) for page in PAGES}
RUNNABLE = [page for page in PAGES if any(x.commands and x.mark not in NOT_RUN for x in BLOCKS[page])]
COMMANDS = [(x.mark, command) for page in PAGES for x in BLOCKS[page] for command in x.commands]
NUMBER = r"-?\d+(?:[.,]\d+)*(?:e[-+]\d+)?"


def run(command, cli):
    """Run convcheck in the test's process, to save its start-up. `watch` shares its streams, so it needs its own."""
    words = shlex.split(command, comments=True)
    if words[0] == "convcheck" and words[1] != "watch" and not {">", "|", "&&"} & set(words):
        return cli(*words[1:])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(["bash", "-c", command], cwd=cli.folder, text=True, **pipes)


def find_missing_lines(quoted, output):
    """Spacing and numbers may differ, except for line numbers. `...` stands for any text."""
    missing = []
    for line in quoted.splitlines():
        pieces = re.split(rf"(?<![\w:]){NUMBER}", " ".join(line.split()).replace(" ...", "..."))
        pattern = NUMBER.join(re.escape(piece).replace(re.escape("..."), ".*") for piece in pieces)
        if not re.search(pattern, " ".join(output.split())):
            missing.append(line)
    return missing


def test_quoted_output_must_match_in_its_words_and_line_numbers():
    quoted = "FAILED a::bf16 at step 3\n  It is 0.3% ... at a.py:12."
    assert find_missing_lines(quoted, "FAILED a::bf16  at step 40\nIt is 1e-05% too high, at a.py:12.") == []
    assert find_missing_lines(quoted, "FAILED a::fp16 at step 3\nIt is 0.3% off at a.py:13.") == quoted.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE)
def test_a_page_can_be_followed(page, cli, tmp_path, forked, fewer_twins, monkeypatch):
    for folder in ("examples", "suites", "baselines"):
        shutil.copytree(REPOSITORY / folder, tmp_path / folder)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # on a busy machine, a tiny program's threads mostly wait for each other
    output = ""
    for block in BLOCKS[page]:
        if block.file_name:
            (tmp_path / block.file_name).write_text(block.text)
        elif block.language == "text":
            assert find_missing_lines(block.text, output) == [], output
        elif block.commands and block.mark not in NOT_RUN:
            output, codes = "", []
            for command in block.commands:
                done = run(command, cli)
                output += done.stdout
                codes.append(done.returncode)
            assert codes == [0] * (len(codes) - 1) + [block.exit_code], output


def test_no_command_escapes_by_the_language_of_its_block():
    assert {x.language for page in PAGES for x in BLOCKS[page]} <= {"sh", "text", "yaml", "python"}


@pytest.mark.parametrize("command", [command for mark, command in COMMANDS if mark == RUN_BY_CI])
def test_ci_runs_what_is_marked_so(command):
    assert command.rpartition("&& ")[2].removeprefix(".venv/bin/") in read_text(".ci/run")


def test_ci_runs_the_readmes_test_command_verbatim():
    (command,) = (x for block in BLOCKS["README.md"] for x in block.commands if "pytest" in x)
    assert f"\n{command} || exit\n" in read_text(".ci/run")


@pytest.mark.parametrize("command", sorted({command for _, command in COMMANDS}))
def test_a_command_parses(command, monkeypatch):
    subprocess.run(["bash", "-n", "-c", command], check=True)
    for extra in re.findall(r"'\.\[(\w+)\]'", command):
        assert extra in importlib.metadata.metadata("convcheck").get_all("Provides-Extra")
    words = shlex.split(command.rpartition("&& ")[2].removeprefix(".venv/bin/").partition(" > ")[0], comments=True)
    if words[0] == "convcheck":
        ((name, parser),) = (x for x in list_commands() if words[: len(x[0].split())] == x[0].split())
        parser.make_context(name, words[len(name.split()) :])
    elif words[:2] == ["python", "-m"]:
        parse_without_running(words[2:], monkeypatch)


def parse_without_running(words, monkeypatch):
    def parse_and_stop(parser, *_, parse=argparse.ArgumentParser.parse_args):
        parse(parser, words[1:])
        raise SystemExit("parsed")

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(SystemExit, match="parsed"):
        runpy.run_module(words[0], run_name="__main__")
