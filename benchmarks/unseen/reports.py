"""The reports in reports.json, their labels, and the suite that runs each."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks import harness

PROGRAM = Path(__file__).with_name("program")
STEPS = 40
MARK = "# fault"
PHASES = ("batch", "forward", "loss", "backward", "reduction", "clipping", "update")
TORCHRUN = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Report:
    name: str
    """Also the name of its program."""
    report: str
    mechanism: str
    evidence: str
    """Whether the whole "thread" was read, or an "excerpt"."""
    precision: str
    causes: list[str]
    """The causes that count as right. Empty if only the first divergence can be right."""
    phase: str
    """The part of the step in which the faulty run first diverges."""
    module: str | None
    """The module in which it does, if any."""
    ranks: int = 1
    regression: bool = False
    """Whether checks have been changed since it was first scored, so that it no longer tests an unseen kind."""

    @property
    def script(self) -> Path:
        return PROGRAM / f"{self.name}.py"

    @property
    def faulty_lines(self) -> list[str]:
        """The marked lines, as FILE:LINE."""
        lines = enumerate(self.script.read_text(encoding="utf-8").splitlines(), 1)
        return [f"{self.script.name}:{number}" for number, line in lines if line.endswith(MARK)]

    def write_suite(self, folder: Path) -> Path:
        launcher = "{python}" if self.ranks == 1 else f"{{python}} {TORCHRUN} --nproc-per-node {self.ranks}"
        command = f"{launcher} {self.script.name} {self.precision}"
        cases: list[dict[str, object]] = [
            {"name": name, "precision": self.precision, "command": command + flag}
            for name, flag in (("fixed", ""), ("fault", " --fault"))
        ]
        if self.ranks > 1:
            cases = [case | {"env": dict(LOOPBACK)} for case in cases]
        return harness.write_suite(folder, self.name, STEPS, f"{{python}} {self.script.name} fp32", cases)


def load() -> dict[str, Report]:
    return {x["name"]: Report(**x) for x in json.loads(Path(__file__).with_name("reports.json").read_bytes())}
