"""Trials in a real run."""

from convcheck.core.findings import found
from convcheck.judge.fix.search import Search

OVERFLOWS_ON_RANK_1 = """\
import atexit, os, torch
from torch import nn
if not (rank := int(os.fork() == 0)):
    atexit.register(os.wait)
torch.distributed.init_process_group("gloo", f"file://{os.environ['CONVCHECK_SCRATCH']}/meet", rank=rank, world_size=2)
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        return self.small(x) + self.large(x.float() + 1e6 * rank).float() / 1e6
model = nn.ModuleDict({"blocks": nn.Sequential(*(Block() for _ in range(10)))})
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 2.0**30)
for x in torch.randn(7, 2, 4):
    with torch.autocast("cpu", torch.float16):
        loss = model.blocks(x.float()).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""
OVERFLOWS_AT_STEP_3 = """\
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def loss_of(sample):
    y = model(torch.ones(4))
    sample = torch.tensor(sample).half()
    noise = sample.log()
    return (y - noise).square().sum()
for sample in [0.5, 0.5, 1e-9] + [0.5] * 50:
    loss_of(sample).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def start_search(lab, program):
    (lab.programs / "overflows.py").write_text(program)
    case = {"name": "case", "command": f"python overflows.py {len(program)}", "precision": "fp16"}
    jobs = lab.jobs(reference={"command": "x"}, cases=[case])
    return Search(jobs, jobs.suite.cases[0])


def test_an_inf_that_only_one_batch_has_is_traced_to_the_line_that_rounds(lab):
    finding = found("non-finite", 3, None, "Seen.", None, source="overflows.py:7")
    places = start_search(lab, OVERFLOWS_AT_STEP_3).find_places([finding], evidence=None)
    assert [x.place for x in places] == ["overflows.py:6"]


def test_an_error_of_convcheck_is_not_counted_as_a_trial(lab):
    breaks = "from convcheck.observe.interventions.trials import Trials\nTrials._begin_trial = None\n"
    search = start_search(lab, OVERFLOWS_AT_STEP_3.replace("for sample in", f"{breaks}for sample in"))
    places = search.find_places([found("non-finite", 2, None, "Seen.", None, source="overflows.py:7")], evidence=None)
    assert ([x.place for x in places], search.trials) == (["overflows.py:7"], [])


def test_an_overflow_on_one_rank_is_found_in_all_blocks_over_several_launches(lab):
    """The finding blames the wrong layer, and the loss scale is so high that every backward pass would overflow."""
    search = start_search(lab, OVERFLOWS_ON_RANK_1)
    places = search.find_places([found("non-finite", 1, "blocks.0.small", "Seen.", None)], evidence=None)
    assert [x.place for x in places] == ["blocks.*.large"]
    assert len(search.trials) > 7
