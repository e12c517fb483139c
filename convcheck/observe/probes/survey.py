"""Lists the modules that a training step calls, and the lines that call them. `convcheck fix` searches among those."""

from __future__ import annotations

from torch import nn

from convcheck.core.frames import is_library_file
from convcheck.observe.listener import Backward
from convcheck.observe.model import module_names
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.source import list_program_lines
from convcheck.trace.run_plan import RunPlan
from convcheck.trace.search import Survey


class SurveyProbe(Probe):
    name = "survey"

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        self._modules: dict[nn.Module, None] = {}
        self._models: dict[nn.Module, None] = {}
        self._calls: dict[str, None] = {}
        self._depth = 0

    def module_entered(self, module: nn.Module) -> None:
        self._modules[module] = None
        if not self._depth and next(module.parameters(), None) is not None:
            self._models[module] = None
            self._calls |= dict.fromkeys(list_program_lines())
        self._depth += 1

    def module_left(self) -> None:
        self._depth -= 1

    def backward_begins(self, backward: Backward) -> None:
        names = module_names()
        own = [x for x in self._modules if not is_library_file(_find_file_of_forward(x))]
        is_transformers = any(kind.__name__ == "PreTrainedModel" for x in self._modules for kind in type(x).__mro__)
        self.emit(
            Survey(
                modules=[names[id(x)] for x in self._modules if id(x) in names],
                models=[names[id(x)] for x in self._models if id(x) in names],
                own_modules=[names[id(x)] for x in own if id(x) in names],
                model_calls=list(self._calls),
                is_transformers=is_transformers,
            )
        )


def _find_file_of_forward(module: nn.Module) -> str:
    code = getattr(module.forward, "__code__", None)
    return code.co_filename if code else "<unknown>"
