"""The cost of many short runs, how cost grows with steps and cases, and start-up time."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.measure import Cost, Ratio, convcheck, cost_of


def scripts(folder: Path) -> Iterator[Ratio]:
    shutil.copy(Path(__file__).with_name("short_script.py"), folder)
    # The cases use fp32, because half precision on a CPU is so slow that it would flatter the ratio.
    cases = [{"name": f"case{at}", "command": f"{{python}} short_script.py {at}"} for at in range(8)]
    suite = {"steps": 40, "reference": {"command": "{python} short_script.py"}, "cases": cases}
    (folder / "scripts.yaml").write_text(json.dumps(suite | {"preload": True}))
    convcheck("baseline", "refresh", "scripts.yaml", "--device", "cpu", cwd=folder)
    plain = sum(cost_of([sys.executable, "short_script.py"], folder).seconds for _ in cases)
    for preload in (False, True):
        (folder / "scripts.yaml").write_text(json.dumps(suite | {"preload": preload}))
        ours = convcheck("run", "scripts.yaml", "--device", "cpu", cwd=folder).seconds
        yield Ratio("8 short scripts ÷ one after another" + (", with `preload`" if preload else ""), ours, plain, 0.75)


def growth(folder: Path) -> Iterator[Ratio]:
    def cost(steps: int, count: int) -> Cost:
        cases = [{"name": f"case{at}", "precision": "fp16", "loss_scale": 128 + at} for at in range(count)]
        recipe = {"image_size": 16, "lr": 0.1, "warmup_steps": 4, "decay": "cosine"}
        path = folder / f"steps{steps}.yaml"
        is_new = not path.exists()
        path.write_text(json.dumps({"steps": steps, "recipe": recipe, "cases": cases}))
        if is_new:
            convcheck("baseline", "refresh", path, "--device", "cpu", cwd=folder)
        return convcheck("run", path, "--device", "cpu", cwd=folder)

    base = cost(40, 8)
    for name, grown in (("400 steps ÷ 40", cost(400, 8)), ("80 cases ÷ 8", cost(40, 80))):
        yield Ratio(f"{name}, time", grown.seconds, base.seconds, 11)
        yield Ratio(f"{name}, convcheck's memory", grown.own_mib, base.own_mib, 1.5, "MiB")
        yield Ratio(f"{name}, a worker's memory", grown.largest_child_mib, base.largest_child_mib, 1.5, "MiB")


def start_up(folder: Path) -> Iterator[Ratio]:
    (folder / "bad.yaml").write_text("stepz: 3\n")
    for name, arguments, code in (("`--help`", ["--help"], 0), ("Refusing a bad suite", ["run", "bad.yaml"], 2)):
        seconds = sorted(convcheck(*arguments, cwd=folder, code=code).seconds for _ in range(5))[2]
        yield Ratio(f"{name} ÷ half a second", seconds, 0.5, 1)
