import torch
from torch import nn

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
