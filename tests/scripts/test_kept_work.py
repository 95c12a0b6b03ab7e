"""A script loses no work, and overwrites none."""

import signal
from itertools import count
from pathlib import Path

import pytest
import safetensors.torch
import torch
from both_ways import exit_of, normalisation
from torch.optim.optimizer import register_optimizer_step_post_hook

import rlhf_run
import tiny


@pytest.fixture(autouse=True)
def as_scripts():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with tiny.as_scripts():
        yield
    signal.signal(signal.SIGINT, handler)


def steps(script, number, **changes):
    """Flags for so many steps of one update each."""
    flags = tiny.length(script, number) | ({"num_ppo_epochs": 1} if script in tiny.RL else {})
    return tiny.flags(script, lr_scheduler_type="constant", **flags | changes)


def after_update(number, act):
    updates = count(1)
    return register_optimizer_step_post_hook(lambda *_: act() if next(updates) == number else None)


def models_in(folder):
    return sorted(path.parent.relative_to(folder).as_posix() for path in Path(folder).rglob("model.safetensors"))


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_holds_step_2(script, folder):
    """The model is in step-2/ alone, and is the one that a run of two steps finishes with."""
    assert models_in(folder) == ["step-2"]
    stopped, short = tiny.result(folder), tiny.run(script, **steps(script, 2))
    stopped.folder /= "step-2"
    weights = safetensors.torch.load_file(stopped.folder / "model.safetensors")
    torch.testing.assert_close(weights, short.weights, atol=0, rtol=0)
    assert normalisation(stopped) == normalisation(short) and (stopped.folder / "tokenizer.json").exists()


def test_the_latest_model_is_saved_as_the_run_goes_and_the_finished_one_replaces_it(script):
    values, found = steps(script, 5, save_steps=2), []
    with register_optimizer_step_post_hook(lambda *_: found.append(models_in(values["output_dir"]))):
        tiny.run(script, **values)
    assert found == [[], [], ["step-2"], ["step-2"], ["step-4"]] and models_in(values["output_dir"]) == ["."]


def test_an_error_keeps_its_traceback_and_the_model(script):
    values = steps(script, 9)
    with after_update(2, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        tiny.run(script, **values)
    assert_holds_step_2(script, values["output_dir"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_saves_the_model_and_ends_with_one_line(script, number):
    def send():
        assert callable(signal.getsignal(number))  # or else the signal would end pytest
        signal.raise_signal(number)

    values = steps(script, 9)
    with after_update(2, send):
        line = exit_of(script, values)
    assert "Stopped" in line and "\n" not in line
    assert_holds_step_2(script, values["output_dir"])


def test_weights_that_are_not_finite_do_not_replace_a_saved_model(seen):
    values = steps("sft", 9, save_steps=1)
    spoil = after_update(3, lambda: next(seen.runs[0].models.policy.parameters()).data.fill_(torch.nan))
    with spoil, tiny.refused("not finite"):
        tiny.run("sft", **values)
    assert_holds_step_2("sft", values["output_dir"])


def test_a_folder_that_is_not_empty_is_left_as_it_is(script, tmp_path):
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-1/notes.txt").write_text("mine")
    before = files_in(tmp_path)
    assert "--output_dir" in exit_of(script, steps(script, 1, output_dir=tmp_path))
    assert files_in(tmp_path) == before


def test_a_run_leaves_the_folder_alone_if_another_has_taken_it_since_the_start(tmp_path):
    before = {}

    def another_run():
        (tmp_path / "step-100").mkdir()
        for name in ("args.yaml", "step-100/model.safetensors"):
            (tmp_path / name).write_text("the other run's")
        before.update(files_in(tmp_path))

    with after_update(1, another_run):
        assert "args.yaml" in exit_of("sft", steps("sft", 3, output_dir=tmp_path))
    assert files_in(tmp_path).keys() == before.keys() and files_in(tmp_path) == before


def test_the_runner_does_not_resume_over_a_scripts_unfinished_run():
    values = steps("sft", 9)
    with after_update(2, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        tiny.run("sft", **values)
    before = files_in(values["output_dir"])
    with tiny.refused("--output_dir"):
        tiny.run("sft", module=rlhf_run.load("sft"), resume=True, **values)
    assert files_in(values["output_dir"]) == before
