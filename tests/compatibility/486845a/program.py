"""A nightly job, as one would have written it against this release's API."""

import convcheck

results = convcheck.run("suite.yaml", k="fp16 or halved", device="cpu", jobs=1, out="nightly", strict=True)
assert isinstance(results, convcheck.Results)
for suite in results.suites:
    for case in suite.cases:
        print(suite.name, case.name, case.outcome, case.cause, case.ran_as, bool(case.skipped_steps))
        for finding in case.failures[:1]:
            assert finding == convcheck.Finding(**vars(finding))
            print(finding.cause, finding.step, finding.severity, finding.message.splitlines()[0])
print(results.count("passed"), results.passed, int(results.exit_code))
try:
    convcheck.run("absent.yaml", out="other")
except convcheck.ConvcheckError:
    print("refused")
