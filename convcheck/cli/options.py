"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from convcheck.api import output

Suites = Annotated[
    list[str], Argument(metavar="SUITE...", help="Suite files, folders of them, or names of bundled suites.")
]
OneSuite = Annotated[str, Argument(metavar="SUITE", help="A suite file, or the name of a bundled suite.")]
Select = Annotated[
    str | None, Option("-k", metavar="EXPR", help="A case's name, or words in it joined by and, or, not.")
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="auto takes GPUs when there are any.")]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", metavar="N", help="Runs at once. The default is one for each core.")
]
Threads = Annotated[
    int | None, Option(metavar="N", help="CPU threads in each run. The default is OMP_NUM_THREADS, or 1.")
]
Out = Annotated[Path, Option(metavar="DIR", help="Where reports, traces and logs go.")]
Executor = Annotated[str, Option(metavar="local|ray", help="Run on this machine, or on a Ray cluster.")]
Address = Annotated[str | None, Option(metavar="HOST:PORT", help="The Ray cluster. The default is RAY_ADDRESS.")]
DEFAULT_OUT = Path(output.DEFAULT)
