"""Import a script, and run its method on the runner's models."""

import inspect
import sys
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from .configs import parse, parse_values
from .data.tokenizer import Text
from .devices import DEVICE, pad
from .launch import launch
from .messages import InputError, explained, require, require_positive
from .run.steps import Run
from .second_part import line_of, require_unedited
from .stages import dpo, grpo, ppo, reward_model, sft
from .values import digest, shuffled

STAGES: dict[str, Any] = {"sft": sft, "reward_model": reward_model, "ppo": ppo, "dpo": dpo, "grpo": grpo}
HELPERS = (InputError, require, require_positive, shuffled, pad, Text)  # for a copy whose second part is deleted


def load(script: str | Path) -> Any:
    """An installed script by its name, such as "ppo", or any copy by its path. It has `Args`, `parse` and `main`."""
    path = installed(str(script)) if script in STAGES else Path(script)
    with explained(f"cannot read the script {script}"):
        source = path.read_bytes()
    return imported(path.resolve(), source)


def installed(name: str) -> Path:
    """A wheel puts the scripts beside this package, and a checkout has them one folder further up."""
    beside, above = (folder / f"{name}.py" for folder in Path(__file__).resolve().parents[1:3])
    return beside if beside.exists() else above


@cache
def imported(path: Path, source: bytes) -> Any:
    module = ModuleType(f"script_{digest([path, source])}")
    sys.modules[module.__name__], module.__file__ = module, str(path)
    sys.path.append(str(path.parent))  # so that it can import a file beside it
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    if hasattr(getattr(module, "Args", None), "resume") and line_of(source) is None and hasattr(module, "cli"):
        return module  # a script of version 0.5 or before has all of the runner inside it
    is_ours = getattr(module, "SCRIPT", None) in STAGES and hasattr(module, "train")
    require(is_ours, f"{path.name} is no copy of a script: it needs `train`, and SCRIPT as one of {list(STAGES)}")
    require_unedited(source, module.SCRIPT, path.name)
    for helper in HELPERS:
        vars(module).setdefault(helper.__name__, helper)
    vars(module)["DEVICE"] = DEVICE
    return Script(module, path, source)


class Script:
    """A script's method, with the runner's flags, models, data and logs in place of its own."""

    def __init__(self, module: Any, path: Path, source: bytes) -> None:
        self.module, self.path, self.source, self.stage = module, path, source, STAGES[module.SCRIPT]
        self.Args = extended(module.Args, self.stage.Flags, self)

    def __reduce__(self) -> tuple:
        return load, (self.path,)

    def parse(self, flags: list[str]) -> Any:
        return parse(self.Args, flags, self.module.__doc__)

    def main(self, args: Any) -> None:
        try:
            with launch(args, self.module.SCRIPT) as args:
                models = self.stage.Models(self.module, args)
                run = Run(self.module, self.source, models, args)
                models.join(run)
                with run.guard():  # which saves the work, however the loop ends
                    self.module.train(run, models, models.data.rows, args)
        except self.module.InputError as error:
            raise InputError(*error.args) from error


def extended(own: Any, flags: Any, script: Script) -> Any:
    """A dataclass with the script's flags and the runner's. Where both have one, it keeps the script's default."""

    class Both(flags, own):  # with make_dataclass, tyro would not find the comments for --help
        pass

    Both.__annotations__ = {x.name: x.type for x in fields(flags) if x.name in own.__dataclass_fields__}
    for name in Both.__annotations__:
        setattr(Both, name, getattr(own, name))
    dataclass(Both)

    class Args(Both):
        def __init__(self, **given: Any) -> None:
            """Only here is it known which values the caller gave, and so must win over a config or the demo."""
            if (given.get("config") or given.get("demo")) and len(given) < len(fields(Both)):
                given = vars(parse_values(Args, given))
            super().__init__(**given)

        def __reduce__(self) -> tuple:
            return args_of, (script, vars(self))

    Args.__init__.__signature__ = inspect.signature(Both.__init__)  # type: ignore[attr-defined]
    return Args


def args_of(script: Script, values: dict) -> Any:
    args = script.Args()
    vars(args).update(values)
    return args
