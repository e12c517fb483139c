"""Each fault that a reference can share is seen in its real forms, and not in what only looks like it."""

import shlex
from pathlib import Path

import pytest

from convcheck.core.errors import ConvcheckWarning, RefreshRefused
from convcheck.judge.checks.lints import collect_lints
from convcheck.judge.jobs import UNPROBED, Variation
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.events import Unprobed

UNCLEARED, DOUBLED, REPEATED, NOISE = "uncleared-gradients", "double-softmax", "repeated-epochs", "duplicate-noise"
EACH = "for p in net.parameters(): "
DDP = "nn.parallel.DistributedDataParallel"
BCE = "functional.binary_cross_entropy_with_logits"
SHUFFLED = "data.DataLoader(samples, 16, shuffle=True)"
PERMUTED = "[samples[i] for i in torch.randperm(64).chunk(4)]"
TWO_OPTIMIZERS = "optimizer, slow = (torch.optim.Adam(net[at].parameters()) for at in (0, 2))"


def line_of(code):
    lines = (Path(__file__).parents[1] / "programs" / "flawed.py").read_text().splitlines()
    return next(f"flawed.py:{number}" for number, line in enumerate(lines, 1) if code in line)


FORWARD, LOOP = line_of("super().forward"), line_of("for x, y in")


def command(**lines):
    return shlex.join(["python", "flawed.py", *(f"{name}={code}" for name, code in lines.items())])


def form(name, cause, at=None, source=None, fast=False, **lines):
    expected = [(cause, at, source)] if cause else []
    return pytest.param(lines, expected, id=name, marks=[] if fast else [pytest.mark.slow])


def uncleared(name, at=2, **keys):
    return form(name, UNCLEARED, at, "backward.py:1", **keys)


def doubled(name, source="forward.py:1", **keys):
    return form(name, DOUBLED, 1, source, **keys)


def repeated(name, source=None, **keys):
    return form(name, REPEATED, 5, source, **keys)


def noisy(name, source="forward.py:1", **keys):
    return form(name, NOISE, 2, source, ranks=2, **keys)


def healthy(name, **keys):
    return form(name, None, **keys)


