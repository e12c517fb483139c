"""`convcheck validate`."""

from convcheck.cli import options


def validate(suites: options.Suites) -> None:
    """Check suite files, without running anything."""
    from convcheck.report.text import one_line
    from convcheck.suite.selection import load_suites

    for suite in load_suites(suites):
        print(one_line(f"{suite.path}: valid, with {len(suite.cases)} case{'s' * (len(suite.cases) != 1)}."))
