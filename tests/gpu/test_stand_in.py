"""Tests that need the stand-in: an H100's choice of kernels, broken drivers, and running out of memory."""

import json
import re
import shutil

import pytest
from chosen_experiments import only_experiments
from typer.testing import CliRunner

import convcheck
from benchmarks.gpu import __main__ as benchmark
from convcheck.baseline import store
from convcheck.cli.app import app
from convcheck.core.errors import ConvcheckWarning, UsageError
from convcheck.judge.checks.reproducibility import first_difference
from convcheck.judge.jobs import Variation
from convcheck.runner import hardware
from convcheck.runner.requirements import why_it_cannot_run
from convcheck.runner.run_errors import find_run_error
from convcheck.suite.selection import load_suites
from convcheck.trace.events import Headroom, Modules, Origin, Unprobed
from convcheck.trace.run_plan import ProbePlan
from convcheck.trace.shadow_events import Deviation, LostChange, Shadowed
from convcheck.trace.usage import GpuMemory

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_in")]
PROGRAM = "python on_cuda.py"


@pytest.fixture
def rerun(cuda_lab):
    """Return a function that runs Python with these arguments once, as an eager rerun if it is given a probe plan."""

    def run(*arguments, steps=2, probed=(), eager=True, **plan):
        jobs = cuda_lab.jobs(
            steps=20, reference={"command": "x"}, cases=[{"name": "x", "command": ["python", *arguments]}]
        )
        return jobs.rerun(
            "run",
            jobs.suite.cases[0],
            Variation(steps, probes=ProbePlan(list(probed), **plan), eager=eager and bool(plan)),
        )

    return run


@pytest.fixture
def script(cuda_lab, request):
    """Return a function that saves code as a program, and returns its name."""

    def save(code):
        (cuda_lab.programs / f"{request.function.__name__}.py").write_text(code)
        return f"{request.function.__name__}.py"

    return save


@pytest.fixture
def forked_trial(monkeypatch, script, rerun):
    """Make `detect` try torch in a fork, which saves importing it. `cuda_lab` has already tried it the usual way."""
    trial = script(
        "import json, os, stand_in.card\n"
        "from convcheck.runner.gpu_trial import try_torch\n"
        "os.environ.pop('CUDA_VISIBLE_DEVICES'); stand_in.card.find_cards()\n"
        "print(json.dumps(try_torch()))"
    )
    monkeypatch.setattr(hardware, "_ask", lambda name: json.loads(log_of(rerun(trial))) if name == "torch" else {})


def log_of(run):
    return (run.folder / "rank0.log").read_text()


def test_a_case_that_cannot_use_the_gpu_is_skipped_with_a_reason(cuda_lab):
    (suite,) = load_suites(["rn50_short"])
    whys = {x.name: why for x in suite.cases if (why := why_it_cannot_run(suite, x, cuda_lab.machine.hardware))}
    assert list(whys) == ["fp16_ddp_after_optimizer", "fp16_xla"]
    assert re.search(r"`cuda` extra.* Run: \S+ -m pip install 'jax\[cuda1\d\]'$", whys["fp16_xla"])


def test_a_card_that_torch_has_no_kernels_for_is_named_and_left_out(monkeypatch, forked_trial):
    monkeypatch.setenv("STAND_IN_FAULT", "kernels")
    monkeypatch.setenv("STAND_IN_GPUS", "2")
    found = hardware.detect("auto")
    assert [gpu.id for gpu in found.gpus] == ["0"]
    (reason,) = found.unusable
    assert "GPU 1 (stand-in)" in reason and "no kernel image" in reason


def test_a_driver_that_is_too_old_is_always_reported(tmp_path, monkeypatch, forked_trial):
    monkeypatch.setenv("STAND_IN_FAULT", "driver")
    reason = (
        "The stand-in (driver 0.0) cannot be used: CUDA initialization: The NVIDIA driver on your system is too old"
    )
    with pytest.raises(UsageError, match=re.escape(reason)):
        hardware.detect("cuda")
    with pytest.warns(ConvcheckWarning, match=re.escape(reason)):
        assert convcheck.run("smoke", k="fp32", out=tmp_path).passed
    for report in ("results.json", "junit.xml", "summary.md", "report.html"):
        assert "Cases run on the CPU instead." in (tmp_path / report).read_text(), report
    with pytest.warns(ConvcheckWarning, match=re.escape(reason)), pytest.raises(UsageError, match="--strict"):
        convcheck.run("smoke", strict=True, out=tmp_path / "strict")


