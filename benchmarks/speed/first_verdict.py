"""What `convcheck check` costs, against one plain run of the same steps."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.measure import ROUNDS, Ratio, convcheck, cost_of, median

_HERE = Path(__file__).parent
# The plain runs use fp32, because half precision on a CPU is so slow that it would flatter the ratio.
_PROGRAMS = {
    "a short script": (_HERE / "short_script.py", [], 40, 5),
    "8 steps of LoRA on distilgpt2": (_HERE / "lora_script.py", ["out"], 8, 8),
    "48 steps of LoRA on MiniLM": (_HERE.parent / "adapter" / "train.py", ["out"], 48, 8),
}


def ratios(folder: Path) -> Iterator[Ratio]:
    for name, (script, arguments, steps, target) in _PROGRAMS.items():
        shutil.copy(script, folder)
        command = [sys.executable, script.name, *arguments]
        check = ["check", "--device", "cpu", "--precision", "bf16", "--steps", steps]
        cost_of(command, folder)  # a warm-up, which may download a model
        quick, whole = [], []
        for _ in range(ROUNDS):
            plain = cost_of(command, folder)
            ours = convcheck(*check, "--quick", "--", *command, cwd=folder)
            quick.append(Ratio(f"`check --quick` ÷ a plain run, {name}", ours.seconds, plain.seconds, 3))
            ours = convcheck(*check, "--", *command, cwd=folder)
            whole.append(Ratio(f"`check` ÷ a plain run, in CPU time, {name}", ours.cpu, plain.cpu, target))
        yield from (median(quick), median(whole))
