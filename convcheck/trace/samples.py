"""The files through which a job under `convcheck watch` passes its samples to the judge. Each is a short trace.

The job renames a file into place when it is complete, and the judge deletes it when it has read it. An empty file
is reserved for a fork that is still tracing an inf or NaN.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Literal, NamedTuple, cast

FOLDER_VARIABLE, EVERY_VARIABLE = "CONVCHECK_WATCH", "CONVCHECK_WATCH_EVERY"
Kind = Literal["sample", "losses"]
"""A sample has everything that was measured in two steps. The other kind has the losses of the last few steps."""


class SampleFile(NamedTuple):
    step: int
    kind: Kind
    rank: int
    number: int
    """Counts the files of one rank, which may write several in one step."""

    @property
    def name(self) -> str:
        return f"{self.kind}-step{self.step}-rank{self.rank}-{self.number}.jsonl"


def list_sample_files(folder: Path) -> list[SampleFile]:
    """List the files in order of their steps."""
    names = (re.fullmatch(r"(sample|losses)-step(\d+)-rank(\d+)-(\d+)\.jsonl", x.name) for x in folder.glob("*"))
    return sorted(SampleFile(int(x[2]), cast(Kind, x[1]), int(x[3]), int(x[4])) for x in names if x)
