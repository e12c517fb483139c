"""`python -m benchmarks.speed [PART...]`, on an idle machine. Exits 1 if a target is missed."""

import argparse
import compileall
import sys
import tempfile
from pathlib import Path

import convcheck
from benchmarks.speed import first_verdict, guard, logs, memory, resnet, sharded, small

PARTS = {
    "check": first_verdict.ratios,
    "memory": memory.ratios,
    "refresh": resnet.refresh,
    "watching": resnet.watching,
    "resnet": resnet.ratios,
    "scripts": small.scripts,
    "growth": small.growth,
    "start-up": small.start_up,
    "sharded": sharded.ratios,
    "guard": guard.ratios,
    "logs": logs.ratios,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; the default is all")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    # Compile the package as pip would. Under PYTHONDONTWRITEBYTECODE, each process would otherwise compile it again.
    compileall.compile_dir(Path(convcheck.__file__).parent, quiet=2)
    print("| Ratio | Measured | Value | Target | |\n|---|---|---|---|---|")
    missed = False
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            for x in PARTS[part](Path(folder)):
                missed |= x.value > x.target
                verdict = "met" if x.value <= x.target else "missed"
                measured = f"{x.ours:.4g} ÷ {x.theirs:.4g} {x.unit}"
                print(f"| {x.name} | {measured} | {x.value:.2f} | ≤ {x.target:g} | {verdict} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
