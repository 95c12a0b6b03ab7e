"""Flags from the command line, from a YAML file and from Python."""

import os
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import tyro
import yaml

from .messages import explained, require
from .stored import CHECKPOINT


def parse(kind: Any, flags: list[str], description: str | None = None) -> Any:
    """The command line wins over --config, and that over the flags that another flag `implies`.

    All go through tyro, so 3e-6 is a number in YAML.
    """
    read = partial(tyro.cli, kind, description=description, use_underscores=True)
    args = read(args=flags)
    values = read_config(kind, Path(args.config), args.resume) if args.config else {}
    flags = [*as_flags(kind, values), *flags, "--config=None"]
    for flag in fields(kind):
        if "implies" in flag.metadata and (getattr(args, flag.name) or values.get(flag.name)):
            flags = [*flag.metadata["implies"].split(), *flags, f"--no-{flag.name}"]
    return read(args=flags)


def parse_values(kind: Any, values: dict) -> Any:
    with explained("bad flags", SystemExit):  # tyro prints what is wrong, and exits
        return parse(kind, [*as_flags(kind, values)])


def read_config(kind: Any, path: Path, is_resuming: bool) -> dict:
    with explained(f"cannot read --config {path}"):
        data, values = path.read_bytes(), {}
        aliases = sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(data))
        require(aliases <= 32, "it has more than 32 aliases")  # nested ones grow exponentially
        typed = yaml.safe_load(data) or {}  # this turns 007 into 7, so values are taken as the nodes spell them
        require(isinstance(typed, dict), "it must have lines of NAME: VALUE")
        root: Any = yaml.compose(data) or yaml.MappingNode("", [])
        require(len({key.value.replace("-", "_") for key, _ in root.value}) == len(root.value), "a key appears twice")
        yaml.SafeLoader("").flatten_mapping(root)  # this puts what `<<:` merges before the file's own keys
        for key, node in root.value:
            name = key.value.lstrip("-").replace("-", "_")
            problem = f"unknown key {key.value}. Is it another script's, or TRL's (see docs/trl.md)?"
            require(name in kind.__dataclass_fields__, problem)
            nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
            require(all(isinstance(x, yaml.ScalarNode) for x in nodes), f"{name} must be a value or a list of values")
            is_spelt = typed[key.value] is not None and not isinstance(getattr(kind, name, None), bool)
            spelt = [x.value for x in nodes] if isinstance(node, yaml.SequenceNode) else node.value
            values[name] = spelt if is_spelt else typed[key.value]
    has_run = any(path.with_name(name).exists() for name in (CHECKPOINT, "metrics.jsonl"))
    if is_resuming and has_run and path.name == "args.yaml":
        values["output_dir"] = path.parent  # a run continues where it is now, even if it was moved
    return values


def as_flags(kind: Any, values: dict) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif isinstance(value, list | tuple):
            yield from [f"--{name}", *map(str, value)]
        elif value is not None or "None" in str(kind.__dataclass_fields__[name].type):
            yield f"--{name}={os.path.expanduser(value) if str(value).startswith('~/') else value}"
