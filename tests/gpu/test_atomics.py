"""A program whose operators have no deterministic CUDA kernel runs and gets a verdict."""

import pytest
from chosen_experiments import only_experiments

from convcheck.judge.experiments.reruns import RequestedRepeat
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.events import NONDETERMINISTIC

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_in")]
SEGMENTATION = """
import sys, warnings, torch
from torch import nn

warnings.simplefilter("error" if "no_warnings" in sys.argv else "ignore")
if "strict" in sys.argv:
    torch.use_deterministic_algorithms(True)
layers = nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(4), nn.Upsample(8, mode="bicubic"), nn.Conv2d(8, 3, 1)
model = nn.Sequential(*layers).cuda()
optimizer = torch.optim.Adam(model.parameters(), 0.03)
while True:
    x = (torch.randn(8, 3, 1, 1) + 0.1 * torch.randn(8, 3, 8, 8)).cuda()
    with torch.autocast("cuda", torch.bfloat16, enabled="bf16" in sys.argv):
        loss = nn.functional.cross_entropy(model(x), x.argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.fixture
def program(cuda_lab):
    (cuda_lab.programs / "segmentation.py").write_text(SEGMENTATION)
    return "python segmentation.py"


def test_the_stand_in_raises_if_the_program_itself_demands_determinism(cuda_lab, program):
    error = find_run_error(cuda_lab.watch(f"{program} strict", 2))
    assert "nll_loss2d_forward_out_cuda_template does not have a deterministic implementation" in error


def test_the_operators_are_named_whatever_the_program_does_with_warnings(cuda_lab, program):
    run = cuda_lab.watch(f"{program} no_warnings", 2)
    kernels = "adaptive_avg_pool2d_backward_cuda", "nll_loss2d_forward_out_cuda_template", "upsample_bicubic2d_backward"
    assert find_run_error(run) is None
    assert all(x in run.ranks[0].notes[NONDETERMINISTIC] for x in kernels)


@only_experiments(RequestedRepeat)
@pytest.mark.usefixtures("fewer_twins")
def test_a_segmentation_model_passes_unless_it_must_repeat(cuda_lab, program):
    result = cuda_lab.judge(f"{program} bf16", program, {"steps": 8, "must_learn": False})
    assert (result.outcome, result.warnings) == ("passed", [])
    operators, noise, cost = result.notes_of("noise")
    assert ("nll_loss2d" in operators, "less than 0.01%" in noise, "less than 1%" in cost) == (True, True, True)
    strict = cuda_lab.judge(f"{program} bf16", program, {"steps": 8, "must_learn": False}, repeat=True)
    assert (strict.cause, "nll_loss2d" in strict.findings[0].remedy) == ("nondeterministic", True)


def test_attention_runs_if_the_program_allows_only_a_kernel_that_is_not_deterministic(cuda_lab):
    only_cudnn = "torch.backends.cuda.enable_math_sdp(False), torch.backends.cuda.enable_mem_efficient_sdp(False)"
    run = cuda_lab.watch(f"python on_cuda.py bf16 masked at=1 'do={only_cudnn}'", 2)
    assert (find_run_error(run), run.ranks[0].notes["attention"]) == (None, "cuDNN")
