"""Verdicts on whole files, in the layouts of real tools."""

import json
import math

import numpy as np
import pytest

from convcheck.logs import readers, verdict
from convcheck.logs.curves import Choice, extract_log
from convcheck.logs.model import Unreadable

FALLING = (0.6 + 2 * np.exp(-np.arange(40) / 12) + np.random.default_rng(0).normal(0, 0.02, 40)).round(4).tolist()


@pytest.fixture
def judge(tmp_path):
    def read(text, choice):
        (tmp_path / "train_loss").write_text(text)
        (table,) = readers.read(tmp_path / "train_loss", None, choice.named)
        return extract_log("log", table, choice)

    def result(text, reference=None, **named):
        choice = Choice(**named)
        references = [verdict.Reference.of(read(reference, choice))] if reference else []
        case, _ = verdict.judge(read(text, choice), references)
        return case.outcome, [(x.cause, x.where, x.step) for x in case.findings]

    return result


def trainer_state(losses, norms=None, every=10):
    history = [{"step": every * at, "loss": loss} for at, loss in enumerate(losses, 1)]
    for entry, norm in zip(history, norms or [], strict=False):
        entry["grad_norm"] = norm
    return json.dumps({"log_history": history})


def table(**columns):
    rows = enumerate(zip(*columns.values(), strict=True))
    return f"epoch,{','.join(columns)}\n" + "".join(f"{at},{','.join(map(str, row))}\n" for at, row in rows)


@pytest.mark.parametrize(("alive", "dead", "every"), [(37, 3, 10), (0, 4, 5), (5, 1, 500), (0, 1, 500)])
def test_the_trainers_zero_beside_a_nan_norm_is_a_nan_loss(judge, alive, dead, every):
    text = trainer_state(FALLING[:alive] + [0.0] * dead, [1.0] * alive + [math.nan] * dead, every)
    assert judge(text) == ("failed", [("non-finite", "loss", every * (alive + 1))])


def test_the_trainers_console_output_shows_the_same_death(judge):
    entries = [(2.5, 1), (2, 1), (1.5, 1), (0, "nan")]
    text = "".join(f"{{'loss': '{x}', 'grad_norm': '{y}', 'epoch': '{at / 2}'}}\n" for at, (x, y) in enumerate(entries))
    assert judge(text) == ("failed", [("non-finite", "loss", 1.5)])


def test_a_drop_to_zero_fails_with_no_gradient_norm_and_convergence_to_zero_does_not(judge):
    assert judge(trainer_state([*FALLING[:9], 0.0], every=500)) == ("failed", [("collapse", "loss", 5000)])
    assert judge(trainer_state([2, 0.3, 0.01, 0.0002, 0.0, 0.0], every=500)) == ("passed", [])


def test_a_policy_loss_of_zero_with_a_skipped_step_is_not_dead(judge):
    assert judge(trainer_state([0.0] * 4, [math.nan, 1, 1, 1])) == ("passed", [])


@pytest.mark.parametrize(("count", "every", "outcome"), [(1, 1, "passed"), (1, 500, "error"), (2, 500, "failed")])
def test_final_nan_norms_are_weighed_by_the_steps_that_they_cover(judge, count, every, outcome):
    assert judge(trainer_state(FALLING, [1.0] * (40 - count) + [math.nan] * count, every))[0] == outcome


def test_megatron_leaves_a_nan_loss_out_of_its_line(judge):
    alive = "".join(f"iteration {at}0/ 900 | lm loss: {x:E} | loss scale: 1.0 |\n" for at, x in enumerate(FALLING))
    dead = "".join(f"iteration {at}0/ 900 | loss scale: 1.0 | number of nan iterations: 10 |\n" for at in range(40, 50))
    assert (judge(alive)[0], judge(alive + dead)[0]) == ("passed", "error")


@pytest.mark.parametrize("named", [{}, {"metric": "train/box_loss"}, {"metric": "val/box_loss"}])
def test_a_nan_in_any_loss_fails_whichever_is_named(judge, named):
    columns = {"train/box_loss": FALLING, "train/cls_loss": FALLING[:30] + [math.nan] * 10, "val/box_loss": FALLING}
    assert judge(table(**columns), **named) == ("failed", [("non-finite", "train/cls_loss", 30)])


def test_each_of_several_losses_is_judged_and_one_that_is_switched_off_is_not(judge):
    assert judge(table(box_loss=FALLING, cls_loss=FALLING, mask_loss=[0] * 40)) == ("passed", [])
    blown_up = FALLING[:30] + [x + 4 for x in FALLING[30:]]
    assert judge(table(box_loss=FALLING, cls_loss=blown_up)) == ("failed", [("blow-up", "cls_loss", 30)])


@pytest.mark.parametrize(
    ("box_factor", "cls_factor", "outcome"), [(4, 1, "passed"), (4, 4, "failed"), (1000, 1, "failed")]
)
def test_one_held_out_loss_may_rise_while_another_improves(judge, box_factor, cls_factor, outcome):
    box, cls = (FALLING[:10] + [factor * FALLING[9]] * 30 for factor in (box_factor, cls_factor))
    held_out = {"val_box_loss": box, "val_cls_loss": FALLING if cls_factor == 1 else cls}
    found, findings = judge(table(box_loss=FALLING, cls_loss=FALLING, **held_out))
    assert found == outcome and findings[0] == ("held-out", "val_box_loss", 10)


