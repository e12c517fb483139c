"""Wraps the few functions of torch's that have no hook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from convcheck.observe.numerics.blame import ours, theirs
from convcheck.observe.numerics.uncompiled import uncompiled


def around(name: str, *owners: Any) -> Callable[[Callable[..., Any]], None]:
    """Replaces the owners' function of that name by the decorated one, which gets the original as first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owners[0], name)
        guarded, passed_on = ours(wrapper), functools.partial(theirs, original)

        @uncompiled
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return guarded(passed_on, *args, **kwargs)

        for owner in owners:
            setattr(owner, name, wrapped)

    return replace
