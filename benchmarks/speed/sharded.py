"""Sharded cases against their bare commands."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.measure import Ratio, convcheck, cost_of

_LAYOUTS = {"fsdp": "FSDP2", "tp": "Tensor-parallel"}
_LAUNCHER = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]


def ratios(folder: Path) -> Iterator[Ratio]:
    shutil.copy(Path(__file__).with_name("sharded_script.py"), folder)
    # In fp32, since plain half precision on a CPU is so slow that it would flatter the ratio.
    commands = {name: [*_LAUNCHER, "sharded_script.py", name] for name in _LAYOUTS}
    cases = [{"name": name, "command": command} for name, command in commands.items()]
    reference = {"command": "{python} sharded_script.py alone"}
    (folder / "suite.yaml").write_text(
        json.dumps({"steps": 40, "preload": True, "reference": reference, "cases": cases})
    )
    convcheck("baseline", "refresh", "suite.yaml", "--device", "cpu", cwd=folder)
    for name, title in _LAYOUTS.items():
        bare = cost_of(commands[name], folder).seconds
        convcheck("run", "suite.yaml", "-k", name, "--device", "cpu", "--threads", 1, "--out", name, cwd=folder)
        (case,) = json.loads((folder / name / "results.json").read_text())["suites"][0]["cases"]
        yield Ratio(f"{title} case with its reruns ÷ its bare command", case["seconds"], bare, 1.5)