@pytest.mark.parametrize(
    ("words", "deterministic", "notes"),
    [
        ("masked", True, ["memory-efficient", "cuDNN"]),
        ("masked grouped", True, ["math", "cuDNN"]),
        ("masked", False, ["cuDNN", None]),
        ("", True, ["memory-efficient", None]),  # dropout forces this kernel, with or without determinism
    ],
)
def test_the_trace_names_the_attention_kernel_that_determinism_replaces(cuda_lab, words, deterministic, notes):
    said = cuda_lab.watch(f"{PROGRAM} bf16 {words}", 2, deterministic=deterministic).ranks[0].notes
    assert [said["attention"], said.get("attention_replaced")] == notes


def test_probes_leave_the_generator_of_a_second_gpu_alone(cuda_lab, script):
    # `env:` would start another fork server.
    program = script("import runpy, stand_in.card as c\nc.cards.append(c.Card(True))\nrunpy.run_path('on_cuda.py')")
    case = {"name": "case", "command": f"python {program} fp16 device=cuda:1"}
    jobs = cuda_lab.jobs(steps=2, reference={"command": "x"}, cases=[case])
    plans = ProbePlan([1], module_steps=[1]), ProbePlan()
    probed, plain = (jobs.rerun("run", jobs.suite.cases[0], Variation(probes=plan)).ranks for plan in plans)
    assert (len(probed[0].probed(Modules)), probed[0].probed(Unprobed), probed[0].drew_random) == (1, [], True)
    assert first_difference(probed, plain) is None


def test_the_observers_kernel_launches_do_not_grow_with_the_model(cuda_lab):
    """A launch per tensor would cost more than a small model's step, so only the first three steps may do that."""
    count = (
        "import convcheck.observe.observer as o, stand_in.card as c\n"
        "def counted(f):\n"
        "    def call(*a):\n"
        "        before = c.Host.launches; f(*a); print('launches', c.Host.launches - before)\n"
        "    return call\n"
        "for name in ('before_update', 'after_update'): setattr(o.Observer, name, counted(getattr(o.Observer, name)))"
    )
    runs = [cuda_lab.watch(["python", "on_cuda.py", f"depth={x}", "at=4", f"do={count}"], 5) for x in (1, 8)]
    small, large = (re.findall(r"launches (\d+)", log_of(run))[:3] for run in runs)
    assert small == large
    assert 0 < sum(map(int, small)) < 30


def test_a_probe_that_runs_out_of_memory_says_so(rerun, monkeypatch):
    greedy = (
        "linear = nn.Linear.forward\n"
        "def forward(module, x):\n"
        "    torch.empty(1 if torch.is_autocast_enabled('cuda') else 2**22, device='cuda')\n"
        "    return linear(module, x)\n"
        "nn.Linear.forward = forward"
    )
    monkeypatch.setenv("STAND_IN_MEMORY", str(2**22))
    run = rerun("on_cuda.py", "bf16", "at=1", f"do={greedy}", steps=1, eager=False, module_steps=[1])
    assert find_run_error(run) is None
    assert [(x.probe, x.reason) for x in run.ranks[0].probed(Unprobed)] == [("modules", "the probe ran out of memory")]
    assert GpuMemory.load(run.folder).refused == 1


def test_a_run_that_runs_out_of_memory_on_a_shared_gpu_is_retried_alone(cuda_lab, tmp_path):
    """The second and third runs wait for each other, so they must share the GPU. Both then run out of memory."""
    crowd = (
        f"import os, time; folder = {str(tmp_path)!r}; open(f'{{folder}}/{{os.getpid()}}', 'w').close()\n"
        "mine = len(os.listdir(folder))\n"
        "while len(os.listdir(folder)) == 2: time.sleep(0.05)\n"
        "if mine in (2, 3): raise torch.OutOfMemoryError('CUDA out of memory.')"
    )
    if cuda_lab.machine.slots < 2:
        pytest.skip("needs two cores")
    reference = {"command": ["python", "on_cuda.py", "at=1", f"do={crowd}"], "writable": str(tmp_path)}
    jobs = cuda_lab.jobs(steps=2, reference=reference, timeout=300)
    runs = cuda_lab.machine.map(
        lambda attempt: jobs.rerun("run", jobs.suite.reference, Variation(attempt=attempt)), range(3)
    )
    assert [find_run_error(run) for run in runs] == [None] * 3
    assert len(list(tmp_path.iterdir())) == 5
    assert [first_difference(runs[0].ranks, run.ranks) for run in runs[1:]] == [None, None]


