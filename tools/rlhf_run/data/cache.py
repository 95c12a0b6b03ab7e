"""Keep a run's tokens in its folder, so that a resume need not tokenise again.

A resume still reads the rows and runs --preprocess. A chunk's tokens are found by a digest of what that gave, and of
all else that tokenising depends on, so they cannot be stale.
"""

import hashlib
import pickle
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers

from ..flags import Args
from ..messages import InputError
from ..stored import write_whole
from ..values import digest
from .cells import Layout
from .tokenizer import Tokenizer

STORABLE = {"array", "datetime", "decimal"}  # with our own rows, the only modules whose classes the file may name


class TokenCache:
    def __init__(self, encode: Any, layout: Layout, args: Args) -> None:
        """`encode` is a `partial` that lacks only the row."""
        self.path = Path(args.output_dir, ".tokens.pickle")
        code = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
        libraries = [version(name) for name in ("transformers", "tokenizers", "jinja2", "regex")]
        settings = [encode.func.__name__, *map(described, [*encode.args, layout.forms, layout.optional])]
        self.settings = digest([code, libraries, settings])
        self.stored: dict[str, Any] = {}
        self.used: dict[str, Any] = {}
        with suppress(Exception), self.path.open("rb") as file:  # a missing or broken file only costs time
            self.stored = dict(RowsOnly(file).load())

    def key(self, chunk: Any) -> str:
        with suppress(Exception):
            return hashlib.sha256(pickle.dumps([self.settings, chunk])).hexdigest()
        return ""  # a hook has given a cell that cannot be pickled, so this chunk is not kept

    def write(self) -> None:
        self.used.pop("", None)
        if self.used.keys() != self.stored.keys():
            with suppress(InputError):  # a full disk is for the checkpoint to report
                write_whole(self.path, lambda path: path.write_bytes(pickle.dumps(self.used)))


def described(value: Any) -> Any:
    if isinstance(value, Args):
        return {name: x for name, x in vars(value).items() if name not in value.free_on_resume()}
    if isinstance(value, Tokenizer):
        return value.description()
    if isinstance(value, transformers.PreTrainedConfig):
        return value.to_json_string()
    return sorted(value) if isinstance(value, set) else value


class RowsOnly(pickle.Unpickler):
    """A folder may come from a stranger, so its file can name only plain data, and can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        if name.isidentifier() and (module in STORABLE or module.startswith("rlhf_run.data.")):
            found = super().find_class(module, name)
            if module == "array" or (isinstance(found, type) and (module in STORABLE or issubclass(found, tuple))):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no plain data")
