import made_up
import pytest

from convcheck.baseline.model import Baseline
from convcheck.core.findings import NotChecked
from convcheck.judge.checks import precision
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import BY_HAND, Opaque, Step
from convcheck.trace.reader import Trace

FAILS, WARNS = ("precision-not-applied", "failure"), ("precision-not-applied", "warning")
COARSER = ("kernel-mismatch", "failure")


def trace(*computes, notes=None, **more):
    records = [Step(step=at, compute=compute, notes=notes or {}) for at, compute in enumerate(computes, 1)]
    return Trace(records=records, **more)


def check_ranks(declared, *ranks):
    """Against a reference that does 100 multiply-adds in each step."""
    baseline = Baseline("suite", {}, {}, trace(*[{"float32": 100}] * len(ranks[0].records)), {}, {}, 0)
    return list(precision.check_precision(Evidence(list(ranks), baseline, declared)))


def kinds(verdicts):
    return [(x.check, x.due) if isinstance(x, NotChecked) else (x.cause, x.severity) for x in verdicts]


@pytest.mark.parametrize(("share", "expected"), [(9, [FAILS]), (10, [WARNS]), (49, [WARNS]), (50, [])])
def test_the_declared_share(share, expected):
    assert kinds(check_ranks("bf16", trace({"bfloat16": share, "float32": 100 - share}))) == expected


def test_the_first_step_and_the_rank_without_it_are_named():
    half, full = {"float16": 50}, {"float32": 50}
    (finding,) = check_ranks("fp16", trace(half, half, half, world=2), trace(half, full, full, rank=1, world=2))
    assert (finding.step, finding.seen.endswith("100% fp32 on rank 1.")) == (2, True)


@pytest.mark.parametrize(
    ("declared", "other", "expected"),
    [("fp32", "tf32", [COARSER]), ("fp32", "float64", []), ("fp16", "bfloat16", [COARSER]), ("bf16", "float16", [])],
)
def test_any_work_in_a_coarser_format_fails(declared, other, expected):
    own = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}[declared]
    assert kinds(check_ranks(declared, trace({own: 99, other: 1}))) == expected


@pytest.mark.parametrize(("work", "expected"), [(49, [("precision of some kernels", True)]), (50, [FAILS])])
def test_under_half_of_the_references_work_means_that_some_was_unseen(work, expected):
    assert kinds(check_ranks("bf16", trace({"float32": 100}, {"float32": work}))) == expected


def test_set_up_work_in_a_stored_references_first_step_excuses_nothing():
    baseline = Baseline("suite", {}, {}, trace({"float32": 9000}, {"float32": 100}), {}, {}, 0)
    case = trace({"float32": 100}, {"float32": 100})
    assert kinds(precision.check_precision(Evidence([case], baseline, "bf16"))) == [FAILS]


