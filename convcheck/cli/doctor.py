"""`convcheck doctor`."""

import typer

from convcheck.core.errors import Exit


def doctor() -> None:
    """Show what is installed, and what is missing."""
    from convcheck.api.doctor import examine_installation
    from convcheck.report import screen

    components = examine_installation()
    screen.table(screen.console(), ("component", "state"), [(x.name, x.state) for x in components])
    raise typer.Exit(Exit.UNJUDGED if any(x.is_broken for x in components) else Exit.PASSED)
