"""The files by which a run is resumed."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import safetensors.torch
from torch import Tensor

from .flags import Args
from .messages import explained, require

CHECKPOINT = "checkpoint.safetensors"
AFTER_DIVERGING = "start a new run in another --output_dir, with a lower --learning_rate or with --dtype float32"


def checkpoint_metadata(args: Args) -> dict[str, str]:
    """It is empty if the run has no checkpoint."""
    if not (path := Path(args.output_dir, CHECKPOINT)).exists():
        return {}
    with explained(f"cannot resume from {path}"), safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def how_to_resume(args: Args) -> str:
    return f'continue with --config "{args.output_dir}/args.yaml" --resume'


def write_whole(path: Path, write: Callable) -> None:
    """Write a file aside and then rename it, so that a kill or a full disk leaves the old one whole."""
    aside = path.with_name(".unfinished")
    with explained(f"cannot write {path}"), ExitStack() as at_end:
        at_end.callback(aside.unlink, missing_ok=True)
        write(aside)
        with aside.open("rb+") as file:
            os.fsync(file.fileno())
        aside.replace(path)


def require_finite(weights: Iterable[Tensor]) -> None:
    require(all(x.isfinite().all() for x in weights), f"the weights are not finite: {AFTER_DIVERGING}")
