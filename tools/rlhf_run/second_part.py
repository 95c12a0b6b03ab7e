"""Refuse a copy that was edited below its line, because the runner would not obey that edit.

second_parts.json has a digest of each definition there, in every release. The installed script cannot serve instead,
since in a checkout it may be the very file that was edited.
"""

import ast
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .messages import InputError, printable
from .values import digest

KNOWN = Path(__file__).with_name("second_parts.json")
JOBS = {  # the module that does a definition's job. Any other is in the script's stage
    "command.py": "cli __main__",
    "script.py": "main",
    "configs.py": "parse RUNNER_FLAGS",
    "messages.py": "InputError NeedsRunner Dropped require require_positive explained",
    "values.py": "digest seed_globals shuffled common_length",
    "devices.py": "DEVICE pad autocast",
    "pretrained.py": "ENCODERS context_length",
    "data/files.py": "read_splits",
    "data/rows.py": "encode_split",
    "data/held_out.py": "load_data prompt_key",
    "data/tokenizer.py": "Tokenizer",
    "data/chats.py": "split_chat is_plain_turn",
    "data/demonstrations.py": "chat_tokens",
    "data/pairs.py": "read_pair",
    "models/loading.py": "load_model",
    "models/language.py": "load_lm token_logprobs",
    "models/policies.py": "Policy states to_grid",
    "models/sampling.py": "draw output_head",
    "models/reward_models.py": "RewardModel",
    "models/reward_functions.py": "RewardFunction",
    "run/batches.py": "micro_batches MICRO_BATCH_TOKENS",
    "run/steps.py": "Run",
}


def require_unedited(source: bytes, script: str, file_name: str) -> None:
    known, line = json.loads(KNOWN.read_bytes())[script], line_of(source) or math.inf
    for name, number, code in definitions(ast.parse(source)):
        if (name in known or number > line) and digest(code) not in known.get(name, []):
            job = next((module for module, names in JOBS.items() if name in names.split()), f"stages/{script}.py")
            problem = f"{file_name} changes `{name}` in line {number}, but rlhf-run takes only the method from a script"
            advice = f"Run it with python, keep the edit within the method, or make it in rlhf_run/{job}"
            raise InputError(printable(f"{problem}. {advice}"))


def digests(source: bytes) -> dict[str, str]:
    """Of what a script defines below its line, and of the imports that this uses."""
    tree, line = ast.parse(source), line_of(source) or math.inf
    used = {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and x.lineno > line}
    return {
        name: digest(code)
        for name, number, code in definitions(tree)
        if number > line or (name in used and isinstance(code, str))
    }


def line_of(source: bytes) -> int | None:
    """The number of the line that ends the method."""
    starts = (line.startswith(b"# ==== The method ends here. Below") for line in source.splitlines())
    return next((number for number, is_it in enumerate(starts, 1) if is_it), None)


def definitions(tree: ast.Module) -> Iterator[tuple[str, int, Any]]:
    """Each name that a statement binds, with its line and its code. For an import, that is the path of the name."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            for x in node.names:
                package = x.name.split(".")[0]
                yield x.asname or package, node.lineno, x.name if x.asname else package
        elif isinstance(node, ast.ImportFrom):
            yield from ((x.asname or x.name, node.lineno, f"{node.module}.{x.name}") for x in node.names)
        else:
            yield from ((name, node.lineno, essence(node)) for name in names_of(node))


def names_of(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
        return ["__main__"]
    stored = [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    inner = (x for x in ast.walk(node) if isinstance(x, ast.FunctionDef | ast.ClassDef | ast.alias))  # as in a `try`
    stored += [getattr(x, "asname", None) or x.name for x in inner]
    return [] if is_docstring(node) else stored or [ast.unparse(node).split("(")[0][:40]]


def essence(node: Any) -> Any:
    """Code without its comments, docstrings and layout. Unlike ast.dump, it is the same in every version of Python."""
    if isinstance(node, list):
        return [essence(x) for x in node if not is_docstring(x)]
    if isinstance(node, ast.AST):
        return type(node).__name__, {name: essence(x) for name, x in ast.iter_fields(node) if x not in (None, [])}
    return node


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
