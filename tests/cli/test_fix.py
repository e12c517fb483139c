import json
import shlex
import shutil

import pytest
from chosen_experiments import only_experiments

from convcheck.judge.experiments.reference import Replay
from convcheck.judge.experiments.reruns import NonFiniteOrigin, ProbeRerun
from convcheck.trace.run_plan import ProbePlan, RunPlan

TWO_FAULTS = """\
import torch
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
torch.nn.init.constant_(net[2].bias, 4100.0)
optimizer = torch.optim.Adam(net.parameters(), 1e-2)
for x in torch.randn(8, 256, 32):
    with torch.autocast("cpu", torch.bfloat16):
        angles = (x + 200).bfloat16()
        loss = (net(angles.sin()).float() - 4100 - x[:, :1].sin()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@only_experiments(ProbeRerun)
def test_the_command_that_check_ends_with_mends_a_line_and_a_layer(cli, tmp_path, forked):
    (tmp_path / "train.py").write_text(TWO_FAULTS)
    command = shlex.split(cli("check", "--", "python", "train.py").stdout.splitlines()[-1])
    done = cli(*command[1:])
    result = cli.results()["bf16"]
    assert (command[1], done.returncode, result["keep_fp32"]) == ("fix", 0, ["train.py:8", "2"]), done.stdout
    assert "Trial 2" in done.stdout and "Replace train.py:8 with:" in done.stdout
    assert (tmp_path / "train.py").read_text() == TWO_FAULTS


HALF_WEIGHTS = """\
import torch
torch.manual_seed(0)
net = torch.nn.Linear(16, 4).bfloat16()
optimizer = torch.optim.SGD(net.parameters(), 1e-3)
for x in torch.randn(8, 64, 16):
    y = net(x.to(torch.bfloat16))
    torch.nn.functional.cross_entropy(y.float(), x[:, :4].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@only_experiments(ProbeRerun)
def test_the_remedy_for_half_precision_weights_names_the_casts(cli, tmp_path, forked):
    (tmp_path / "train.py").write_text(HALF_WEIGHTS)
    done = cli("fix", "--", "python", "train.py")
    result = cli.results()["bf16"]
    assert (done.returncode, result["force_amp"], result["keep_fp32"]) == (0, False, []), done.stdout
    assert [x["place"] for x in result["fix"]["casts"]] == ["train.py:3", "train.py:6"]
    timed = [RunPlan.load(x.parent).probes for x in tmp_path.glob("**/timing-*/watch.json")]
    assert len(result["fix"]["step_seconds"]) == 2 and timed == [ProbePlan()] * 2


@only_experiments(Replay)
def test_an_underflow_in_a_suite_is_fixed_by_a_loss_scale(cli, project):
    suite = project({"low": {"command": "python mlp.py fp16 scale=0.001", "precision": "fp16"}, "other": "false"})
    done = cli("fix", suite, "-k", "low")
    (result,) = cli.results().values()
    assert (done.returncode, result["keep_fp32"]) == (0, []), done.stdout
    assert (
        result["fix"]["findings"][0]["cause"] == "gradient-underflow" and "init_scale" in result["fix"]["settings"][0]
    )


@only_experiments(ProbeRerun)
def test_an_fp32_program_gets_the_place_that_makes_a_format_safe(cli, tmp_path, repository, forked):
    shutil.copy(repository / "tests" / "programs" / "coarse.py", tmp_path)
    done = cli("fix", "--precision", "bf16", "--steps", 20, "--", "python", "coarse.py", "energy")
    (result,) = cli.results().values()
    assert (done.returncode, result["force_amp"], result["keep_fp32"]) == (0, True, ["2"]), done.stdout


WIDE_RANGE = """\
from torch import nn
class Times(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
    def forward(self, x):
        return x * self.factor
def build():
    layers = nn.Linear(768, 32), Times(1e6), nn.Linear(32, 32), Times(1e-6), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(nn.Flatten(), *layers)
"""


@pytest.mark.slow
@only_experiments(ProbeRerun, NonFiniteOrigin)
@pytest.mark.usefixtures("fewer_twins")
def test_the_built_in_trainer_gets_a_place_and_a_setting(cli, tmp_path):
    (tmp_path / "wide_range.py").write_text(WIDE_RANGE)
    case = {"name": "half", "precision": "fp16", "level": "O1", "initial_scale": 256}
    recipe = {"model": "wide_range:build", "image_size": 16, "lr": 0.001}
    suite = {
        "steps": 8,
        "must_learn": False,
        "recipe": recipe,
        "cases": [case, {"name": "O3", "precision": "bf16", "level": "O3"}],
    }
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    done = cli("fix", "suite.yaml", "--fresh-baseline")
    results = cli.results()
    assert (done.returncode, sorted(results["half"]["keep_fp32"])) == (0, ["3", "wide_range.py:7"]), done.stdout
    assert "`level: O1`" in results["O3"]["fix"]["settings"][0]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["smoke", "--steps", 5], "--steps"), (["-k", "a", "--", "python", "a.py"], "-k"), (["lost.yaml"], "lost.yaml")],
)
def test_options_of_the_other_form_and_missing_suites_are_refused(cli, arguments, named):
    done = cli("fix", *arguments)
    assert done.returncode == 2 and named in done.stdout
