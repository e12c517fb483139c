import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from chosen_experiments import only_experiments

from convcheck.baseline.model import NoBaseline
from convcheck.judge.checks.precision import list_fp32_modules, work_shares
from convcheck.judge.evidence import Evidence
from convcheck.judge.experiments.reruns import ProbeRerun
from convcheck.judge.jobs import Variation
from convcheck.judge.verdict import judge
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.run_plan import TwinId


def test_a_kept_place_trains_as_the_edit_by_hand_does_and_one_that_cannot_be_kept_is_named(repository):
    program = repository / "tests" / "programs" / "kept.py"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert {name: x for name, x in printed["results"].items() if not all(x.values())} == {}
    assert any("`linear` to torch.bfloat16, at" in x and "kept.py:" in x for x in printed["casts"])
    problems = {name: " ".join(x) for name, x in printed["problems"].items()}
    assert "`inner`" in problems["module"]
    assert "mean `head`" in problems["variable"] and "class of `first`" in problems["class"]
    assert f"{len(program.read_text().splitlines())} lines" in problems["past the end"]
    assert "`kept.py`" in problems["file"]
    assert printed["line of plain"].rpartition("-")[2] in problems["line"]
    assert "`Rounds`" in problems["custom kernel"]
    assert "torch.compile" in problems["compiled module"]
    assert "torch.compile" in problems["line that calls compiled code"]
    assert problems["beside compiled code"] == ""


def jobs_of(lab, command, steps=20, **keys):
    case = {"name": "case", "command": command, "precision": "bf16", **keys}
    jobs = lab.jobs(steps=steps, reference={"command": "python coarse.py energy"}, cases=[case])
    return jobs, jobs.suite.cases[0]


@only_experiments(ProbeRerun)
def test_an_accepted_loss_gap_is_listed_and_the_rest_is_judged_with_its_place_kept(lab):
    jobs, case = jobs_of(lab, "python coarse.py energy bf16", accept="precision-loss@2")
    result = judge(jobs, NoBaseline("none"), case)
    assert (result.outcome, [(x.where, x.accepted) for x in result.findings]) == ("passed", [("2", "precision-loss@2")])
    assert result.loss_gap_share > 0.02
    assert "kept `2`" in result.notes_of("rerun")[0]
    assert Path(result.folder).parents[1] == jobs.folder.parent  # the next command would not remove a deeper run


def test_twins_do_not_round_a_module_that_the_case_runs_in_fp32(lab):
    jobs, case = jobs_of(lab, "python coarse.py energy bf16", keep_fp32="2")
    exact = list_fp32_modules(Evidence(jobs.run(case).ranks, None, "bf16"))
    assert exact == ["2"]
    fp32, *twins = (
        jobs.rerun("twin", jobs.suite.reference, Variation(twin=twin)).ranks[0].steps[-1].loss
        for twin in (None, TwinId("bf16", 0, exact=exact), TwinId("bf16", 0))
    )
    assert 0 < abs(twins[0] / fp32 - 1) < 0.02 < 1 < twins[1] / fp32 - 1


FP32_LINES = """\
import sys, torch
torch.manual_seed(0)
class Net(torch.nn.Linear):
    def forward(self, x):
        features = (x @ frequencies).sin()
        return torch.nn.functional.linear(features, self.weight)
net, frequencies = Net(16, 16), torch.nn.Parameter(100 * torch.randn(4, 16))
optimizer = torch.optim.SGD([frequencies, net.weight], 0.01)
for x in torch.randn(9, 64, 4):
    with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in sys.argv):
        y = net(x)
    (y.float() @ frequencies.T).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_twins_do_not_round_a_kept_line_or_an_fp32_matmul_outside_modules(lab):
    (lab.programs / "lines.py").write_text(FP32_LINES)
    jobs, case = jobs_of(lab, "python lines.py bf16", steps=2, keep_fp32="lines.py:5")
    exact = list_fp32_modules(Evidence(jobs.run(case).ranks, None, "bf16"))
    assert exact == ["lines.py:5", "lines.py:12"]
    jobs, case = jobs_of(lab, "python lines.py", steps=2)
    fp32, *twins = (
        jobs.rerun("twin", case, Variation(twin=twin)).ranks[0].steps[-1].gradients
        for twin in (None, TwinId("bf16", 0, exact=[*exact, "lines.py:6"]), TwinId("bf16", 0, exact=exact))
    )
    assert fp32 == twins[0] != twins[1]


def test_twins_do_not_round_a_line_that_the_program_itself_runs_in_fp32(lab):
    """This is what a pasted edit does. The module also multiplies in bf16, so it cannot be spared as a whole."""
    line = "features = (x @ frequencies).sin()"
    (lab.programs / "edited.py").write_text(
        FP32_LINES.replace(line, f'with torch.autocast("cpu", enabled=False): {line}')
    )
    jobs, case = jobs_of(lab, "python edited.py bf16", steps=2)
    assert list_fp32_modules(Evidence(jobs.run(case).ranks, None, "bf16")) == ["edited.py:5", "edited.py:12"]


@only_experiments()
def test_a_place_that_never_runs_is_an_error(lab):
    jobs, case = jobs_of(lab, "python coarse.py energy bf16", steps=2, keep_fp32=["*", "coarse.py:1"])
    result = judge(jobs, NoBaseline("none"), case)
    assert (result.outcome, result.reason.split()[0]) == ("error", "`coarse.py:1`")


@pytest.mark.slow
@only_experiments(ProbeRerun)
def test_a_place_is_kept_on_every_rank_of_a_sharded_model(lab):
    jobs, case = jobs_of(lab, "python sharded.py ranks=2 fsdp bf16", steps=8, keep_fp32="blocks.*.up")
    result = judge(jobs, NoBaseline("none"), case)
    assert (result.outcome, result.findings) == ("passed", [])
    assert [round(work_shares(x.records)["fp32"], 2) for x in jobs.run(case).ranks] == [0.42, 0.42]


def test_a_misspelt_place_is_named_even_if_the_program_stops_before_its_first_update(lab):
    program = "import torch\nnet = torch.nn.ModuleDict({'head': torch.nn.Linear(1, 1)})\n"
    (lab.programs / "stops.py").write_text(f"{program}assert net.head(torch.ones(1)).isnan()")
    assert "Did you mean `head`" in find_run_error(lab.watch("python stops.py", keep_fp32="haed"))


OVERLOADS_EQUALITY = """\
import torch
class Net(torch.nn.Linear):
    __hash__ = object.__hash__
    def __eq__(self, other):
        return self.weight == other.weight
net = torch.nn.Sequential(Net(4, 4), Net(4, 4))
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for x in torch.randn(9, 8, 4):
    net[1](net(x)).square().mean().backward()
    optimizer.step()
"""


def test_a_module_may_overload_equality(lab):
    (lab.programs / "equality.py").write_text(OVERLOADS_EQUALITY)
    jobs, case = jobs_of(lab, "python equality.py", steps=2, precision="fp16", force_amp=True, keep_fp32="1")
    assert find_run_error(jobs.run(case)) is None
    jobs, case = jobs_of(lab, "python equality.py", steps=2)
    twin = TwinId("bf16", 0, exact=["1"], on_grid=True, other_weights=True)
    assert find_run_error(jobs.rerun("twin", case, Variation(twin=twin))) is None
