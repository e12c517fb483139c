"""Two ranks that draw the same noise. One run draws in many ways, and each source line is judged alone."""

from dataclasses import replace

import pytest
import torch

from convcheck.judge.checks.lints import collect_lints
from convcheck.judge.jobs import Variation
from convcheck.observe.probes import random_draws
from convcheck.trace.events import Draws, Unprobed
from convcheck.trace.run_plan import ProbePlan, RunPlan

DUPLICATED = {
    "normal noise": "x = x + torch.randn_like(x)",
    "masking": "x = x * (torch.rand(x.shape) > 0.3)",
    "Bernoulli masking": "x = x * torch.bernoulli(torch.full_like(x, 0.7))",
    "timesteps": "timesteps = torch.randint(1000, (16,))",
}
HARMLESS = {
    "hand-written dropout": "x = drop_path(x)",
    "drawn whole and split": "x = x + torch.randn(32, 8)[rank::2]",
    "indices into the rank's own shard": "y = labels[torch.randint(64, (16,)) + 64 * rank]",
    "a scalar": "x = x * torch.rand(1)",
    "noise on weights": "for p in net.parameters(): p.data += 0.001 * torch.randn_like(p)",
}


@pytest.fixture(scope="module")
def ranks(flawed):
    draws = "\n".join([*DUPLICATED.values(), *HARMLESS.values(), "net.zero_grad()"])
    setup = "net.insert(1, nn.Dropout()); samples = Augmented(points, labels)"
    return flawed.ranks(
        steps=4, ranks=2, half="torch.bfloat16", setup=setup, clear=draws, forward="model(x, timesteps)"
    )


def lints_for(ranks, keep):
    """Judges the run as if only the source lines that `keep` accepts had drawn anything."""

    def filtered(event):
        return replace(event, draws=[x for x in event.draws if keep(x.source)])

    traces = [replace(trace, probes=list(map(filtered, trace.probed(Draws)))) for trace in ranks]
    return [(x.cause, x.step, x.source) for x in collect_lints(traces)]


@pytest.fixture(scope="module")
def duplicated_lines(flawed):
    return [*(f"clear.py:{number}" for number in range(1, len(DUPLICATED) + 1)), flawed.line_of("torch.randn(8)")]


def test_noise_on_the_batch_is_reported_with_its_line(ranks, duplicated_lines):
    for line in duplicated_lines:
        assert lints_for(ranks, line.__eq__) == [("duplicate-noise", 2, line)]


def test_other_draws_are_not_reported(ranks, duplicated_lines):
    assert lints_for(ranks, lambda line: line not in duplicated_lines) == []


def test_the_probe_records_nothing_after_it_gives_up(monkeypatch):
    monkeypatch.setattr(random_draws, "rank_and_world", lambda: (0, 2))
    events = []
    probe = random_draws.RankNoiseProbe(RunPlan(4, probes=ProbePlan([1, 4])), events.append)
    probe.step_ends(1)
    probe.give_up(2, "a reason")
    for step in (2, 3):
        torch.randn(8)
        probe.step_ends(step)
    assert [type(x) for x in events] == [Unprobed]


@pytest.mark.slow
@pytest.mark.parametrize(
    "lines",
    [
        {"setup": "torch.manual_seed(rank)", "forward": "model(x + torch.randn_like(x))"},
        {"clear": "net.zero_grad(); validate(held_out)"},
    ],
    ids=["seeded by rank", "noise in validation"],
)
def test_different_seeds_and_noise_in_evaluation_are_not_reported(flawed, lines):
    assert flawed.lints(steps=4, ranks=2, **lines) == []


@pytest.mark.slow
def test_draws_in_compiled_code_are_judged_in_an_eager_rerun(lab, flawed):
    setup = "masked = torch.compile(drop_path, backend='aot_eager')\n"
    setup += "noised = torch.compile(lambda x: x + torch.randn_like(x), backend='aot_eager')"
    command = flawed.command(ranks=2, setup=setup, forward="model(noised(masked(x)))")
    jobs = lab.jobs(steps=4, reference={"command": command})
    compiled, eager = jobs.reference().ranks, jobs.rerun("probe", jobs.suite.reference, Variation(eager=True)).ranks
    assert {x.rerun for x in compiled[0].probed(Unprobed) if x.probe == "noise"} == {True}
    assert collect_lints(compiled) == []
    assert [x.source for x in collect_lints(compiled, eager)] == ["setup.py:2"]
    assert lints_for(eager, "setup.py:2".__ne__) == []
