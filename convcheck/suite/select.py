"""`-k`: picks cases by name, with pytest's `and`, `or`, `not` and brackets."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable

from convcheck.core.errors import UsageError
from convcheck.suite.model import Suite
from convcheck.suite.schema import Case

Test = Callable[[str], bool]


def select(suites: list[Suite], expression: str | None) -> list[tuple[Suite, list[Case]]]:
    """The suites that have a selected case. A case's whole name picks that case alone."""
    if not expression or not expression.strip():
        return [(suite, suite.cases) for suite in suites]
    expression = unicodedata.normalize("NFC", expression.strip())  # as names are
    picked = [(x, [case for case in x.cases if expression in (case.name, f"{x.name}::{case.name}")]) for x in suites]
    if not any(cases for _, cases in picked):
        test = _Parser(expression).parse()
        picked = [(x, [case for case in x.cases if test(f"{x.name}::{case.name}".lower())]) for x in suites]
    return [(suite, cases) for suite, cases in picked if cases]


class _Parser:
    def __init__(self, expression: str) -> None:
        self._tokens = re.findall(r"[()]|[^\s()]+", expression)
        self._error = UsageError(f"-k {expression!r}: expected words joined by and, or, not and brackets.")
        if len(self._tokens) > 200:
            raise UsageError("-k: an expression may have at most 200 words.")

    def parse(self) -> Test:
        test = self._any()
        if self._tokens:
            raise self._error
        return test

    def _take(self, token: str) -> bool:
        return self._tokens[:1] == [token] and bool(self._tokens.pop(0))

    def _any(self) -> Test:
        tests = [self._all()]
        while self._take("or"):
            tests.append(self._all())
        return lambda name: any(test(name) for test in tests)

    def _all(self) -> Test:
        tests = [self._one()]
        while self._take("and"):
            tests.append(self._one())
        return lambda name: all(test(name) for test in tests)

    def _one(self) -> Test:
        if self._take("not"):
            negated = self._one()
            return lambda name: not negated(name)
        if self._take("("):
            inner = self._any()
            if not self._take(")"):
                raise self._error
            return inner
        if not self._tokens or self._tokens[0] in ("and", "or", ")"):
            raise self._error
        word = self._tokens.pop(0).lower()
        # A bare word looks at the case's name only, or `-k fp16` would pick all of a suite called fp16_checks.
        return lambda name: word in (name if "::" in word else name.partition("::")[2])
