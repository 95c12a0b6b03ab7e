"""Patched copies of the scripts, and float64 gradients from plain transformers to hold them against."""

import re
import shlex
import shutil
import subprocess
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import rlhf_run
import tiny

DIFFS = {path.stem: path.read_text() for path in sorted(tiny.ROOT.glob("recipes/variants/*.diff"))}


def script_of(name):
    return re.search(r"(?m)^\+\+\+ b/(\w+)\.py", DIFFS[name])[1]


def commands(name):
    return [shlex.split(line) for line in re.findall(r"(?m)^    patch .*", DIFFS[name].split("\n--- ")[0])]


@cache
def patched(name, steps=1):
    """The module that the first commands in the diff's header make in a copy of the project, as `python` runs it."""
    folder = tiny.new_folder()
    shutil.copy(tiny.ROOT / f"{script_of(name)}.py", folder)
    shutil.copytree(tiny.ROOT / "recipes/variants", folder / "recipes/variants")
    for command in commands(name)[:steps]:
        subprocess.run([*command, "--fuzz=0"], cwd=folder, check=True)
    return tiny.imported(folder / commands(name)[0][2])


def in_runner(name):
    return rlhf_run.load(patched(name).__file__)


def watched(script, module, rows=None, reference=None, held_out=None, **flags):
    """A run's files, with its rollouts, and its weights and gradients at each optimiser step.

    A script has no flag for another `reference` model or for rows to hold out, so these are put in from outside.
    """
    with pytest.MonkeyPatch.context() as monkeypatch, tiny.watching([module], monkeypatch) as seen:
        if reference:
            monkeypatch.setattr(module, "Models", with_reference(module.Models, reference))
        if held_out:
            monkeypatch.setattr(module, "load_data", with_held_out(module.load_data, held_out))
        out = tiny.run(script, rows, module, save_steps=0, **flags)
    return SimpleNamespace(**vars(out) | vars(seen))


def with_reference(models, folder):
    class Models(models):
        def __init__(self, args):
            super().__init__(args)
            self.reference.lm.load_state_dict(tiny.load(folder).state_dict())

    return Models


def with_held_out(load_data, rows):
    return lambda encode, args: (load_data(encode, args)[0], [encode(row) for row in rows])


def in_float64(folder, weights=None, classifier=False):
    """The model in the folder, or its architecture with the weights that a run had."""
    model = tiny.load(folder, classifier).double()
    model.load_state_dict({name.split(".", 1)[1]: x for name, x in (weights or {}).items()}, strict=False)
    return model


def assert_gradient(grads, model, loss):
    names, parameters = zip(*model.named_parameters())
    ours = {name.split(".", 1)[1]: x for name, x in grads.items()}
    expected = torch.cat([x.flatten() for x in torch.autograd.grad(loss, parameters)])
    actual = torch.cat([ours[name].flatten() for name in names])
    assert expected.norm() > 1e-3 and (actual - expected).norm() < 1e-3 * expected.norm()


def tool(prompt, response):
    return " a" * (len(prompt + response) % 3)
