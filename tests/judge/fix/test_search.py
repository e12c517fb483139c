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


def test_an_overflow_on_one_rank_is_found_in_all_blocks_over_several_launches(lab):
    """The finding blames the wrong layer, and the loss scale is so high that every backward pass would overflow."""
    (lab.programs / "overflows.py").write_text(OVERFLOWS_ON_RANK_1)
    case = {"name": "case", "command": "python overflows.py", "precision": "fp16"}
    jobs = lab.jobs(reference={"command": "x"}, cases=[case])
    search = Search(jobs, jobs.suite.cases[0])
    places = search.find_places([found("non-finite", 1, "blocks.0.small", "Seen.", None)], evidence=None)
    assert [x.place for x in places] == ["blocks.*.large"]
    assert len(search.trials) > 7
