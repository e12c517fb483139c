"""Errors that the command line prints without a traceback, and the exit codes."""

import traceback
from enum import IntEnum
from typing import TYPE_CHECKING

from convcheck.core.frames import PACKAGE_FOLDER

if TYPE_CHECKING:  # every command imports this module, and pydantic is slow to load
    from pydantic import ValidationError


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    UNJUDGED = 3
    NOTHING_RAN = 5
    INTERRUPTED = 130


def choose_exit_code(codes: list[Exit]) -> Exit:
    """Return the exit code with the highest priority, or PASSED if there is none."""
    order = (Exit.INTERRUPTED, Exit.USAGE, Exit.FAILED, Exit.UNJUDGED, Exit.NOTHING_RAN)
    return next((code for code in order if code in codes), Exit.PASSED)


class ConvcheckError(Exception):
    exit_code = Exit.USAGE


class ConvcheckWarning(UserWarning):
    """A warning about a whole command, and not about one case. The command line prints it as one line."""


class UsageError(ConvcheckError):
    """A flag or an argument is wrong."""


class SuiteError(ConvcheckError):
    """A suite file cannot be read, or is not valid."""


class BaselineError(ConvcheckError):
    """A baseline is missing, stale or damaged."""


class RefreshRefused(ConvcheckError):
    """The reference is not fit to be a baseline, for example because it diverges."""

    exit_code = Exit.FAILED


class NotFp32(RefreshRefused):
    """The reference computes in a lower precision."""


class RunError(ConvcheckError):
    """A run crashed, timed out or left too little to judge."""

    exit_code = Exit.UNJUDGED


def describe_damage(invalid: "ValidationError") -> str:
    """Name the first field of a stored file that is not valid, and say what is wrong with it."""
    first = invalid.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or 'the whole'}: {first['msg']}"


def describe_internal_error(error: Exception) -> str:
    """Describe a bug in convcheck: the innermost convcheck line in the traceback, and the exception."""
    place = [x for x in traceback.extract_tb(error.__traceback__) if x.filename.startswith(PACKAGE_FOLDER)][-1]
    return f"convcheck/{place.filename.removeprefix(PACKAGE_FOLDER)}:{place.lineno}: {type(error).__name__}: {error}"
