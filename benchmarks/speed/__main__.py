"""Run this on an idle machine. Each figure is the median of its rounds. Exits 1 if a target is missed."""

import argparse
import compileall
import itertools
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import convcheck
from benchmarks.speed import first_verdict, guard, logs, memory, resnet, scripts, watch
from benchmarks.speed.measure import Ratio, Rounds

PARTS: dict[str, Callable[[Path], Rounds]] = {
    "quick-short": partial(first_verdict.quick, first_verdict.SHORT),
    "quick-lora": partial(first_verdict.quick, first_verdict.LORA),
    "check-short": partial(first_verdict.whole, first_verdict.SHORT),
    "check-lora": partial(first_verdict.whole, first_verdict.LORA),
    "scripts": partial(scripts.rounds, preload=False),
    "resnet": resnet.suite,
    "watch": watch.rounds,
}
FURTHER_PARTS: dict[str, Callable[[Path], Rounds]] = {
    "preload": partial(scripts.rounds, preload=True),
    "refresh": resnet.refresh,
    "memory": memory.rounds,
    "guard": guard.rounds,
    "logs": logs.rounds,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    names = f"the default is {', '.join(PARTS)}; there are also {', '.join(FURTHER_PARTS)}"
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS), help=names)
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="the default is 3")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS | FURTHER_PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def report(rounds: tuple[Ratio, ...]) -> bool:
    """Print one figure's row, and return whether it meets its target."""
    median = sorted(rounds, key=lambda ratio: ratio.value)[len(rounds) // 2]
    is_met = median.value <= median.target
    measured = f"{median.ours:.4g} ÷ {median.theirs:.4g} {median.unit}"
    each = ", ".join(f"{x.value:.3f}" for x in rounds)
    verdict = f"≤ {median.target:g}, {'met' if is_met else 'missed'}"
    print(f"| {median.name} | {median.value:.3f} | {measured} | {each} | {verdict} |", flush=True)
    return is_met


def main() -> int:
    options = parse()
    # Compile the package as pip would. Under PYTHONDONTWRITEBYTECODE, each process would otherwise compile it again.
    compileall.compile_dir(Path(convcheck.__file__).parent, quiet=2)
    print("| Ratio | Median | Measured | Each round | Target |\n|---|---|---|---|---|")
    met = []
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            rounds = itertools.islice((PARTS | FURTHER_PARTS)[part](Path(folder)), options.rounds)
            met += [report(figure) for figure in zip(*rounds, strict=True)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
