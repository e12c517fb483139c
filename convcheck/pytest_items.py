"""The pytest collector for a suite file, and the test item for each of its cases."""

from __future__ import annotations

import os
import shlex
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from convcheck.api import output
from convcheck.api.session import cannot_run_result
from convcheck.baseline import store
from convcheck.core.ci_commands import escape_ci_commands
from convcheck.core.errors import ConvcheckError
from convcheck.core.results import CaseResult
from convcheck.judge.jobs import Jobs
from convcheck.judge.verdict import judge
from convcheck.report import text
from convcheck.runner.machine import Machine, Placement, open_machine
from convcheck.runner.requirements import why_it_cannot_run
from convcheck.suite.load import load
from convcheck.suite.model import Suite, file_name
from convcheck.suite.schema import Case

_MACHINE_AND_FOLDER = pytest.StashKey[tuple[Machine, Path]]()


class SuiteCollector(pytest.File):
    def collect(self) -> Iterator[CaseItem]:
        try:
            suite = load(self.path, os.path.relpath(self.path, self.config.invocation_params.dir))
        except ConvcheckError as error:
            raise self.CollectError(text.printable(str(error))) from None
        for case in suite.cases:
            yield CaseItem.from_parent(self, name=text.one_line(case.name), suite=suite, case=case)


class CaseItem(pytest.Item):
    def __init__(self, *, suite: Suite, case: Case, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._suite, self._case = suite, case

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, text.label(self._suite.name, self._case.name)

    def runtest(self) -> None:
        try:
            result = self._judge()
        except ConvcheckError as error:
            result = CaseResult(self._case.name, "error", reason=str(error))
        device = self.config.getoption("convcheck_device")
        flags = ["--strict"] if self.config.getoption("convcheck_strict") else []
        flags += [] if device == "auto" else ["--device", device]
        command = shlex.join(["convcheck", "run", self._suite.argument, "-k", self._case.name, *flags])
        message = escape_ci_commands(text.describe_case(self._suite.name, replace(result, reproduce=command)))
        self.add_report_section("call", "convcheck", escape_ci_commands("\n".join(text.describe_background(result))))
        if result.outcome != "passed":
            pytest.fail(message, pytrace=False)
        if result.warnings:
            warnings.warn(message, stacklevel=1)

    def _judge(self) -> CaseResult:
        machine, folder = _get_machine_and_folder(self.config)
        strict = self.config.getoption("convcheck_strict")
        if why := why_it_cannot_run(self._suite, self._case, machine.hardware):
            if not strict:
                pytest.skip(why)
            return cannot_run_result(self._suite, self._case, why, strict)
        jobs = Jobs(self._suite, machine, folder / file_name(self._suite.argument))
        return judge(jobs, store.load_if_any(self._suite), self._case, strict=strict)


def _get_machine_and_folder(config: pytest.Config) -> tuple[Machine, Path]:
    """Open one machine and folder per pytest process, so that its cases share reruns and xdist workers do not clash."""
    if _MACHINE_AND_FOLDER not in config.stash:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        out = config.invocation_params.dir / config.getoption("convcheck_out")
        worker = os.environ.get("PYTEST_XDIST_WORKER", "main")
        folder = stack.enter_context(output.claim_folder(out / "pytest" / worker))
        machine = stack.enter_context(open_machine(Placement(config.getoption("convcheck_device"))))
        config.stash[_MACHINE_AND_FOLDER] = machine, folder
    return config.stash[_MACHINE_AND_FOLDER]
