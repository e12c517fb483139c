import re
from dataclasses import replace

import pytest

from convcheck.judge.jobs import Jobs

pytestmark = pytest.mark.slow
# These cases are slow, and repeat what another case of the same suite shows.
SELECTIONS = {
    "no_loss_scaling": "not dynamic",
    "stale_launch_script": "fp16",
    "noise_layer": "not 128",
    "xla_nan": "one_rank",  # test_xla_suites.py has XLA on two ranks
}
# The other suites' fixed cases have the same arithmetic as a case that is shadowed in rn50_short, init_order or smoke.
SHADOWED = {"noise_layer": ["noise_in_fp32"], "xla_nan": ["sound_one_rank"]}
INCIDENTS = [
    ("no_loss_scaling", "unscaled", r"loses .* of its gradient.*\nLoss scales from \S+ to \S+ are safe"),
    ("stale_launch_script", "left_over_fp16", r"(?s)precision is not to blame.*4 of 4 seeds fail"),
    ("noise_layer", "noise_in_fp16_dynamic", r"`log` in noise .* first inf, in fp16"),
    ("set_up_order", "ddp_before_set_up", "The right order is device, optimizer, precision, scheduler, ddp"),
    ("xla_nan", "miscompiled_one_rank", r"features.0 \(Conv2d\), when compiled alone"),
]


@pytest.fixture(autouse=True)
def _no_probes_at_the_last_step(monkeypatch):
    """No incident needs them, and in ResNet-50 they cost more than the training."""

    def run_plan(*arguments, plan=Jobs._run_plan):
        planned = plan(*arguments)
        return replace(planned, probes=replace(planned.probes, steps=planned.probes.steps[:1]))

    monkeypatch.setattr(Jobs, "_run_plan", run_plan)


@pytest.mark.parametrize(("suite", "case", "message"), INCIDENTS, ids=[incident[0] for incident in INCIDENTS])
def test_the_incident_is_caught_and_its_fixed_case_passes(suite, case, message, passing_cases):
    cases = passing_cases(f"incidents/{suite}", SHADOWED.get(suite, []), k=SELECTIONS.get(suite))
    assert any(not x.expect for x in cases)
    incident = next(x for x in cases if x.name == case)
    assert re.search(message, incident.findings[0].message), incident.findings[0]
