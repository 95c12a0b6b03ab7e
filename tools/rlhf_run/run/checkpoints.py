"""The checkpoint: the trained weights, the optimisers' state and the run's own.

Tensors are named PARAMETER/KEY, or state/NUMBER. An optimiser's other values go with the run's state.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..devices import DEVICE, RANK
from ..messages import explained, require, say
from ..stored import CHECKPOINT, require_finite, write_whole
from .processes import like, on_host

READING = "0.6"  # the last release that changed how rows are tokenised or split


def write_checkpoint(weights: dict, owners: dict, state: dict, metadata: dict[str, str], folder: Path) -> None:
    """`owners` gives each weight's optimiser."""
    values: dict[str, Any] = {}
    for name, p in weights.items():
        values |= {f"{name}/{key}": x for key, x in {"weight": p, **owners[p].state[p]}.items()}
    others = {name: values.pop(name) for name, x in [*values.items()] if not isinstance(x, Tensor)}
    text, tensors = pack_state(state | {"$optimizer": others})
    tensors = on_host(values | tensors)
    metadata = {"format_version": "1", "step": str(state["step"]), "state": text, "reading": READING} | metadata
    if RANK == 0:
        require_finite(x for name, x in tensors.items() if name.endswith("/weight"))
        write_whole(folder / CHECKPOINT, lambda path: safetensors.torch.save_file(tensors, path, metadata))


@torch.no_grad()
def read_checkpoint(weights: dict, inputs: dict[str, str], stored: dict[str, str], folder: Path) -> tuple[dict, dict]:
    """This sets the weights. It gives the run's state, and each weight's state in its optimiser."""
    moments: dict[Tensor, dict] = defaultdict(dict)
    with explained(f"cannot resume {folder}"), safetensors.safe_open(folder / CHECKPOINT, "pt") as file:
        require(stored["format_version"] == "1", "its checkpoint needs a later release")
        values = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        state: dict = unpack_state(stored["state"], values) | {"step": int(stored["step"])}
        before = state.get("inputs", {})
        if stored.get("reading") != READING:
            say("warning: an earlier release read and split the rows otherwise, and may have trained on held-out ones")
            before = inputs | {name: x for name, x in before.items() if not name.startswith("the rows of")}
        changed = [name for name, x in inputs.items() if before.get(name) != x]
        require(not changed, f"since the checkpoint, these have changed: {', '.join(changed)}")
        for path, x in (values | state.pop("$optimizer", {})).items():
            name, key = path.split("/")
            require(name in weights, f"the checkpoint has {name}, which this run does not train")
            p = weights[name]
            if key == "weight":
                p.copy_(like(p, x))
            else:
                moments[p][key] = like(p, x) if isinstance(x, Tensor) else x
    return state, moments


def pack_state(state: dict) -> tuple[str, dict[str, Tensor]]:
    """The state as JSON, and a copy of its tensors. What JSON would change is written as {"$": kind, "of": items}."""
    tensors: dict[str, Tensor] = {}

    def packed(x: Any, name: str) -> Any:
        if isinstance(x, Tensor):
            tensors[key := f"state/{len(tensors)}"] = x.detach().clone()
            return {"$": "cpu" if x.is_cpu else "device", "of": key}
        if type(x) is dict and all(isinstance(key, str) and key != "$" for key in x):
            return {key: packed(item, f"{name}[{key!r}]") for key, item in x.items()}
        if type(x) in (dict, Counter):
            return {"$": type(x).__name__, "of": packed([*x.items()], name)}
        if type(x) in (list, tuple):
            items = [packed(item, name) for item in x]
            return items if type(x) is list else {"$": "tuple", "of": items}
        problem = f"{name} holds a {type(x).__name__}, which a checkpoint cannot keep"
        require(isinstance(x, int | float | str | None), f"{problem}. Use tensors, numbers, text, lists and dicts")
        return x

    return json.dumps(packed(state, "run.state")), tensors


def unpack_state(text: str, tensors: dict[str, Tensor]) -> dict:
    """This takes the state's own tensors out of `tensors`."""
    kinds: dict[str, Callable] = {"tuple": tuple, "dict": dict, "Counter": lambda items: Counter(dict(items))}
    kinds |= {"cpu": lambda key: tensors.pop(key).clone(), "device": lambda key: tensors.pop(key).to(DEVICE)}
    return json.loads(text, object_hook=lambda x: kinds[x["$"]](x["of"]) if "$" in x else x)
