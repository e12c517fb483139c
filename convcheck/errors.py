"""Errors that are the user's to fix. The command line prints them without a traceback."""

from enum import IntEnum


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    UNJUDGED = 3
    NOTHING_RAN = 5
    INTERRUPTED = 130


def first_that_applies(codes: list[Exit]) -> Exit:
    order = (Exit.INTERRUPTED, Exit.USAGE, Exit.FAILED, Exit.UNJUDGED, Exit.NOTHING_RAN)
    return next((code for code in order if code in codes), Exit.PASSED)


class ConvcheckError(Exception):
    exit_code = Exit.USAGE


class ConvcheckWarning(UserWarning):
    """What bears on a whole command. The command line prints it as one line."""


class UsageError(ConvcheckError):
    pass


class SuiteError(ConvcheckError):
    pass


class BaselineError(ConvcheckError):
    """A baseline is missing, stale or damaged."""


class RefreshRefused(ConvcheckError):
    exit_code = Exit.FAILED


class RunError(ConvcheckError):
    """A run crashed, timed out or left too little to judge."""

    exit_code = Exit.UNJUDGED
