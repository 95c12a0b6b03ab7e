"""The command line: `rlhf-run SCRIPT FLAGS`, and `rlhf-ppo` and its siblings for the installed scripts."""

import multiprocessing
import os
import sys
from contextlib import suppress
from functools import partial

import torch

from .messages import InputError, Stopped
from .script import Script, load

USAGE = """usage: rlhf-run SCRIPT [FLAGS]

Runs the method of sft.py, reward_model.py, ppo.py, dpo.py or grpo.py, or of an edited copy of one.
It adds LoRA, several processes, more kinds of files and resuming. `rlhf-run SCRIPT --help` lists the flags."""


def cli() -> None:
    if sys.argv[1:2] in (["-h"], ["--help"]):
        return print(USAGE)
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(USAGE)
    script = sys.argv.pop(1)
    sys.argv[0] = f"rlhf-run {script}"
    run_script(script)


def run_script(name: str) -> None:
    torch.set_flush_denormal(True)  # sharp attention gives gradients below 1e-38, on which Intel CPUs are slow
    try:
        script = load(name)
        script.main(script.parse(sys.argv[1:])) if isinstance(script, Script) else script.cli()
    except InputError as error:
        sys.exit(f"error: {error}" if error.args else 0)  # without a message, the first process has given it
    except Stopped as stop:  # Python's own exit would wait for ever for a hook's pool whose workers the signal killed
        with suppress(OSError):
            if stop.code:
                print(stop.code, file=sys.stderr, flush=True)
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(1 if stop.code else 0)


sft = partial(run_script, "sft")
reward_model = partial(run_script, "reward_model")
ppo = partial(run_script, "ppo")
dpo = partial(run_script, "dpo")
grpo = partial(run_script, "grpo")