def test_a_whole_step_in_a_cuda_graph_cannot_be_judged(rerun):
    code = "with torch.cuda.graph(torch.cuda.CUDAGraph()): model(x).sum().backward(); optimizer.step()"
    assert find_run_error(rerun("on_cuda.py", "at=1", f"do={code}")).startswith("The program captures its backward")


def test_a_captured_forward_is_no_training_step_and_each_replay_counts_the_captured_work(rerun):
    code = (
        "with torch.cuda.graph(torch.cuda.CUDAGraph()): model(x * 0)\n"
        "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): x @ x\n"
        "graph.replay(); graph.replay()"
    )
    run = rerun("on_cuda.py", "at=2", f"do={code}")  # work before the first forward would count as set-up
    first, second = run.ranks[0].steps
    assert (find_run_error(run), second.data["float[8, 8]"].sketch[0] > 0) == (None, True)
    assert second.compute == {"float32": first.compute["float32"] + 2 * 32 * 8**3}


def test_probes_that_read_every_operator_let_a_graph_be_captured(rerun):
    code = "with torch.cuda.graph(torch.cuda.CUDAGraph()): (x.half() * 3).sum()\nx = x / 0"
    run = rerun("on_cuda.py", "bf16", "at=1", f"do={code}", steps=1, shadow_steps=[1])
    (shadowed,), (unseen,) = run.ranks[0].probed(Shadowed), run.ranks[0].probed(Unprobed)
    assert (find_run_error(run), shadowed.raised, unseen.probe, unseen.due) == (None, [], "shadow", False)
    assert "CUDA graph" in unseen.reason

    code = (
        "def hook(module, inputs, y):\n"
        "    with torch.cuda.graph(torch.cuda.CUDAGraph()): y * 3\n"
        "    return y / 0\n"
        "model.head.register_forward_hook(hook)"
    )
    run = rerun("on_cuda.py", "at=1", f"do={code}", steps=1, origin_step=1)
    assert ["div" in x.operator for x in run.ranks[0].probed(Origin)] == [True]


MANY_WEIGHTS = """
import sys, torch
from convcheck.observe.shadow import store
store.MemoryBudget.max_bytes = 0  # leaves only the memory that is outside the budget
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(8))).to("cuda", torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0, **{sys.argv[1]: True})
for step in range(2):
    model(torch.ones(2, 256, device="cuda", dtype=torch.bfloat16)).float().square().sum().backward()
    card = sys.modules["stand_in.card"].card()
    card.peak = card.used
    optimizer.step()
    print("extra", (card.peak - card.used) / sum(x.nbytes for x in model.parameters()))
"""


@pytest.mark.parametrize("path", ["foreach", "fused"])
def test_an_optimizer_that_updates_lists_is_shadowed_one_tensor_at_a_time(rerun, script, path):
    run = rerun(script(MANY_WEIGHTS), path, shadow_steps=[2])
    (trace,) = run.ranks
    lost = {x.tensor for x in trace.probed(LostChange) if x.role == "weights" and x.lost > 0.5}
    assert (lost, trace.probed(Shadowed)[0].raised) == ({f"{index}.weight" for index in range(8)}, [])
    assert float(re.findall(r"extra (.*)", log_of(run))[-1]) < 8  # whole lists take 12 times the weights


FUSED_LAYERS = """\
import torch
from torch import nn
kinds = [lambda: nn.RMSNorm(16), lambda: nn.GRUCell(16, 16), lambda: nn.LSTMCell(16, 16)] * 2
model = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), kind()) for kind in kinds).to("cuda", torch.bfloat16)
outputs = [branch(torch.randn(32, 16).to("cuda", torch.bfloat16)) for branch in model]
outputs = [x[0] if isinstance(x, tuple) else x for x in outputs]
norm = outputs[0].float(); outputs[0].register_hook(lambda gradient: gradient + 1000 - 1000)
gru = outputs[1].float(); outputs[1].register_hook(lambda gradient: gradient + 1000 - 1000)
lstm = outputs[2].float(); outputs[2].register_hook(lambda gradient: gradient + 1000 - 1000)
sum((x.float() * torch.randn(32, 16).cuda()).sum() for x in [norm, gru, lstm, *outputs[3:]]).backward()
torch.optim.SGD(model.parameters(), 0.1).step()
"""


