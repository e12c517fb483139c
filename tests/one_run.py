"""Runs the checks on a single real run. That costs a fraction of a whole verdict, which makes several reruns."""

from convcheck.core.formats import band_format
from convcheck.judge.investigation import Investigation


def diagnose_one_run(lab, command, reference, suite=None, **keys):
    """Return the `Diagnosis`. `suite` and `keys` are extra keys of the suite and of the case."""
    precision = next((word for word in command.split() if word in ("fp16", "bf16")), "fp32")
    case = {"name": "case", "command": command, "precision": precision, **keys}
    baseline = lab.baseline(reference, [band_format(case["precision"])], **suite or {})
    jobs = lab.jobs(reference={"command": reference}, cases=[case], **suite or {})
    (case,) = jobs.suite.cases
    return Investigation(jobs, baseline, case, jobs.run(case).ranks).diagnosis
