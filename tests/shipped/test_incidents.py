import re

import pytest

import convcheck

pytestmark = pytest.mark.slow
# These cases are slow, and repeat what another case of the same suite shows.
SELECTIONS = {"no_loss_scaling": "not dynamic", "xla_nan": "not one_rank"}
INCIDENTS = [
    ("no_loss_scaling", "unscaled", r"loses .* of its gradient.*\nLoss scales from \S+ to \S+ are safe"),
    ("stale_launch_script", "left_over_fp16", r"(?s)precision is not to blame.*4 of 4 seeds fail"),
    ("noise_layer", "noise_in_fp16_dynamic", r"`log` in noise .* first inf, in fp16"),
    ("set_up_order", "ddp_before_set_up", "The right order is device, optimizer, precision, scheduler, ddp"),
    ("xla_nan", "miscompiled", r"features.0 \(Conv2d\), when compiled alone"),
]


@pytest.mark.parametrize(("suite", "case", "message"), INCIDENTS, ids=[incident[0] for incident in INCIDENTS])
def test_the_incident_is_caught_and_its_fixed_case_passes(suite, case, message, tmp_path):
    results = convcheck.run(
        f"incidents/{suite}",
        k=SELECTIONS.get(suite),
        device="cpu",
        out=tmp_path,
        strict=True,
    )
    assert [(x.name, x.findings, x.reason) for x in results.cases if x.outcome != "passed"] == []
    assert any(not x.expect for x in results.cases)
    assert [(x.name, x.warnings) for x in results.cases if x.warnings and not x.expect] == []
    incident = next(x for x in results.cases if x.name == case)
    assert re.search(message, incident.findings[0].message), incident.findings[0]