FORMS = [
    healthy("plain", fast=True),
    uncleared("never cleared", clear="pass", fast=True),
    uncleared("one layer cleared", clear="net[0].zero_grad()"),
    uncleared("cleared once an epoch", clear="pass", after_epoch="net.zero_grad()"),
    uncleared("cleared in the first epoch", 5, clear="if not epoch: net.zero_grad(False)"),
    uncleared("clipped", clear="pass", step="nn.utils.clip_grad_norm_(net.parameters(), 0.01); optimizer.step()"),
    uncleared("never cleared in fp16", clear="pass", half="torch.float16"),
    uncleared("an inf stays", clear="pass", half="torch.float16", scale="2.0**30", fast=True),
    uncleared("bucket views", 3, clear="pass", ranks=2, wrap=f"{DDP}(net, gradient_as_bucket_view=True)"),
    healthy("cleared after the step", clear="pass", step="optimizer.step(); net.zero_grad()"),
    healthy("set to None", clear=EACH + "p.grad = None"),
    healthy("zeroed in place", clear="optimizer.zero_grad(set_to_none=False)"),
    healthy("zeroed through data", clear=EACH + "p.grad is None or p.grad.data.zero_()", fast=True),
    healthy("decayed on purpose", clear=EACH + "p.grad is None or p.grad.mul_(0.9)"),
    healthy(
        "cleared by the optimizer",
        clear="pass",
        setup="optimizer.register_step_post_hook(lambda o, *_: o.zero_grad(False))",
    ),
    healthy("accumulated", backward="loss.backward(); criterion(model(-x), y).backward()", fast=True),
    healthy("skipped steps", half="torch.float16", scale="2.0**20", clear="net.zero_grad(False)"),
    healthy(
        "zeroed bucket views", ranks=2, clear="net.zero_grad(False)", wrap=f"{DDP}(net, gradient_as_bucket_view=True)"
    ),
    healthy(
        "assigned by hand",
        clear="pass",
        backward="for p, g in zip(net.parameters(), torch.autograd.grad(loss, net.parameters())): p.grad = g",
    ),
    healthy(
        "written over after backward",
        clear="pass",
        backward="own = torch.autograd.grad(loss, net.parameters(), retain_graph=True); loss.backward()\n"
        "for p, g in zip(net.parameters(), own): p.grad.copy_(g)",
    ),
    healthy(
        "a slower optimizer accumulates",
        setup=TWO_OPTIMIZERS + "; count = 0",
        step="optimizer.step(); count += 1\nif count % 3 == 0: slow.step(); slow.zero_grad()",
    ),
    doubled("softmax", forward="model(x).softmax(-1)", fast=True),
    doubled("softmax module", FORWARD, setup="net.append(nn.Softmax(1))", half="torch.bfloat16"),
    doubled("through views", forward="model(x).softmax(1).double().t().contiguous().permute(1, 0)[:, :4].float()"),
    doubled(
        "through DDP",
        FORWARD,
        ranks=2,
        setup="net.append(nn.Softmax(1))",
        wrap=f"{DDP}(net, find_unused_parameters=True)",
    ),
    doubled("soft targets", forward="model(x).softmax(1)", loss="criterion(out, torch.eye(4)[y], label_smoothing=0.1)"),
    doubled("sigmoid", forward="model(x).sigmoid()", loss=f"{BCE}(out, torch.eye(4)[y])", fast=True),
    doubled(
        "Categorical",
        forward="model(x).softmax(1)",
        loss="-torch.distributions.Categorical(logits=out).log_prob(y).mean()",
    ),
    healthy("log_softmax", forward="model(x).log_softmax(1)", fast=True),
    healthy("softmax into NLL", forward="model(x).softmax(1)", loss="functional.nll_loss(out, y)"),
    healthy("log of softmax", forward="model(x).softmax(1).log()"),
    healthy("attention", forward="(x @ x.T + model(x).sum()).softmax(1) @ model(x)"),
    healthy("a router", forward="model(x).softmax(1) * model(-x)"),
    healthy("probabilities as targets", loss=f"criterion(out, model(-x).softmax(1)) + {BCE}(out, model(-x).sigmoid())"),
    repeated("no set_epoch", LOOP, epoch="pass", fast=True),
    repeated("no set_epoch on two ranks", LOOP, epoch="pass", ranks=2),
    repeated("no set_epoch, augmented", LOOP, epoch="pass", setup="samples = Augmented(points, labels)"),
    repeated(
        "with workers",
        LOOP,
        epoch="pass",
        loader="data.DataLoader(samples, 16, sampler=sampler, num_workers=1)",
    ),
    repeated("reseeded loader", LOOP, epoch="torch.manual_seed(1)", loader=SHUFFLED),
    repeated(
        "a new loader and generator for each epoch, augmented",
        "batches.py:1",
        setup="samples = Augmented(points, labels)",
        batches="list(data.DataLoader(samples, 16, True, generator=torch.Generator().manual_seed(0)))",
    ),
    repeated("reseeded randperm", "batches.py:1", epoch="torch.manual_seed(1)", batches=PERMUTED),
    repeated(
        "reseeded weighted sampler",
        LOOP,
        epoch="torch.manual_seed(1)",
        setup="sampler = data.WeightedRandomSampler([1.0] * 64, 64)",
    ),
    healthy("shuffled loader", loader=SHUFFLED),
    healthy("no shuffling", loader="data.DataLoader(samples, 16)"),
    healthy("full batch", epoch="pass", loader="data.DataLoader(samples, 64, sampler=sampler)", fast=True),
    healthy("validation", after_epoch="validate(held_out)"),
    healthy("only validation shuffles", loader="data.DataLoader(samples, 16)", epoch="validate(held_out)", fast=True),
    healthy(
        "new data in the same order",
        epoch="torch.manual_seed(epoch); points.normal_(); labels.random_(4); torch.manual_seed(1)",
        batches=PERMUTED,
    ),
    repeated(
        "augmented, so that only the labels repeat",
        "batches.py:1",
        epoch="torch.manual_seed(epoch); points.normal_(); torch.manual_seed(1)",
        batches=PERMUTED,
    ),
    noisy("normal noise", forward="model(x + torch.randn_like(x))", fast=True),
    noisy("masking", forward="model(x * (torch.rand(x.shape) > 0.3))", half="torch.bfloat16"),
    noisy("Bernoulli masking", forward="model(x * torch.bernoulli(torch.full_like(x, 0.7)))"),
    noisy("timesteps", forward="model(x, torch.randint(1000, (16,)))"),
    noisy("augmentation", line_of("torch.randn(8)"), setup="samples = Augmented(points, labels)"),
    healthy("seeded by rank", ranks=2, setup="torch.manual_seed(rank)", forward="model(x + torch.randn_like(x))"),
    healthy("dropout", ranks=2, setup="net.insert(1, nn.Dropout())", forward="model(drop_path(x))", fast=True),
    healthy("drawn whole and split", ranks=2, forward="model(x + torch.randn(32, 8)[rank::2])"),
    healthy(
        "indices into own shard", ranks=2, batches="(samples[torch.randint(64, (16,)) + 64 * rank] for _ in range(4))"
    ),
    healthy("a scalar", ranks=2, forward="model(x * torch.rand(1))"),
    healthy("noise on weights", ranks=2, clear="net.zero_grad()\n" + EACH + "p.data += 0.001 * torch.randn_like(p)"),
    healthy("noise in validation", ranks=2, clear="net.zero_grad(); validate(held_out)"),
]


