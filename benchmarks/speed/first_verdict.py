"""What `convcheck check` costs, against one plain run of the same steps.

The plain runs use fp32, because half precision on a CPU is so slow that it would flatter the ratio. In each round
convcheck goes first, so a download or a cold cache counts against it.
"""

import select
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.measure import Cost, Ratio, Rounds, convcheck, cost_of


class Program(NamedTuple):
    name: str
    script: str
    steps: int


SHORT = Program("a short script", "short_script.py", 40)
LORA = Program("LoRA on distilgpt2 under the Trainer", "lora_script.py", 8)


def quick(program: Program, folder: Path) -> Rounds:
    while True:
        ours, plain, launches = _measure(program, folder, "--quick")
        yield [
            Ratio(f"`check --quick` ÷ a plain run: {program.name}", ours.seconds, plain.seconds, 1.5),
            Ratio(f"Launches under `check --quick`: {program.name}", launches, 1, 1, "launches"),
        ]


def whole(program: Program, folder: Path) -> Rounds:
    while True:
        ours, plain, launches = _measure(program, folder)
        yield [
            Ratio(f"`check` ÷ a plain run, in CPU time: {program.name}", ours.cpu, plain.cpu, 5),
            Ratio(f"Launches under `check`: {program.name}", launches, 1, 6, "launches"),
        ]


def _measure(program: Program, folder: Path, *options: str) -> tuple[Cost, Cost, int]:
    """Return the costs of a check and of a plain run, and the check's launches as the program itself counts them."""
    # A file would need --writable, which makes convcheck wait for the interpreter's full shutdown.
    with socket.socket(type=socket.SOCK_DGRAM) as tally:
        tally.bind(("127.0.0.1", 0))
        count = f"import socket\nsocket.socket(type=socket.SOCK_DGRAM).sendto(b'.', {tally.getsockname()})\n"
        (folder / "train.py").write_text(count + Path(__file__).with_name(program.script).read_text())
        command = [sys.executable, "train.py"]
        options += "--device", "cpu", "--precision", "bf16", "--steps", str(program.steps)
        ours, launches = convcheck("check", *options, "--", *command, cwd=folder), 0
        while select.select([tally], [], [], 0)[0]:
            launches += len(tally.recv(1))
    return ours, cost_of(command, folder), launches