def test_an_error_in_a_gradient_is_followed_through_the_backward_of_a_fused_layer(rerun, script):
    """The other three branches are healthy."""
    (trace,) = rerun(script(FUSED_LAYERS), steps=1, shadow_steps=[1]).ranks
    lines = {(x.magnified or x.rounded).source.partition(":")[2] for x in trace.probed(Deviation) if x.error > 0.03}
    assert (lines, trace.probed(Shadowed)[0].raised) == ({"7", "8", "9"}, [])


NEEDS_CHECKPOINTING = """\
import torch
from torch.utils.checkpoint import checkpoint
model = torch.cuda.make_graphed_callables(torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4)).cuda(), ())
def block(layer, x):
    y = layer(x)
    y = (y + 100) - 100
    return y * torch.ones(2**20, device="cuda")[:8]  # saves 4 MiB for backward
x = torch.randn(32, 8).cuda().requires_grad_()
with torch.autocast("cuda", torch.float16):
    for layer in model:
        x = checkpoint(block, layer, x, use_reentrant=True)
x.float().square().mean().backward()
torch.optim.SGD(model.parameters(), 0.1).step()
"""


def test_an_eager_rerun_that_does_not_fit_keeps_checkpointing_and_every_probe(rerun, script, monkeypatch):
    """The stand-in cannot run `make_graphed_callables`, so this also shows that the rerun switches it off."""
    monkeypatch.setenv("STAND_IN_MEMORY", str(14 * 2**20))
    run = rerun(script(NEEDS_CHECKPOINTING), steps=1, probed=[1], module_steps=[1], shadow_steps=[1])
    assert (find_run_error(run), run.job.run_plan.interventions.keep_checkpointing) == (None, True)
    (trace,) = run.ranks
    assert (len(trace.probed(Modules)[0].modules), len(trace.probed(Headroom)), trace.probed(Unprobed)) == (4, 1, [])
    assert max(trace.probed(Deviation), key=lambda x: x.error).rounded.source.endswith(":6")


def test_an_error_that_leaves_cuda_unusable_is_attributed_to_the_program(cuda_lab):
    code = (
        "def fail(*args): raise torch.AcceleratorError('CUDA error: device-side assert triggered')\n"
        "torch.cuda.mem_get_info = fail; fail()"
    )
    run = cuda_lab.watch(["python", "on_cuda.py", "at=2", f"do={code}"])
    assert run.job.run_plan.measure_gpu_memory
    assert 'on_cuda.py", line' in find_run_error(run)
    assert log_of(run).count("Traceback") == 1


def test_the_gpu_benchmark_names_the_card_and_reads_what_convcheck_reports(repository, tmp_path, monkeypatch):
    """The commands run in this process, which has already tried the GPU. test_benchmark.py tests the rest."""
    monkeypatch.chdir(repository)
    monkeypatch.setattr(
        "benchmarks.gpu.parts.run_python",
        lambda setting, *words: (CliRunner().invoke(app, list(map(str, words[2:])), obj=[]).exit_code, []),
    )
    assert benchmark.main(["xla", "--out", str(tmp_path)]) == 0
    page = (tmp_path / "gpu-results.md").read_text()
    assert "1 x stand-in" in page and re.search(r"## xla\s+\*\*skipped.*\s+- \d+ skipped.* XLA needs a jax", page)


@only_experiments()
def test_a_program_that_ignores_the_gpu_is_reported_as_training_on_the_cpu(cuda_lab, tmp_path):
    short = {"steps": 4, "must_learn": False}
    shutil.copy(cuda_lab.programs / "mlp.py", tmp_path)
    (tmp_path / "baseline.json").write_text(store.dumps(cuda_lab.baseline(formats=[], **short)))
    command, suite = {"command": "python mlp.py"}, tmp_path / "mlp.yaml"
    keys = {**short, "preload": True, "baseline": "baseline.json"}
    suite.write_text(json.dumps({**keys, "reference": command, "cases": [{"name": "fp32", **command}]}))
    with pytest.warns(ConvcheckWarning, match="trained on the CPU"):
        results = convcheck.run(suite, out=tmp_path / "out")
    assert (results.passed, results.device, len(results.notices)) == (True, "cpu", 1)
    assert "trained on the CPU" in convcheck.run(suite, device="cuda", out=tmp_path / "out").cases[0].reason
