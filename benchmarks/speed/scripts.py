"""What a suite of eight short scripts costs, against running them one after another."""

import json
import shutil
import statistics
import sys
from pathlib import Path

from benchmarks.speed.measure import Ratio, Rounds, convcheck, cost_of

_CASES = 8


def rounds(folder: Path, preload: bool) -> Rounds:
    shutil.copy(Path(__file__).with_name("short_script.py"), folder)
    # The cases use fp32, because half precision on a CPU is so slow that it would flatter the ratio.
    cases = [{"name": f"case{at}", "command": f"{{python}} short_script.py {at}"} for at in range(_CASES)]
    suite = {"steps": 40, "reference": {"command": "{python} short_script.py"}, "cases": cases}
    (folder / "scripts.yaml").write_text(json.dumps(suite | {"preload": True}))
    convcheck("baseline", "refresh", "scripts.yaml", "--device", "cpu", cwd=folder)
    (folder / "scripts.yaml").write_text(json.dumps(suite | {"preload": preload}))
    name = f"{_CASES} short scripts {'with' if preload else 'without'} `preload` ÷ running them in turn"
    # The scripts all do the same work, so the plain runs just before and after the suite stand for all of them.
    plain = [cost_of([sys.executable, "short_script.py"], folder).seconds]
    while True:
        ours = convcheck("run", "scripts.yaml", "--device", "cpu", cwd=folder)
        plain.append(cost_of([sys.executable, "short_script.py"], folder).seconds)
        yield [Ratio(name, ours.seconds, _CASES * statistics.mean(plain[-2:]), 0.75)]
