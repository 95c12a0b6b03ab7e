"""Load a user's FILE.py:FUNC."""

import os
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import ModuleType

from ..messages import require


def load_function(spec: str) -> Callable:
    path, _, name = spec.rpartition(":")
    require(os.path.isfile(path), f"{spec!r} should read FILE.py:FUNC, and there is no such file")
    module = load_module(Path(path).absolute(), Path(path).read_bytes())
    require(hasattr(module, name), f"{spec!r} should read FILE.py:FUNC, and the file has no {name}")
    return getattr(module, name)


@lru_cache  # within a run, two hooks in one file share its state
def load_module(path: Path, source: bytes) -> ModuleType:
    """A real module, so that it can import a file beside it and hand its functions to a process pool."""
    module = ModuleType(f"hook_{len(sys.modules)}" if path.stem in sys.modules else path.stem)
    sys.modules[module.__name__], module.__file__ = module, str(path)
    sys.path.insert(0, str(path.parent))
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module
