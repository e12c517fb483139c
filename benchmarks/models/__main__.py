"""python -m benchmarks.models: prints the table, and exits 1 if a healthy run fails or cannot be judged."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.models import report
from benchmarks.models.catalogue import MODELS, Model, obstacle
from benchmarks.models.suites import write_suites
from convcheck import CaseResult
from convcheck.suite.selection import load_suites, select


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    harness.add_options(parser)
    return parser.parse_args()


def benchmark(options: argparse.Namespace, out: Path) -> int:
    models = {model.name: model for model in MODELS}
    paths = write_suites(out / "suites", options.device)
    selection = select(load_suites(tuple(paths.values())), options.k)
    if not selection:
        print("No case matches.", file=sys.stderr)
        return 2

    runnable = []
    verdicts: list[tuple[Model, CaseResult]] = []
    for suite, cases in selection:
        model = models[suite.name]
        if reason := obstacle(model):
            verdicts += [(model, CaseResult(x.name, "skipped", reason=reason, precision=x.precision)) for x in cases]
        else:
            runnable.append(paths[model.name])

    provenance = harness.machine()
    if runnable:
        results = harness.run(runnable, options, out)
        verdicts += [(models[suite.name], case) for suite in results.suites for case in suite.cases]
        provenance += f" On {results.device}. {len(results.cases)} cases in {results.seconds:.0f} s."
    verdicts.sort(key=lambda verdict: (MODELS.index(verdict[0]), verdict[1].name))
    text = report.markdown(verdicts, provenance)
    harness.publish(text, out / "models.md")

    outcomes = {case.outcome for _, case in verdicts}
    if outcomes & {"failed", "error"}:
        return 1
    return 0 if "passed" in outcomes else 2  # running nothing is not success


if __name__ == "__main__":
    sys.exit(harness.main(benchmark, parse()))
