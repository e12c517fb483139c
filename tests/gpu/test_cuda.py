"""Tests of the CUDA path. They run on a GPU if there is one, and otherwise on the stand-in."""

import json
import re
import subprocess
import sys

import pytest
from chosen_experiments import only_experiments

import convcheck
from convcheck.judge.checks.reproducibility import first_difference
from convcheck.judge.experiments.reference import Replay
from convcheck.judge.experiments.reruns import NonFiniteOrigin, ProbeRerun
from convcheck.report import text
from convcheck.runner.run_errors import find_run_error

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("gpu")]
PROGRAM = "python on_cuda.py"
SHORT = {"steps": 6, "must_learn": False}


# Importing torch does not initialise CUDA, so each piece of code can still do that in its own fork.
RUN_EACH_IN_A_FORK = """
import json, os, sys, torch
for line in sys.stdin:
    if not os.fork():
        exec(json.loads(line), {"__name__": "__main__"})
        sys.stdout.flush()
        os._exit(0)
    print("exit code", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(scope="module")
def python(gpu):
    """Yield a function that runs code in a new, unobserved process, and returns the words that it prints."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RUN_EACH_IN_A_FORK], **pipes) as server:

        def run(code):
            print(json.dumps(code), file=server.stdin, flush=True)
            words = []
            while (line := server.stdout.readline()) and not line.startswith("exit code"):
                words += line.split()
            assert line == "exit code 0\n"
            return words

        yield run


@pytest.fixture
def judge(cuda_lab, fewer_twins):
    """Recording a baseline repeats the reference without probes, so it also checks that they change no bit on a GPU."""
    baseline = cuda_lab.baseline(PROGRAM, ["fp16"], **SHORT)  # the faults in bf16 are found without twins
    return lambda words, **case: cuda_lab.judge(f"{PROGRAM} {words}", PROGRAM, SHORT, baseline, **case)


def test_smoke_passes_against_its_baseline_from_a_cpu_and_the_reports_name_the_gpu(tmp_path):
    results = convcheck.run("smoke", k="O2 and 128", device="cuda", strict=True, out=tmp_path)
    assert [(x.outcome, x.failures, x.reason) for x in results.cases] == [("passed", [], None)]
    facts = results.cases[0].environment
    named = f"GPU: {facts['gpu']}, driver {facts['driver']}, CUDA {facts['cuda']}, cuDNN {facts['cudnn']}."
    assert re.fullmatch(r"[\d.]+", facts["driver"])
    for report in ("junit.xml", "summary.md", "report.html"):
        assert named in (tmp_path / report).read_text(), report


@only_experiments(Replay)
def test_smoke_passes_under_autocast_and_with_overflows(tmp_path):
    results = convcheck.run("smoke", k="bf16 or overflow", device="cuda", out=tmp_path)
    assert [(x.outcome, bool(x.skipped_steps)) for x in results.cases] == [("passed", False), ("passed", True)]


def test_a_cuda_script_passes_and_every_probe_runs(judge):
    result = judge("fp16")
    assert (result.outcome, result.failures) == ("passed", []), result.reason
    with_dropout = "aten._cudnn_rnn, aten._scaled_dot_product_efficient_attention, aten.native_dropout"
    assert [x.check for x in result.not_checked] == ["no-progress", f"loss-gap before {with_dropout}"]
    assert result.ran_as == "100% fp16"
    remarks = " ".join(text.describe_background(result))
    for topic in ("kernel: memory-efficient", "benchmark mode", "loss scales up to", "Attention with dropout"):
        assert topic in remarks


def test_attention_dropout_in_a_kernel_that_fp32_lacks_is_not_comparable(judge):
    result = judge("fp16 flash_only")
    assert result.outcome == "error", result.findings
    assert re.search("dropout in the flash kernel .* reference .* memory-efficient kernel", result.reason)


@only_experiments()
def test_a_program_that_allows_only_flash_attention_can_be_forced_into_fp32(cuda_lab):
    jobs = cuda_lab.jobs(steps=2, reference={"command": f"{PROGRAM} fp16 flash_only", "force_fp32": True})
    (trace,) = jobs.reference().ranks
    assert (len(trace.steps), trace.notes["attention_dropout"]) == (2, "memory-efficient")


@only_experiments()
def test_an_rnn_under_bf16_autocast_warns_that_it_runs_in_fp16(judge):
    result = judge("bf16")
    assert (result.outcome, [x.cause for x in result.warnings]) == ("passed", ["precision-not-applied"]), result.reason
    assert "Autocast runs cuDNN's RNNs in fp16" in result.warnings[0].seen


