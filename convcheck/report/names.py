"""The reports in an output folder."""

from pathlib import Path

from convcheck.errors import UsageError

RESULTS, JUNIT, SUMMARY, PAGE = REPORTS = ("results.json", "junit.xml", "summary.md", "report.html")
PLOT = "plot.png"


def remove_reports(out: Path) -> None:
    for name in REPORTS:
        try:
            (out / name).unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"{out / name} cannot be replaced: {error.strerror}. Choose another --out.") from None
