"""`convcheck fix` on CUDA, where autocast has other lists and backward runs on a thread of its own."""

import pytest
from chosen_experiments import only_experiments

from convcheck.baseline.model import NoBaseline
from convcheck.judge.experiments.reruns import NonFiniteOrigin, ProbeRerun
from convcheck.judge.fix.remedy import fix_case
from convcheck.judge.verdict import judge
from convcheck.report.fix import describe_fix

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("gpu")]

PROGRAM = """\
import sys, torch
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
precision, offset = sys.argv[1], float(sys.argv[2])
net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).cuda()
torch.nn.init.constant_(net[2].bias, offset)
optimizer = torch.optim.Adam(net.parameters(), 1e-2)
scaler = torch.amp.GradScaler("cuda", 256.0, enabled=precision == "fp16")
for x in torch.randn(60, 256, 32).cuda():
    with torch.autocast("cuda", torch.float16 if precision == "fp16" else torch.bfloat16):
        y = checkpoint(net, x, use_reentrant=False)
    scaler.scale((y.float() - offset - x[:, :1].sin()).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""


@only_experiments(ProbeRerun, NonFiniteOrigin)
@pytest.mark.parametrize(
    ("precision", "offset", "cause"), [("bf16", 4100, "precision-loss"), ("fp16", 7e4, "non-finite")]
)
def test_a_checkpointed_layer_is_found_and_kept(cuda_lab, precision, offset, cause):
    (cuda_lab.programs / "offset.py").write_text(PROGRAM)
    case = {"name": "case", "command": f"python offset.py {precision} {offset}", "precision": precision}
    jobs = cuda_lab.jobs(steps=8, reference={"command": "x"}, cases=[case])
    result = fix_case(jobs, jobs.suite.cases[0], lambda jobs, case: judge(jobs, NoBaseline("none"), case))
    assert (result.fix.outcome, result.fix.findings[0].cause, result.keep_fp32) == ("proven", cause, ["2"])
    assert 'torch.autocast("cuda", enabled=False)' in "".join(describe_fix(result))