MASKS = """
import torch
from torch.nn import functional
from convcheck.observe.numerics.kernels import Kernels

def drawn(operator, inputs):
    torch.manual_seed(0)
    return str((operator(inputs) == 0).tolist()), torch.rand((), device="cuda").item()

def dropouts(dtype):
    def ones(*shape):
        return torch.ones(shape, dtype=dtype, device="cuda")
    for x in (ones(8, 16), ones(16, 8).T, ones(8, 32)[:, :16], ones(129)[1:].view(8, 16)):
        output, mask = torch.native_dropout(x, 0.5, True)
        assert output.stride() == mask.stride() == torch.empty_like(x).stride()
        assert output.dtype == dtype and torch.equal(output, 2 * x * mask)
        yield drawn(functional.dropout, x)

def attention(dtype, size, heads):
    def attend(x):  # with these values, the output is the attention matrix
        shared = x[:, :heads]
        return functional.scaled_dot_product_attention(x, shared, shared, dropout_p=0.5, enable_gqa=heads < 2)
    return drawn(attend, torch.eye(size, dtype=dtype, device="cuda").repeat(1, 2, 1, 1))

def kinds_of_mask():
    dtypes = torch.float32, torch.float16
    print(len({x for dtype in dtypes for x in dropouts(dtype)}))
    for size, heads in ((16, 2), (12, 2), (16, 1)):
        print(len({attention(dtype, size, heads) for dtype in dtypes}))

plain = next(dropouts(torch.float32))
kinds_of_mask()
kernels = Kernels(native_half=False, twin=None, forbid_tf32=False)
kinds_of_mask()
assert next(dropouts(torch.float32)) == plain and torch.backends.cuda.flash_sdp_enabled()
"""


def test_dropout_draws_one_mask_whatever_the_precision_and_layout(python):
    """Without convcheck the masks differ. Attention is tried with usual, odd-sized and shared heads."""
    kinds = list(map(int, python(MASKS)))
    assert min(kinds[:4]) > 1
    assert kinds[4:] == [1] * 4


def test_rnns_and_their_cells_give_the_same_results_as_on_the_cpu(python):
    assert python(
        "import copy, torch\n"
        "from torch import nn\n"
        "from convcheck.observe.numerics.kernels import Kernels\n"
        "kernels = Kernels(native_half=False, twin=None, forbid_tf32=True)\n"
        "def results(module, x):\n"
        "    output = module(x)\n"
        "    output = output[0] if isinstance(output, tuple) else output\n"
        "    return [output, *torch.autograd.grad(output.square().sum(), list(module.parameters()))]\n"
        "for kind in (nn.RNN, nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell):\n"
        "    module, x = kind(4, 8), torch.randn(3, 4)\n"
        "    found = results(copy.deepcopy(module).cuda(), x.cuda())\n"
        "    torch.testing.assert_close([y.cpu() for y in found], results(module, x), atol=1e-4, rtol=1e-4)\n"
        "with torch.autocast('cuda', torch.bfloat16):\n"
        "    print(nn.GRU(4, 8).cuda()(x.cuda())[0].dtype, kernels.ran_rnn_in_fp16)\n"
    ) == ["torch.float16", "True"]


@only_experiments()
def test_the_headroom_probe_handles_a_loss_scale_held_in_a_cuda_tensor(judge):
    healthy = judge("fp16 by_hand=1024")
    assert (healthy.outcome, healthy.failures) == ("passed", []), healthy.reason
    assert judge("fp16 by_hand=1e-4").cause == "gradient-underflow"


@only_experiments(ProbeRerun)
def test_lost_updates_are_detected_on_cuda(judge):
    result = judge("bf16 half_weights lr=1e-4", intended="schedule")
    assert result.cause == "lost-updates", result.reason


@only_experiments(NonFiniteOrigin)
def test_a_nan_is_traced_past_the_inf_that_attention_keeps_by_design(judge):
    result = judge("bad_log")
    assert (result.cause, result.failures[0].step) == ("non-finite", 3), result.reason
    assert "`log`" in result.failures[0].message


@pytest.mark.parametrize(("words", "own"), [("bf16", 0), ("fp16", 1), ("fp16 by_hand=64", 0)])
def test_the_observer_adds_one_host_sync_to_an_ordinary_step(cuda_lab, words, own):
    """`own` counts the program's own syncs. GradScaler makes one, to decide whether to skip the step."""
    run = cuda_lab.watch(f"{PROGRAM} {words} count", steps=12)  # its first and last steps are shadowed
    waits = dict(re.findall(r"^waits (\d+) (\d+)$", (run.folder / "rank0.log").read_text(), re.MULTILINE))
    assert [waits["5"], waits["6"]] == [str(own + 1)] * 2


def test_a_resume_restores_the_gpu_generator_for_dropout(cuda_lab):
    (cuda_lab.programs / "dropping.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(torch.nn.functional.dropout(x.flatten(1), 0.2, self.training))\n"
        "def make(): return Model(192, 10)\n"
    )
    recipe = {"model": "dropping:make", "image_size": 8}
    whole, resumed = (cuda_lab.train(recipe, 4, precision="fp16", **x) for x in ({}, {"resume_at": 2}))
    assert (find_run_error(resumed), resumed.ranks[0].resumed_after) == (None, [2])
    assert first_difference(whole.ranks, resumed.ranks) is None