PREPARES_ITS_DATA = """
import sys, torch
def prepare():
    return torch.randn(512, 64) @ torch.randn(64, 8)
model, inputs = torch.nn.Linear(8, 1), prepare()
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
if "module" in sys.argv:
    inputs = prepare()
for x in inputs.split(8):
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x) if "module" in sys.argv else x @ model.weight.T + model.bias
    y.float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("words", ["module", "functional"])
def test_matmuls_that_prepare_the_data_are_no_work_of_the_first_step(lab, words):
    (lab.programs / "prepares.py").write_text(PREPARES_ITS_DATA)
    first, second = lab.watch(f"python prepares.py {words}", steps=2).ranks[0].records
    assert first.compute == second.compute == {"bfloat16": 2 * 8 * 8}


@pytest.mark.parametrize(("share", "due"), [(9, True), (10, False)])
def test_an_opaque_matmul_leaves_a_gap_only_where_too_little_was_seen(share, due):
    kernel = Opaque(name="Matmul", dtypes=["bfloat16"], reshapes=True)
    verdicts = check_ranks("bf16", trace({"bfloat16": share, "float32": 100 - share}, probes=[kernel]))
    assert kinds(verdicts) == [("precision of some kernels", due)]


@pytest.mark.parametrize(("declared", "due"), [("fp32", False), ("fp16", True)])
def test_a_run_with_no_arithmetic_is_not_checked(declared, due):
    assert kinds(check_ranks(declared, trace({}))) == [("precision", due)]


@pytest.mark.parametrize(("share", "expected"), [(9, FAILS), (10, WARNS), (90, WARNS)])
def test_an_rnn_that_bf16_autocast_runs_in_fp16_is_named_with_its_remedy(share, expected):
    (finding,) = check_ranks("bf16", trace({"bfloat16": share, "float16": 100 - share}, notes={"rnn_in_fp16": 1}))
    assert kinds([finding]) == [expected]
    assert "cuDNN's RNNs in fp16" in finding.seen
    assert finding.remedy.startswith("Call the RNN outside autocast")


@pytest.mark.parametrize(
    ("step", "forced", "words"),
    [
        ({"compute": {"float32": 9}}, "bf16", ["changes nothing", 'torch.autocast("cuda", dtype=torch.bfloat16)']),
        ({"compute": {"float32": 99, "float16": 1}}, "fp16", ["changes almost nothing", "GradScaler"]),
        ({"compute": {"float64": 9}}, "bf16", ["changes nothing", "float32"]),
        ({"elements": {"float32": 9}}, "bf16", ["no matmul", ".to(torch.bfloat16)"]),
    ],
)
def test_autocast_that_changes_nothing_gets_the_advice_that_fits(step, forced, words):
    text = precision.explain_idle_autocast(Trace(records=[Step(step=1, **step)]), forced)
    assert [x for x in words if x not in text] == []


def test_such_an_rnn_is_as_declared_in_fp16():
    assert check_ranks("fp16", trace({"float16": 100}, notes={"rnn_in_fp16": 1})) == []


# A matmul that bypasses torch's kernels must not count as fp32. numpy stands in for Triton.
OWN_KERNEL = """
import runpy, sys, torch
class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return product(x, w.T)
    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return product(g, w), product(g.T, x)
class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ones):
        return x * ones
    @staticmethod
    def backward(ctx, g):
        return g * 1, g * 0
def product(a, b):
    return torch.from_numpy(a.detach().float().numpy() @ b.detach().float().numpy()).to(a.dtype)
def forward(self, x):
    if "gated" in sys.argv:
        y = torch.nn.functional.linear(x, self.weight, self.bias)
        return Gate.apply(y, y * 0 + 1)
    if self.out_features == 4:
        return torch.nn.functional.linear(x, self.weight, self.bias)
    return Matmul.apply(x.bfloat16(), self.weight.bfloat16()).float() + self.bias
torch.nn.Linear.forward = forward
runpy.run_path("mlp.py")
"""


def judge_own_kernel(lab, words):
    (lab.programs / "own_kernel.py").write_text(OWN_KERNEL)
    return lab.judge(f"python own_kernel.py {words}", precision="bf16")


def test_a_kernel_of_the_programs_own_is_named_and_not_checked(lab):
    result = judge_own_kernel(lab, "")
    assert (result.outcome, result.ran_as) == ("passed", "100% fp32 of what was seen"), result.findings
    reasons = {x.check: x.reason for x in result.not_checked}
    assert list(reasons) == ["precision of some kernels", "loss-gap"]
    assert "Matmul on bf16" in reasons["precision of some kernels"]


def test_an_elementwise_function_of_its_own_excuses_nothing(lab):
    result = judge_own_kernel(lab, "gated")
    assert (result.cause, result.ran_as) == ("precision-not-applied", "100% fp32")


@pytest.mark.filterwarnings("ignore:The reference of suite trains in bf16")
def test_its_precision_is_inferred_from_its_tensors_when_it_is_the_reference(lab):
    (lab.programs / "own_kernel.py").write_text(OWN_KERNEL)
    assert lab.baseline("python own_kernel.py", [], steps=3, must_learn=False).precision == "bf16"


@pytest.mark.parametrize(("optimizer", "words"), [(BY_HAND, "p.grad /= scaler"), ("SGD", "scaler.step(optimizer)")])
def test_the_edit_for_fp16_says_how_to_unscale(optimizer, words):
    run = made_up.healthy()
    run.models[0].optimizer_class = optimizer
    assert words in precision.explain_idle_autocast(run, "fp16")
