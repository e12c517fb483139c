"""`check` and `init` on a program that cannot be forced into fp32, by following what they print."""

import shlex

import pytest

from convcheck.core.errors import RunError

ASSERTS = """
import sys, torch
dtype = torch.float32 if "fp32" in sys.argv else torch.bfloat16
class Net(torch.nn.Linear):
    def forward(self, x):
        x = x.to(dtype)
        assert x.dtype == dtype or "lenient" in sys.argv, "unexpected dtype"
        return x @ self.weight.to(dtype).T
model = Net(16, 4, bias=False)
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
for step, x in enumerate(torch.randn(8, 64, 16), 1):
    torch.nn.functional.cross_entropy(model(x).float(), x[:, :4].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 5 and "breaks" in sys.argv:
        sys.exit("the data ran out")
"""


@pytest.fixture(autouse=True)
def _program(tmp_path, fewer_twins, forked):
    (tmp_path / "asserts.py").write_text(ASSERTS)


@pytest.mark.slow
def test_it_is_judged_without_a_reference_and_so_is_its_suite(cli, tmp_path):
    (tmp_path / "convcheck.yaml").write_text("init would refuse to overwrite this")
    done = cli("check", "--", "python", "asserts.py")
    result = cli.results()["bf16"]
    assert (done.returncode, result["findings"], result["steps"]) == (0, [], 8), done.stdout
    assert "into fp32" in result["not_checked"][0]["reason"] and "unexpected dtype" in done.stdout
    page = (tmp_path / "convcheck-out/report.html").read_text()
    assert result["loss_gap"] is not None and "<svg" in page
    assert "<pre>End of" in page and "Fresh baseline" not in page and "same as the baseline" not in page
    init, run = (shlex.split(line)[1:] for line in done.stdout.splitlines()[-2:])
    assert [cli(*x).returncode for x in (init, ["baseline", "refresh", run[-1]], [*run, "--strict"])] == [0, 0, 0]
    assert cli.results()["bf16"]["loss_gap"] == result["loss_gap"]


@pytest.mark.slow
def test_its_own_fp32_mode_can_be_the_reference(cli):
    done = cli("check", "--reference", "python asserts.py fp32", "--steps", 8, "--", "python", "asserts.py")
    result = cli.results()["bf16"]
    assert (done.returncode, "the loss curve" in result["checks"]) == (0, True), done.stdout
    assert "--reference 'python asserts.py fp32'" in result["reproduce"]


@pytest.mark.slow
def test_a_twin_that_fails_costs_only_the_comparison(cli, monkeypatch):
    def run_out_of_memory(*_):
        raise RunError("A twin ran out of memory.")

    monkeypatch.setattr("convcheck.judge.experiments.twins.use_own_twins", run_out_of_memory)
    done = cli("check", "--steps", 8, "--", "python", "asserts.py", "lenient")
    result = cli.results()["bf16"]
    assert (done.returncode, "out of memory" in result["not_checked"][0]["reason"]) == (0, True), done.stdout
    assert "convcheck init" not in done.stdout


@pytest.mark.slow
def test_emulated_fp8_which_forcing_cannot_switch_off_is_judged_as_fp8(cli, lab):
    done = cli("init", "--steps", 6, "--", "python", lab.programs / "float8.py", "bf16", "emulated")
    assert done.stdout.splitlines()[-2].endswith("Next:"), done.stdout
    assert cli(*shlex.split(done.stdout.splitlines()[-1])[1:]).returncode == 0
    done = cli("check", "--steps", 6, "--", "python", lab.programs / "float8.py", "bf16", "emulated")
    (result,) = cli.results().values()
    assert (done.returncode, result["precision"], "fp8 scales" in result["checks"]) == (0, "fp8", True), done.stdout


def test_it_passes_against_itself_as_a_reference_in_half_precision(cli):
    done = cli("check", "--reference", "python asserts.py", "--steps", 4, "--", "python", "asserts.py")
    result = cli.results()["bf16"]
    assert (done.returncode, result["reference_precision"], "the loss curve" in result["checks"]) == (0, "bf16", True)
    assert "tracked fp32" not in done.stdout and "force_fp32" not in done.stdout


def test_forcing_is_not_blamed_if_the_program_fails_by_itself(cli):
    done = cli("check", "--", "python", "asserts.py", "breaks")
    assert (done.returncode, "the data ran out" in cli.results()["bf16"]["reason"]) == (3, True)
    assert "Forcing" not in done.stdout and "convcheck init" not in done.stdout


def test_a_mistyped_reference_is_an_error_that_names_it(cli):
    done = cli("check", "--reference", "pyhton asserts.py", "--steps", 2, "--", "python", "asserts.py")
    assert (done.returncode, "pyhton" in done.stdout) == (3, True)


@pytest.mark.parametrize(("reference", "advice"), [("", "in quotes"), ("A=1 python a.py", "Write `env` before it")])
def test_a_reference_that_is_no_command_is_a_usage_error(cli, reference, advice):
    done = cli("check", "--reference", reference, "--", "python", "asserts.py")
    assert (done.returncode, advice in done.stdout, "`env:`" in done.stdout) == (2, True, False)
