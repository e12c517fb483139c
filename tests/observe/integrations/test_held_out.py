"""The held-out loss that a program computes anyway is read, and has bands."""

import re

import numpy as np
import pytest
from chosen_experiments import only_experiments

from convcheck.trace.events import HeldOut
from convcheck.trace.held_out import held_out, same_samples
from convcheck.trace.reader import Trace

NAME = "held-out loss on class labels"


def batch(total, count, samples=(0, 1), step=5):
    return HeldOut(step=step, name=NAME, total=total, count=count, samples=list(samples))


def test_batches_and_ranks_add_up():
    ranks = [Trace(probes=[batch(3, 2), batch(1, 1), batch(0, 0, step=6)]), Trace(probes=[batch(2, 3)])]
    assert held_out(ranks) == {(NAME, 5): batch(6, 6, (0, 3))}


@pytest.mark.parametrize(("logged", "kept"), [("val_Loss", False), ("accuracy", True)])
def test_a_loss_that_the_program_logs_itself_comes_first(logged, kept):
    assert bool(held_out([Trace(probes=[batch(3, 2)], metrics={logged: {5: 1.0}})])) == kept


@pytest.mark.parametrize(("a", "b", "same"), [(1e6, 1e6 + 1, False), (10.5, 10.51, True), (10.5, 11.5, False)])
def test_labels_must_be_equal_and_computed_targets_near(a, b, same):
    assert same_samples(batch(1, 2, [a]), batch(9, 2, [b])) == same


@pytest.mark.parametrize("words", ["", "inference"])
def test_it_is_what_the_program_computes(lab, words):
    run = lab.watch(f"python plain.py {words}", steps=10)
    printed = [eval(x) for x in re.findall(r"held out (.*)", (run.folder / "rank0.log").read_text())]
    read = {step: x.total / x.count for (_, step), x in held_out(run.ranks).items()}
    assert read == pytest.approx({5: np.mean(printed[0]), 10: np.mean(printed[1])})


def judge(lab, words):
    return lab.judge(f"python plain.py bf16 {words}", "python plain.py", {"steps": 10})


def test_other_batches_of_the_same_samples_pass(lab, fewer_twins):
    result = judge(lab, "eval_batch=100 inference half_loss")
    assert (result.outcome, result.failures, result.not_checked) == ("passed", [], [])


@pytest.mark.parametrize(("gain", "cause"), [("2", "held-out"), ("inf", "non-finite")])
@only_experiments()
def test_a_fault_that_only_evaluation_shows(lab, fewer_twins, gain, cause):
    lead = judge(lab, f"eval_gain={gain}").failures[0]
    assert (lead.cause, lead.step, lead.where) == (cause, 5, NAME)


@only_experiments()
def test_other_samples_are_not_compared(lab, fewer_twins):
    result = judge(lab, "held_out=32")
    assert (result.outcome, result.findings, [x.check for x in result.not_checked]) == ("passed", [], [NAME])


def test_it_counts_once_where_the_references_probes_need_a_rerun(lab):
    (lab.programs / "impure.py").write_text(
        "import runpy, torch\n"
        "class Talking(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        print('a module with a side effect')\n"
        "        return super().forward(x)\n"
        "torch.nn.Linear = Talking\n"
        "runpy.run_path('plain.py')\n"
    )
    baseline, run = lab.baseline("python impure.py", formats=(), steps=10), lab.watch("python plain.py", steps=10)
    assert held_out([baseline.reference])[NAME, 5].count == held_out(run.ranks)[NAME, 5].count
