"""How often `check` starts a program, as the program itself counts it, and what one launch is enough for."""

import re

import pytest

from convcheck.core.findings import NEEDS_REFERENCE

PROGRAM = """\
import os, sys, torch
if os.environ.get("RANK", "0") == "0":
    print(file=open("launches", "a"))
given = dict(word.partition("=")[::2] for word in sys.argv[1:])
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
if "zeros_at" in given:
    model[0].register_forward_pre_hook(lambda module, inputs: inputs[0] / inputs[0].std(1, keepdim=True))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(torch.distributed.get_rank())
if "softmax" in given:
    model.append(torch.nn.Softmax(1))
if "compiled" in given:
    model = torch.compile(model, backend="eager")
    assert isinstance(model._orig_mod, torch.nn.Sequential)
if "to_numpy" in given:
    model[0].register_forward_hook(lambda module, inputs, output: print(output.detach().numpy().size))
dtype = torch.float16 if "fp16" in given else torch.bfloat16
scaler = torch.amp.GradScaler("cpu", 2.0**19, enabled="fp16" in given)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for step in range(1, int(given.get("steps", 100)) + 1):
    x = torch.randn(64, 16)
    x[0] *= step != int(given.get("zeros_at", 0))
    with torch.autocast("cpu", dtype, enabled="bf16" in given or "fp16" in given):
        logits = model(x[:, :3] if step == int(given.get("crash_at", 0)) else x).float()
    loss = torch.nn.functional.cross_entropy(logits, x[:, :4].argmax(1))
    if step >= int(given.get("log_from", 1000)):
        loss = loss + (logits - 100).log().mean()
    if step >= int(given.get("sqrt_from", 1000)) or step == int(given.get("sqrt_at", 0)):
        loss = loss + (logits * 0).sqrt().mean()
    if "guard" in given and not torch.isfinite(loss):
        if given["guard"] == "raise":
            raise RuntimeError("the loss is NaN")
        continue
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


@pytest.fixture
def check(cli, forked, tmp_path):
    """Return a function that checks the program, and gives the command's outcome and the number of launches."""
    (tmp_path / "counts.py").write_text(PROGRAM)

    def run(flags, words="", launcher="python", subcommand="check"):
        (tmp_path / "launches").write_text("")
        done = cli(subcommand, *f"--writable launches {flags} -- {launcher} counts.py {words}".split())
        return done, len((tmp_path / "launches").read_text())

    return run


@pytest.mark.parametrize(("flags", "words"), [("", "bf16"), ("--precision bf16", "")])
def test_a_healthy_program_starts_as_often_as_was_announced(cli, check, flags, words):
    done, launches = check(f"--steps 12 {flags}", words)
    result = cli.results()["bf16"]
    assert (done.returncode, result["not_checked"], "the loss curve" in result["checks"]) == (0, [], True), done.stdout
    # The fixture leaves out the test of a forked run.
    assert launches + 1 == int(re.search(r"about (\d+) times", done.stdout)[1]) <= 6


@pytest.mark.parametrize(("flags", "words"), [("", "bf16 compiled"), ("--precision bf16", "compiled")])
def test_a_healthy_compiled_program_starts_six_times(cli, check, flags, words):
    done, launches = check(f"--steps 12 {flags}", words)
    result = cli.results()["bf16"]
    assert (done.returncode, result["findings"], result["not_checked"]) == (0, [], []), done.stdout
    assert launches + 1 == 6  # the fixture leaves out the test of a forked run


def test_a_compiled_reference_is_probed_if_it_may_share_a_fault_of_the_case(cli, check):
    done, launches = check("--steps 12", "bf16 compiled softmax")
    severities = {x["cause"]: x["severity"] for x in cli.results()["bf16"]["findings"]}
    assert (done.returncode, severities["double-softmax"]) == (0, "warning"), done.stdout
    assert launches + 1 == 7


@pytest.mark.parametrize("words", ["fp16", "bf16 steps=10"])
def test_skipped_steps_and_an_early_end_each_cost_one_more_launch(check, words):
    done, launches = check("--steps 12", words)
    assert (done.returncode, launches) == (0, int(re.search(r"about (\d+) times", done.stdout)[1])), done.stdout


@pytest.mark.parametrize(
    ("flags", "words", "precision", "steps"),
    [
        ("", "bf16", "bf16", 40),
        ("--steps 12", "fp16", "fp16", 12),
        ("", "steps=15", "bf16", 15),
        ("--precision fp16 --steps 12", "", "fp16", 12),
    ],
)
def test_a_quick_check_has_every_probe_in_one_launch(cli, check, flags, words, precision, steps):
    done, launches = check(f"--quick {flags}", words)
    result = cli.results()[precision]
    assert (done.returncode, launches, result["findings"], result["steps"]) == (0, 1, [], steps), done.stdout
    assert {"operators against fp32", "modules against fp32 copies"} <= set(result["checks"])
    assert ("gradient underflow" in result["checks"], len(result["loss_gap_steps"]) >= 3) == (precision == "fp16", True)
    assert [x["check"] for x in result["not_checked"]] == [NEEDS_REFERENCE]
    assert "is safe to switch on," not in done.stdout
    assert ("--precision fp16." in done.stdout) == (words == "steps=15")