@pytest.mark.parametrize(("lines", "expected"), FORMS)
def test_a_form(lab, lines, expected):
    run = lab.watch(command(**lines), steps=10)
    assert find_run_error(run) is None
    assert [x for x in run.ranks[0].probed(Unprobed) if not x.rerun] == []
    assert [(x.cause, x.step, x.source) for x in collect_lints(run.ranks)] == expected


@pytest.mark.parametrize("words", ["", pytest.param("in_place", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("when", "said"), [("before_its_backward", None), ("after_its_step", "another optimizer's"), ("never", "its last")]
)
def test_a_critic_must_not_step_with_the_generators_gradients(lab, when, said, words):
    flaws = collect_lints(lab.watch(f"python adversaries.py {when} {words}", steps=4).ranks)
    assert [(x.cause, x.step, said in x.seen) for x in flaws] == ([(UNCLEARED, 2, True)] if said else [])


@pytest.mark.slow
@pytest.mark.parametrize(("noised", "sources"), [("drop_path(x)", []), ("x + torch.randn_like(x)", ["setup.py:1"])])
def test_what_compiled_code_draws_is_judged_in_an_eager_rerun(lab, noised, sources):
    setup = f"noised = torch.compile(lambda x: {noised}, backend='aot_eager')"
    jobs = lab.jobs(steps=4, reference={"command": command(ranks=2, setup=setup, forward="model(noised(x))")})
    compiled, eager = jobs.reference().ranks, jobs.rerun("probe", jobs.suite.reference, Variation(eager=True)).ranks
    assert {x.rerun for x in compiled[0].probed(Unprobed) if x.probe == "noise"} == {True}
    assert [x.source for x in collect_lints(compiled, eager)] == sources


def test_looking_changes_no_bit(lab):
    faults = {"clear": "pass", "epoch": "pass", "forward": "model(x + torch.randn_like(x).half()).softmax(1)"}
    jobs = lab.jobs(steps=8, reference={"command": command(ranks=2, **faults)})
    probed, plain = jobs.reference().ranks, jobs.rerun("repeat", jobs.suite.reference, UNPROBED).ranks
    assert [x.cause for x in collect_lints(probed)] == [REPEATED, NOISE, UNCLEARED, DOUBLED]
    assert [x.records for x in probed] == [x.records for x in plain]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ({"clear": "pass"}, UNCLEARED),
        ({"forward": "model(x).softmax(1)"}, DOUBLED),
        ({"setup": "net.append(nn.Softmax(1))", "wrap": "torch.compile(net, backend='aot_eager')"}, DOUBLED),
        ({"epoch": "pass"}, REPEATED),
    ],
)
def test_a_case_that_alone_has_one_fails(lab, lines, cause):
    result = lab.judge(command(**lines), command())
    assert (result.outcome, result.cause) == ("failed", cause)
    assert result.failures[0].source


@pytest.mark.slow
def test_ranks_that_lose_their_own_seeds_fail(lab, fewer_twins):
    lines = {"ranks": 2, "forward": "model(x + 0.1 * torch.randn_like(x))"}
    assert lab.judge(command(**lines), command(setup="torch.manual_seed(rank)", **lines)).cause == NOISE


@pytest.mark.slow
def test_one_that_the_reference_shares_warns_at_refresh_and_in_every_run(lab, fewer_twins):
    shared = command(epoch="pass")
    with pytest.warns(ConvcheckWarning, match="repeated-epochs, of suite's reference: DistributedSampler draws"):
        lab.baseline(shared)
    result = lab.judge(shared, shared)
    assert (result.outcome, [x.cause for x in result.warnings]) == ("passed", [REPEATED])
    assert lab.judge(shared, shared, intended=[REPEATED]).findings == []


def test_it_is_the_advice_when_a_reference_is_refused(lab):
    with pytest.raises(RefreshRefused, match=r"(?s)does not learn.*double-softmax.*forward.py:1") as refused:
        lab.baseline(command(forward="model(x).softmax(1)", lr=1e-5))
    assert "learning rate" not in str(refused.value)