def test_each_of_several_losses_meets_its_namesake_in_the_reference(judge):
    doubled = [2 * x for x in FALLING]
    reference = table(cls_loss=doubled, box_loss=FALLING)
    assert judge(table(box_loss=FALLING, cls_loss=doubled), reference) == ("passed", [])
    outcome, findings = judge(table(box_loss=FALLING, cls_loss=[x + 2 for x in doubled]), reference)
    assert outcome == "failed" and findings[0][:2] == ("curve", "cls_loss")


@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (1000, "failed")])
def test_a_generators_loss_may_rise_but_not_explode(judge, factor, outcome):
    rising = [(4 - x) * (factor if at >= 30 else 1) for at, x in enumerate(FALLING)]
    found, findings = judge(table(d_loss=FALLING, g_loss=rising))
    assert found == outcome and findings[0][:2] == ("blow-up", "g_loss")


@pytest.mark.parametrize("line", ["iter {0}: loss {1}, time 310.22ms, mfu 30.00%\n", "1700000000000 {1} {0}\n"])
def test_nanogpts_output_and_an_mlflow_file_pass_with_no_flag(judge, line):
    assert judge("".join(line.format(*point) for point in enumerate(FALLING))) == ("passed", [])


def test_values_that_a_restart_replaced_get_a_warning_if_they_failed_or_are_many(judge):
    def restart(first, second):
        return judge(table(loss=first) + table(loss=second))

    blown_up = FALLING[:10] + [5 * x for x in FALLING[10:]]
    assert restart(blown_up, FALLING[:3]) == ("passed", [("blow-up", "loss", 10), ("inconclusive", "loss", 39)])
    assert restart(FALLING, FALLING[:3]) == ("passed", [("inconclusive", "loss", 39)])
    assert restart(FALLING[:3], FALLING) == ("passed", [])


CONSOLE = "".join(f"iter {at}: loss {loss}\n" for at, loss in enumerate(FALLING))
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in step\n    raise ValueError(text)\n'


@pytest.mark.parametrize(
    ("tail", "outcome", "causes"),
    [
        (f"{TRACEBACK}torch.OutOfMemoryError: CUDA out of memory.", "error", []),
        (f"{TRACEBACK}ValueError: cannot convert float NaN to integer", "error", []),
        ("run.sh: line 5: 412 Killed    python train.py", "error", []),
        (f"{TRACEBACK}[rank3]: RuntimeError: found NaN in local forward loss calculation", "failed", ["non-finite"]),
        (f"{TRACEBACK}KeyboardInterrupt", "passed", ["ended-early"]),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02 ***\ntask 0: Killed", "passed", ["ended-early"]),
        (f"Exception ignored in: <function __del__>\n{TRACEBACK}AssertionError: not a child", "passed", []),
        (f"{TRACEBACK}OSError: try again\niter 40: loss 0.67", "passed", []),
        ("MeanSquaredError: 0.3", "passed", []),
    ],
)
def test_output_that_ends_in_a_crash_never_passes(judge, tail, outcome, causes):
    found, findings = judge(f"{CONSOLE}{tail}\n")
    assert (found, [cause for cause, *_ in findings]) == (outcome, causes)


def test_a_printed_table_that_ends_in_a_crash_does_not_pass(judge):
    assert judge(f"{table(loss=FALLING)}Traceback (most recent call last):\nMemoryError\n")[0] == "error"


def test_a_reference_may_have_crashed_but_not_of_a_nan(judge):
    assert judge(CONSOLE, f"{CONSOLE}{TRACEBACK}OSError: disk full\n") == ("passed", [])
    with pytest.raises(Unreadable, match="Choose a healthy run"):
        judge(CONSOLE, f"{CONSOLE}{TRACEBACK}ValueError: the loss became NaN\n")


def test_the_zero_of_a_skipped_step_is_not_the_best_loss(judge):
    assert judge(table(loss=[*FALLING[:20], 0, 0, *FALLING[22:]])) == ("passed", [])
    assert judge(table(loss=[0, 0, *FALLING[2:30], *[9 + x for x in FALLING[30:]]]))[0] == "failed"


def test_a_zero_beside_a_nan_norm_fails_though_the_loss_returns(judge):
    text = trainer_state([*FALLING[:20], 0, *FALLING[21:]], [1] * 20 + [math.nan] + [1] * 19)
    assert judge(text) == ("failed", [("non-finite", "loss", 210)])


@pytest.mark.parametrize(("end", "outcome"), [(0.004, "passed"), (5000, "failed")])
def test_a_policy_loss_may_rise_from_zero_but_not_explode(judge, end, outcome):
    found, findings = judge(
        trainer_state([round(at / 1e4, 4) for at in range(30)] + [end + at / 1e4 for at in range(9)])
    )
    assert found == outcome and findings[0][0] == "blow-up"


@pytest.mark.parametrize(
    ("losses", "norms", "outcome"),
    [
        (FALLING, [math.inf] * 40, "passed"),
        (FALLING, [1, math.nan, math.nan] * 13 + [math.nan], "passed"),
        (FALLING[:25] + [FALLING[25], FALLING[26], FALLING[25]] * 5, [1, math.nan] * 12 + [math.nan] * 16, "failed"),
        (FALLING[:10] + [FALLING[10], FALLING[11]] * 15, [1] * 10 + [math.nan] * 30, "failed"),
    ],
)
def test_an_epochs_mean_norm_is_often_not_finite_under_loss_scaling(judge, losses, norms, outcome):
    assert judge(table(train_loss=losses, train_grad_norm=norms))[0] == outcome