@only_experiments()
def test_fp32_has_no_tf32_and_tf32_is_a_precision_of_its_own(smoke_suite, tmp_path):
    suite = smoke_suite({"name": "fp32"}, {"name": "tf32", "precision": "tf32"})
    fp32, tf32 = convcheck.run(suite, device="cuda", out=tmp_path / "out").cases
    assert (fp32.outcome, fp32.ran_as) == ("passed", "100% fp32")
    if tf32.outcome == "skipped":
        pytest.skip(tf32.reason)
    assert (tf32.outcome, tf32.ran_as) == ("passed", "100% tf32")


def test_each_extra_seed_changes_the_random_numbers_however_the_program_seeds(python):
    draws = python(
        "import torch\n"
        "from convcheck.observe.numerics.determinism import make_repeatable\n"
        "for seed in (0, 1):\n"
        "    make_repeatable(seed)\n"
        "    for set_seed in (torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all):\n"
        "        set_seed(5)\n"
        "        print(torch.rand((), device='cuda').item())\n"
    )
    assert [len(set(x)) for x in (draws[:3], draws[3:], draws)] == [1, 1, 2]


def test_a_steps_measurements_take_one_transfer(python):
    printed = python(
        "import torch, warnings\n"
        "from convcheck.observe.measure import fetch, norms\n"
        "dtypes = [torch.float32, torch.float16, torch.bfloat16]\n"
        "tensors = {str(at): torch.full([4], 100.0 * at, dtype=dtypes[at % 3], device='cuda') for at in range(500)}\n"
        "torch.cuda.set_sync_debug_mode('warn')\n"
        "with warnings.catch_warnings(record=True) as waits:\n"
        "    warnings.simplefilter('always')\n"
        "    fetched = fetch({'gradients': norms(tensors), 'updates': norms(tensors)})\n"
        "print(len(waits), *(round(fetched['updates'][x]) for x in ('1', '2', '400')))\n"
    )
    assert printed == ["1", "200", "400", "80000"]  # the last is beyond fp16's range


@pytest.mark.parametrize(
    ("words", "causes"), [("fp16", []), ("bf16 angles", ["precision-loss"]), ("bf16 state", ["lost-updates"])]
)
def test_the_shadow_step_finds_lost_precision_on_cuda(cuda_lab, fewer_twins, words, causes):
    program = "python half_arithmetic.py cuda"
    baseline = cuda_lab.baseline(program, ["fp16"], **SHORT)  # the faults in bf16 are found without twins
    result = cuda_lab.judge(f"{program} {words}", program, SHORT, baseline)
    assert [x.cause for x in result.findings[:1]] == causes, result.reason
    assert not [x for x in result.not_checked if "precision-loss" in x.check]


def test_the_largest_fp16_values_of_a_step_take_one_transfer(python):
    printed = python(
        "import torch, warnings\n"
        "from convcheck.observe.dispatch_mode import OperatorCall\n"
        "from convcheck.observe.shadow.fp16_peaks import Fp16Peaks\n"
        "from convcheck.observe.graph import SiteMap\n"
        "ranges, x = Fp16Peaks(SiteMap()), torch.ones(4, dtype=torch.float16, device='cuda')\n"
        "torch.cuda.set_sync_debug_mode('warn')\n"
        "with warnings.catch_warnings(record=True) as waits:\n"
        "    warnings.simplefilter('always')\n"
        "    for factor in range(50):\n"
        "        for operator in (torch.ops.aten.mul.Tensor, torch.ops.aten.add.Tensor):\n"
        "            ranges.measure(OperatorCall(operator, (x, factor), {}), operator(x, factor))\n"
        "    (peaks,) = ranges.take_events(1)\n"
        "print(len(waits), *(round(x.size) for x in peaks.activations))\n"
    )
    assert printed == ["1", "50", "49"]


def test_a_place_is_kept_in_fp32_with_no_wait_for_the_gpu(cuda_lab):
    run = cuda_lab.watch(f"{PROGRAM} bf16 count", steps=12, keep_fp32=["qkv", "lstm"])
    plain = cuda_lab.watch(f"{PROGRAM} bf16 count", steps=12)
    assert find_run_error(run) is None
    assert [set(x.ranks[0].steps[0].compute) for x in (run, plain)] == [
        {"bfloat16", "float32"},
        {"bfloat16", "float16"},
    ]
    kept_waits, plain_waits = (re.findall(r"waits 5 \d+", (x.folder / "rank0.log").read_text()) for x in (run, plain))
    assert kept_waits == plain_waits != []
