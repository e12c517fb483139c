"""`convcheck doctor`."""

import typer

from convcheck.core.errors import Exit


def doctor() -> None:
    """Show versions, devices and back ends, and what is missing."""
    from convcheck.api.doctor import examine
    from convcheck.report import screen

    items = examine()
    screen.table(screen.console(), ("part", "state"), [(item.name, item.state) for item in items])
    raise typer.Exit(Exit.UNJUDGED if any(item.broken for item in items) else Exit.PASSED)