def test_the_suggested_commands_leave_out_an_acceptance_that_matched_nothing(check):
    done, _ = check("--steps 12 --accept double-softmax@* --accept non-finite@gone", "bf16 softmax")
    (init,) = re.findall("convcheck init .*", done.stdout)
    assert ("double-softmax@*" in init, "gone" in init) == (True, False), done.stdout


def test_a_quick_check_takes_one_launch_for_each_precision(cli, check):
    done, launches = check("--quick --steps 8 --precision bf16,fp16")
    assert (done.returncode, launches, list(cli.results())) == (0, 2, ["bf16", "fp16"]), done.stdout


def test_a_quick_check_says_that_it_did_not_compile(cli, check):
    done, launches = check("--quick --steps 8", "bf16 compiled")
    result = cli.results()["bf16"]
    assert (done.returncode, launches, result["findings"]) == (0, 1, []), done.stdout
    assert "compiled code" in [x["check"] for x in result["not_checked"]]


@pytest.mark.parametrize(("fault", "code"), [("log_from", ".log()"), ("sqrt_from", ".sqrt()")])
def test_the_origin_of_a_nan_comes_from_the_same_launch(cli, check, fault, code):
    done, launches = check("--quick --steps 12", f"bf16 {fault}=6")
    finding = cli.results()["bf16"]["findings"][0]
    assert (done.returncode, launches, finding["cause"], finding["step"]) == (1, 1, "non-finite", 6), done.stdout
    assert code in finding["source_text"]


@pytest.mark.parametrize(
    ("words", "exit_code", "step", "code"),
    [
        ("guard=raise zeros_at=6", 1, 6, ".std("),
        ("guard=raise zeros_at=1 bf16", 1, 1, ".std("),
        ("guard=raise log_from=6 bf16", 1, 6, ".log()"),
        ("guard=skip log_from=6 bf16", 1, 6, ".log()"),
        ("guard=skip zeros_at=6 bf16", 0, 6, ".std("),
    ],
)
def test_so_does_that_of_a_loss_that_never_reaches_backward(cli, check, words, exit_code, step, code):
    done, launches = check("--quick --steps 12", words)
    finding = cli.results()["bf16"]["findings"][0]
    assert (done.returncode, launches, finding["cause"], finding["step"]) == (exit_code, 1, "non-finite", step)
    assert code in finding["source_text"]


def test_a_nan_that_does_not_recur_is_left_to_the_full_check(cli, check):
    done, launches = check("--quick --steps 12", "bf16 sqrt_at=6")
    finding = cli.results()["bf16"]["findings"][0]
    assert (done.returncode, launches, finding["step"], finding["source"]) == (1, 1, 6, None), done.stdout
    assert "Remove --quick" in finding["message"]


@pytest.mark.parametrize(
    ("words", "case", "error"),
    [
        ("bf16 crash_at=1", "fp32", "cannot be multiplied"),
        ("bf16 crash_at=7", "bf16", "cannot be multiplied"),
        ("to_numpy", "bf16", "BFloat16"),  # only the forced precision makes it fail, in step 2
    ],
)
def test_a_program_that_crashes_is_not_started_again(cli, check, words, case, error):
    done, launches = check("--quick", words)
    result = cli.results()[case]
    assert (launches, result["outcome"], result["force_amp"]) == (1, "error", words == "to_numpy"), done.stdout
    assert error in result["reason"]


@pytest.mark.slow
def test_two_ranks_are_forced_and_checked_in_one_launch(cli, check):
    done, launches = check("--quick", launcher="torchrun --nproc-per-node 2")
    result = cli.results()["bf16"]
    assert (done.returncode, launches, result["findings"], result["steps"]) == (0, 1, [], 40), done.stdout
    assert "agreement between ranks" in result["checks"]


def test_fix_makes_a_full_check_even_if_asked_to_be_quick(cli, check):
    done, _ = check("--quick --steps 12", "bf16", subcommand="fix")
    assert (done.returncode, "the loss curve" in cli.results()["bf16"]["checks"]) == (0, True), done.stdout


@pytest.mark.parametrize(
    ("flags", "expected", "reason"),
    [("--precision fp16", 1, "already trains in bf16"), ("--reference other", 0, "cannot use --reference")],
)
def test_a_quick_check_refuses_what_it_cannot_do(check, flags, expected, reason):
    done, launches = check(f"--quick --steps 4 {flags}", "bf16")
    assert (done.returncode, launches, reason in done.stdout) == (2, expected, True)
