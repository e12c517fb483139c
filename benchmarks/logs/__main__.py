"""`python -m benchmarks.logs [--first-seed N] [--keep DIR]`. Exits 1 if the false alarm rate reaches 1%."""

import argparse
import random
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.detection.scoring import PEERS
from benchmarks.harness import table
from benchmarks.logs.training import FAULTS, HEALTHY, TASKS, train
from convcheck.logs import readers, verdict
from convcheck.logs.curves import Choice, extract_log

SEEDS = {"fp32": 20, "bf16": 8, **dict.fromkeys(FAULTS, 3)}
DRAWS = 5
"""How many random sets of references with other seeds each run is compared with."""


def _peers(ours: np.ndarray, theirs: np.ndarray) -> dict[str, bool]:
    return {name: not passes(ours, theirs) for name, passes in PEERS.items() if name != "Exact match"}


def _trials(logs: dict, task: str, variant: str, seed: int):
    """Yield the name of each choice of references for one run, and whether each rule then flags the run."""
    others = [key for key in logs if key[:2] == (task, "fp32") and key[2] != seed]
    draw = random.Random(f"{task}{variant}{seed}")
    settings = [("No reference", [])]
    settings += [("One, of the same seed", [(task, "fp32", seed)])] if variant != "fp32" else []
    for name, count in (("One, of another seed", 1), ("Three, of other seeds", 3), ("Eight, of other seeds", 8)):
        settings += [(name, draw.sample(others, count)) for _ in range(DRAWS)]
    log = logs[task, variant, seed]
    for name, keys in settings:
        result, _ = verdict.judge(log, [verdict.Reference(logs[key], frozenset()) for key in keys])
        flags = {"convcheck": result.outcome != "passed"}
        yield name, flags | (_peers(log.loss.values, logs[keys[0]].loss.values) if len(keys) == 1 else {})


def _report(logs: dict) -> bool:
    flagged, runs = defaultdict(Counter), defaultdict(Counter)
    with np.errstate(all="ignore"):
        for task, variant, seed in logs:
            for setting, flags in _trials(logs, task, variant, seed):
                for rule, is_flagged in flags.items():
                    for group in ("healthy",) if variant in HEALTHY else ("faulty", variant):
                        flagged[setting, rule][group] += int(is_flagged)
                        runs[setting, rule][group] += 1

    def rate(key: tuple[str, str], group: str) -> str:
        return f"{flagged[key][group]} of {runs[key][group]} ({flagged[key][group] / runs[key][group]:.1%})"

    totals = [(*key, rate(key, "faulty"), rate(key, "healthy")) for key in runs]
    print(table(("References", "Rule", "Caught", "False alarms"), totals), end="\n\n")
    ours = [key for key in runs if key[1] == "convcheck"]
    faults = [(words, *(f"{flagged[key][x] / runs[key][x]:.0%}" for key in ours)) for x, words in FAULTS.items()]
    print(table(("Fault", *(setting for setting, _ in ours)), faults))
    return all(flagged[key]["healthy"] < 0.01 * runs[key]["healthy"] for key in ours)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.logs")
    parser.add_argument("--first-seed", type=int, default=100, help="the rules were tuned on seeds from 0")
    parser.add_argument("--keep", type=Path, help="a folder for the logs; those that it has are not trained again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        keys = [(x, y, options.first_seed + at) for x in TASKS for y, count in SEEDS.items() for at in range(count)]
        paths = {key: folder / f"{'-'.join(map(str, key))}.csv" for key in keys}
        with ProcessPoolExecutor() as pool:
            for future in [pool.submit(train, *key, path) for key, path in paths.items() if not path.exists()]:
                future.result()
        logs = {key: extract_log(path.name, readers.read(path, None, [])[0], Choice()) for key, path in paths.items()}
    return int(not _report(logs))


if __name__ == "__main__":
    sys.exit(main())
