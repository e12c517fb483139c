import torch
from chosen_experiments import only_experiments
from torch import nn

from convcheck.judge.experiments.reruns import ProbeRerun
from convcheck.observe.phase import Phase


def forward(phase, model, rows=2):
    """Returns whether this forward began a training forward."""
    began = phase.is_training_forward() and phase.try_begin_forward(model)
    if phase.is_training_forward():
        phase.end_module(model, (torch.ones(rows, 4),))
    return began


def test_training_begins_at_the_first_trainable_module_with_gradients_enabled():
    phase, model = Phase(), nn.Linear(4, 4)
    with torch.no_grad():
        assert not forward(phase, model)
    assert [forward(phase, x) for x in (nn.ReLU(), model, nn.Linear(4, 4))] == [False, True, False]
    assert (phase.model, phase.has_repeated_forward) == (model, False)


def test_an_evaluation_without_no_grad_gives_way_to_the_next_training_forward():
    phase, model = Phase(), nn.Linear(4, 4)
    phase.after_step = 3
    assert forward(phase, model.eval(), rows=7)
    assert phase.after_step == 3
    assert forward(phase, model.train(), rows=2)
    assert (phase.after_step, [inputs.rows for inputs in phase.batch.values()]) == (None, [2])


def test_a_model_that_runs_twice_before_one_backward_is_noted():
    phase, model = Phase(), nn.Linear(4, 4)
    forward(phase, model)
    phase.end_forward()
    assert (forward(phase, model), phase.has_repeated_forward) == (True, False)
    assert (forward(phase, model), phase.has_repeated_forward) == (False, True)


def test_the_forward_of_a_custom_function_is_training_work_unless_its_module_runs_without_gradients():
    phase, answers = Phase(), []

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            answers.append(phase.is_training_work())
            return x

    forward(phase, nn.Linear(4, 4))
    for phase.module_had_gradients in (False, True):
        Custom.apply(torch.ones(1))
    with torch.no_grad():
        answers.append(phase.is_training_work())
    assert answers == [False, True, False]


def test_a_model_that_runs_only_under_vmap_and_grad_is_judged_with_its_data(lab):
    reference, suite = "python unusual.py transforms", {"steps": 3, "must_learn": False}
    baseline = lab.baseline(reference, [], **suite)
    assert [x.rows for x in baseline.reference.steps[0].data.values()] == [64]
    with only_experiments(ProbeRerun):
        result = lab.judge(reference, reference, suite, baseline, precision="bf16", force_amp=True)
    assert (result.outcome, result.findings, result.ran_as) == ("passed", [], "100% bf16")


def test_the_derivative_of_a_factorisation_is_not_training_work():
    phase, answers = Phase(), []
    phase.in_backward = True
    product = torch.eye(2, requires_grad=True) @ torch.eye(2)
    factor = torch.linalg.cholesky(product)
    for x in (factor, product):
        x.grad_fn.register_prehook(lambda _: answers.append(phase.is_training_work()))
    factor.sum().backward()
    assert answers == [False, True]
