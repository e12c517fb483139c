"""Passes every ATen operator of this thread, and of the backward passes that it starts, to a handler.

A `TorchDispatchMode` would do the same, but while one is active, torch treats all tensors as subclasses and takes
other paths through some composite operators and derivatives. Their results differ in the last bits. This file
registers a kernel for each operator at a dispatch key that lies below autograd, and that is normally off. Nothing
above that key can tell that it is on, so the same kernels run on the same values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from convcheck.observe.dispatch_mode import OperatorCall
from convcheck.observe.last_batch import CannotRepeat
from convcheck.observe.numerics.memory import is_out_of_memory
from convcheck.observe.tensors import in_fake_mode, stores_values_directly
from convcheck.observe.wrapping import Probing, skip_frames_of

Handler = Callable[[OperatorCall], Any]
_KEY = "Fake"
"""torch reserves this key for fake tensors in C++. Those of torch.compile are written in Python, and do not use it."""
_LEFT_ALONE = {"aten::detach", "aten::alias"}
"""torch makes their result a `Parameter` or another subclass, which fails once Python has seen it."""
_MAX_LIST_ENTRIES, _MAX_ENTRY_ELEMENTS = 8, 2**20
"""Of the tensors in a foreach operator's lists, only this many are shadowed, and only up to this size."""


class RealCall(OperatorCall):
    """An operator call of the job. It runs exactly once, whole, and with the dispatch keys that it came with."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(operator, args, kwargs)
        self._keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        self._results: list[Any] = []
        self.has_raised = False

    def run(self) -> Any:
        if not self._results:
            self.has_raised = True
            with torch._C._ForceDispatchKeyGuard(*self._keys):
                self._results.append(self.operator(*self.args, **self.kwargs))
            self.has_raised = False
        return self._results[0]

    def run_by_index(self, handler: Handler) -> Any:
        """On a GPU, the whole list decides which kernel runs. So the handlers of single entries nest around it."""
        if (entries := self.split_by_index()) is None:
            return handler(self)
        small = [x for x in enumerate(entries) if all(y.numel() <= _MAX_ENTRY_ELEMENTS for y in x[1].inputs)]
        run: Callable[[], Any] = self.run
        for index, entry in small[:: len(small) // _MAX_LIST_ENTRIES + 1]:
            entry.run = functools.partial(self._run_for_entry, run, index)  # type: ignore[method-assign]
            run = functools.partial(handler, entry)
        run()
        return self.run()

    def _run_for_entry(self, run_inner_entries: Callable[[], Any], index: int) -> Any:
        run_inner_entries()
        return None if (results := self.run()) is None else results[index : index + 1]


class Interceptor:
    """Only one can exist in a process. `on_error` is told when the handler fails, and the operator then runs anyway."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._handler: Handler | None = None
        self._on_error, self._is_in_side_pass = on_error, False
        self._key = torch._C._dispatch_key_parse(_KEY)
        self._own = torch._C.DispatchKeySet(self._key)
        self._above_kernels = torch._C._dispatch_keyset_full() - torch._C._dispatch_keyset_full_after(self._key)
        self._above_kernels = self._above_kernels.add(torch._C.DispatchKey.Python)
        skip_frames_of(self._run)
        self._libraries = {"_": torch.library.Library("_", "IMPL")}
        self._libraries["_"].fallback(torch.library.fallthrough_kernel, _KEY)
        self._registered = set(_LEFT_ALONE)
        # Higher-order operators, such as `torch.cond`, are dispatched in Python and have no fallback.
        compute_keys = torch._ops._compute_keyset
        torch._ops._compute_keyset = lambda *args: compute_keys(*args) - self._own  # type: ignore[assignment]

    def register_new_operators(self) -> None:
        """One fallback cannot serve all operators: torch fails an assertion when a tensor subclass reaches it."""
        for name in set(torch._C._dispatch_get_all_op_names()) - self._registered:
            if (namespace := name.partition("::")[0]) not in self._libraries:
                self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
            self._libraries[namespace].impl(name, functools.partial(self._run, name), _KEY)
            self._registered.add(name)

    def switch(self, handler: Handler | None) -> None:
        self._handler = handler
        torch._C._dispatch_tls_set_dispatch_key_included(self._key, handler is not None)

    def paused(self) -> Any:
        """Return a context for convcheck's own operators."""
        return torch._C._ExcludeDispatchKeyGuard(self._own)

    @contextmanager
    def side_pass(self, handler: Handler) -> Iterator[None]:
        """Intercept a computation of convcheck's own. An error of the handler then ends that computation."""
        self.switch(handler)
        self._is_in_side_pass = True
        try:
            with torch._C._SetExcludeDispatchKeyGuard(self._key, False):
                yield
        finally:
            self._is_in_side_pass = False
            self.switch(None)

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        operator = torch._library.utils.lookup_op(name)
        with self.paused(), torch._C.DisableTorchFunction():
            if (handler := self._handler) is None:
                self.switch(None)  # it was switched off in another thread, or inside a block that restored the keys
            if handler is None or Probing.active or in_fake_mode():
                return operator(*args, **kwargs)
            call = None
            try:
                call = RealCall(operator, args, kwargs)
                if self._is_in_side_pass and call.is_collective:
                    raise CannotRepeat("the model communicates with other ranks, which a side pass must not do")
                if all(stores_values_directly(x) and not x.is_meta for x in call.inputs):
                    with torch._C._ExcludeDispatchKeyGuard(self._above_kernels):
                        handler(call)
            except Exception as error:
                # If the job's own operator has run out of memory, it is tried again once the shadows are freed.
                if self._is_in_side_pass or (call and call.has_raised and not is_out_of_memory(error)):
                    raise
                self._on_error(error)
            return call.run() if call else operator(*args, **kwargs)
