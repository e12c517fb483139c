import pytest


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("data: digit", "Did you mean `digits`?"),
        ("data: folder", "set together"),
        ("data: digits, folder: x", "set together"),
        ("data: text", "transformer trains on text"),
        ("model: transformer, data: digits", "transformer trains on text"),
        ("classes: 5", "at least 10 classes"),
        ("data: 'my:data'", "needs `classes:`"),
        ("data_args: {a: 1}", "takes no `data_args`"),
        ("residual_gain: 0.1", "needs a ResNet"),
        ("micro_batch: 5", "must divide"),
    ],
)
@pytest.mark.parametrize("line", [2, 4])
def test_an_impossible_recipe_is_reported_once_where_it_is_written(refused, recipe, cause, line):
    ours, theirs = (recipe, "lr: 1") if line == 2 else ("lr: 1", recipe)
    [error] = refused(f"steps: 10\nrecipe: {{{ours}}}\ncases:\n  - {{name: a, recipe: {{{theirs}}}}}\n")
    assert error.startswith(f"{line}: ")
    assert cause in error


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("command: a", "needs a suite with `reference:`"),
        ("gpus: 2", "needs a suite with `reference:`"),
        ("level: O1", "cannot run in fp32"),
        ("precision: fp16, level: O0", "use O1, O2 or O3"),
        ("precision: bf16, initial_scale: 8", "needs `loss_scale: dynamic`"),
        ("precision: fp16, loss_scale: 8, growth_interval: 2", "needs `loss_scale: dynamic`"),
        ("ranks: 3", "3 ranks cannot split"),
        ("resume_at: 10", "less than `steps: 10`"),
        ("plant: {forget: scaler}", "needs `resume_at`"),
        ("plant: {miscompile: mm}", "needs `compile: xla`"),
        ("plant: {rank_gradient: 2}", "needs `ranks: 2`"),
        ("plant: {lose_state_at: 11}", "at most `steps: 10`"),
        ("precision: fp16, ranks: 2, order: [device, optimizer]", "leaves out precision, ddp"),
        ("order: [device, scheduler, optimizer]", "must come after `optimizer`"),
        ("order: [device, optimizer, compile]", "no back end"),
        ("order: [device, half, optimizer]", "must be fp16 or bf16"),
        ("order: [device, optimizer, ddp, ddp]", "may each appear only once"),
    ],
)
def test_an_impossible_case_of_the_trainer(refused, keys, cause):
    [error] = refused(f"steps: 10\nrecipe: {{micro_batch: 16}}\ncases:\n  - {{name: a, {keys}}}\n")
    assert error.startswith("4: case `a`: ")
    assert cause in error


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("precision: fp16", "needs a `command:`"),
        ("command: b, ranks: 2", "`ranks` is for the built-in trainer"),
        ("command: b, recipe: {lr: 1}", "`recipe` is for the built-in trainer"),
        ("command: b, plant: {forget: scaler}", "only in the built-in trainer"),
    ],
)
def test_an_impossible_case_of_a_command(refused, keys, cause):
    [error] = refused(f"steps: 10\nreference: {{command: a}}\ncases:\n  - {{name: a, {keys}}}\n")
    assert error.startswith("4: case `a`: ")
    assert cause in error


def test_an_order_that_is_only_wrong_is_left_for_the_run_to_expose(loaded):
    order = "optimizer ddp half device precision precision load"
    suite = loaded(f"steps: 10\nrecipe:\ncases: [{{name: a, precision: fp16, order: {order}}}]")
    assert suite.cases[0].resolved_order == order.split()
