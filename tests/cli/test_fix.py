import shlex

import pytest
from chosen_experiments import only_experiments

from convcheck.judge.experiments.reference import Replay
from convcheck.judge.experiments.reruns import ProbeRerun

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
    assert "Trial 2" in done.stdout and "angles = (x + 200).float()" in done.stdout
    assert (tmp_path / "train.py").read_text() == TWO_FAULTS


@only_experiments(Replay)
def test_an_underflow_in_a_suite_is_fixed_by_a_loss_scale(cli, project):
    suite = project({"low": {"command": "python mlp.py fp16 scale=0.001", "precision": "fp16"}, "other": "false"})
    done = cli("fix", suite, "-k", "low")
    (result,) = cli.results().values()
    assert (done.returncode, result["keep_fp32"]) == (0, []), done.stdout
    assert (
        result["fix"]["findings"][0]["cause"] == "gradient-underflow" and "init_scale" in result["fix"]["settings"][0]
    )


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["smoke", "--steps", 5], "--steps"), (["-k", "a", "--", "python", "a.py"], "-k"), (["lost.yaml"], "lost.yaml")],
)
def test_options_of_the_other_form_and_missing_suites_are_refused(cli, arguments, named):
    done = cli("fix", *arguments)
    assert done.returncode == 2 and named in done.stdout
