"""Keeps what Python and Inductor compile in convcheck's cache. The file guard would discard it after every run."""

from __future__ import annotations

import contextlib
import importlib.util
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from convcheck.core.frames import is_library_file
from convcheck.sandbox.importing import after_import
from convcheck.sandbox.policy import cache_home

_compile = SourceFileLoader.source_to_code


def install() -> None:
    """Call this before any library is imported."""
    cache = Path(cache_home(os.environ), "convcheck").absolute()
    _cache_bytecode(cache / "bytecode" / f"{sys.implementation.cache_tag}-{sys.flags.optimize}")
    # Inductor keeps its precompiled C++ headers under TMPDIR, whatever TORCHINDUCTOR_CACHE_DIR says.
    headers = {"_HEADER_DIR": str(cache / "headers"), "_HEADER_LOCK_DIR": str(cache / "headers" / "locks")}
    after_import("torch._inductor.codecache", lambda module: vars(module).update(headers))


def _cache_bytecode(folder: Path) -> None:
    """Cache the library modules that have no valid .pyc file, as after `uv pip install` or `pip --no-compile`.

    Python's own `pycache_prefix` would also ignore the .pyc files that do exist, and compile those modules again.
    """

    def source_to_code(loader: SourceFileLoader, data: Any, path: Any, *args: Any, **options: Any) -> Any:
        # An import hook that rewrites a module passes a syntax tree, or options of its own.
        if not isinstance(data, bytes) or args or options or not is_library_file(str(path)):
            return _compile(loader, data, path, *args, **options)
        file = folder / importlib.util.source_hash(os.fsencode(path)).hex()
        source_hash = importlib.util.source_hash(data)
        with contextlib.suppress(OSError, EOFError, ValueError):
            stored_hash, code = marshal.loads(file.read_bytes())
            if stored_hash == source_hash:
                return code
        code = _compile(loader, data, path)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}")  # concurrent runs import the same modules
            draft.write_bytes(marshal.dumps((source_hash, code)))
            draft.replace(file)
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[assignment]
    sys.dont_write_bytecode = True
