import torch
import torch.utils.checkpoint as checkpointing

from convcheck.observe.interventions.eager import Eager


def test_checkpointing_is_switched_off_as_a_call_and_as_a_decorator(monkeypatch):
    monkeypatch.setattr(checkpointing, "checkpoint", checkpointing.checkpoint)
    for module in (torch.cuda, torch.cuda.graphs):
        monkeypatch.setattr(module, "make_graphed_callables", module.make_graphed_callables)
    Eager(keeps_checkpointing=False).install()
    calls, x = [], torch.ones(2, requires_grad=True)

    def block(x, power):
        calls.append(power)
        return x**power

    y = checkpointing.checkpoint(block, x, use_reentrant=False, power=2)
    checkpointing.checkpoint(use_reentrant=False)(block)(y, power=3).sum().backward()
    assert (calls, x.grad.tolist()) == ([2, 3], [6, 6])
