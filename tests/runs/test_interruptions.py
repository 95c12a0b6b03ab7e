"""Gentle failures lose no work: signals, faulty hooks, terminals, full disks, moved folders and changed models."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import traceback
from functools import partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rlhf_run
import tiny
from tiny import assert_same_run


def straight(script, flags):
    return tiny.run(script, **flags | {"output_dir": str(tiny.new_folder()), "resume": False})


def resume(script, folder, **changes):
    module = tiny.SCRIPTS[script]
    module.main(module.Args(config=str(Path(folder, "args.yaml")), resume=True, **changes))
    return tiny.result(folder)


def checkpoint_step(folder):
    with safetensors.safe_open(Path(folder, "checkpoint.safetensors"), "pt") as file:
        return int(file.metadata()["step"])


def signal_in_the_third_update(number, rank=0):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has it ignored in the background
    updates = []

    def count(*_):
        updates.append(1)
        if len(updates) == 3 and int(os.environ["RANK"]) == rank:
            os.kill(os.getpid(), number)

    register_optimizer_step_pre_hook(count)


@pytest.mark.parametrize(("script", "number"), list(zip(tiny.SCRIPTS, cycle([signal.SIGTERM, signal.SIGINT]))))
def test_a_signal_finishes_the_step_and_the_run_resumes_bit_for_bit(script, number):
    flags = tiny.flags(script, save_steps=0, eval_samples=1, **tiny.length(script, 4))
    assert tiny.exit_codes(tiny.start(script, flags, prepare=partial(signal_in_the_third_update, number))) == [1]
    assert checkpoint_step(flags["output_dir"]) == (2 if script in tiny.RL else 3)  # those update twice a step
    assert_same_run(resume(script, flags["output_dir"]), straight(script, flags))


def signal_in_the_export(number):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    save = transformers.modeling_utils.safe_save_file

    def signal_and_save(*args, **options):
        os.kill(os.getpid(), number)
        save(*args, **options)

    transformers.modeling_utils.safe_save_file = signal_and_save


@pytest.mark.parametrize(
    ("script", "number"), [("reward_model", signal.SIGTERM), ("dpo", signal.SIGHUP), ("grpo", signal.SIGINT)]
)
def test_a_signal_during_the_last_save_loses_nothing(script, number):
    flags = tiny.flags(script)
    assert tiny.exit_codes(tiny.start(script, flags, prepare=partial(signal_in_the_export, number))) == [0]
    assert checkpoint_step(flags["output_dir"]) == 2
    assert_same_run(tiny.result(flags["output_dir"]), straight(script, flags))


def test_the_handlers_are_put_back():
    before = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    tiny.run("sft")
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)] == before


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")
def test_a_signal_to_one_process_stops_both_at_the_same_step():
    flags = tiny.flags("sft", max_steps=5, fsdp=True)
    prepare = partial(signal_in_the_third_update, signal.SIGTERM, rank=1)
    assert tiny.exit_codes(tiny.start("sft", flags, processes=2, prepare=prepare)) == [1, 0]
    assert checkpoint_step(flags["output_dir"]) == 3


def wait_for_a_step(flags, is_alive):
    log = Path(flags["output_dir"], "metrics.jsonl")
    while is_alive() and not (log.exists() and log.stat().st_size):
        time.sleep(0.01)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")
def test_sigterm_to_torchrun_leaves_a_checkpoint_and_one_line():
    flags = tiny.flags("sft", max_steps=100_000, save_steps=0)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "-m", "rlhf_run", str(tiny.ROOT / "sft.py"), *tiny.argv(flags)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    wait_for_a_step(flags, lambda: process.poll() is None)
    process.terminate()
    _, errors = process.communicate(timeout=120)
    step = tiny.result(flags["output_dir"]).metrics[-1]["step"]
    assert checkpoint_step(flags["output_dir"]) == step
    (advice,) = (line for line in errors.splitlines() if "--resume" in line)
    assert f'--config "{flags["output_dir"]}/args.yaml"' in advice and step in tiny.numbers(advice)


def test_a_second_run_on_a_folder_is_refused_and_a_killed_one_leaves_no_lock():
    flags = tiny.flags("grpo", save_steps=0, lr_scheduler_type="constant")
    (child,) = tiny.start("grpo", flags | tiny.length("grpo", 100_000))
    wait_for_a_step(flags, child.is_alive)
    for is_resuming in (False, True):
        with tiny.refused(flags["output_dir"]):
            tiny.run("grpo", **flags, resume=is_resuming)
    child.kill()
    assert tiny.exit_codes([child]) == [-signal.SIGKILL]
    assert_same_run(tiny.run("grpo", **flags, resume=True), straight("grpo", flags))


def test_a_second_run_is_refused_while_the_first_is_still_loading(script, monkeypatch):
    flags, module = tiny.flags(script), tiny.SCRIPTS[script]

    def start_another(*_, **__):
        monkeypatch.undo()
        module.main(module.Args(**flags))

    monkeypatch.setattr(tiny.SCRIPTS[script].stage, "Models", start_another)
    with tiny.refused(flags["output_dir"], "another run"):
        tiny.run(script, **flags)


FAILS_AT_THE_FOURTH_CALL = """
left = [1, 2, 3]
def f(responses, **_):
    left.pop()
    return [sum(map(ord, response)) % 7 for response in responses]
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_a_reward_function_that_fails_in_the_last_evaluation_leaves_the_model(processes, tmp_path):
    if processes == 2 and torch.cuda.device_count() == 1:
        pytest.skip("two processes need two GPUs, or none")
    (tmp_path / "hook.py").write_text(FAILS_AT_THE_FOURTH_CALL)  # after one evaluation and two steps
    flags = tiny.flags("ppo", reward_fn=f"{tmp_path}/hook.py:f", eval_samples=1, save_steps=0, fsdp=processes > 1)
    assert tiny.exit_codes(tiny.start("ppo", flags, processes))[0] == 1
    out = tiny.result(flags["output_dir"])
    assert len(out.metrics) == 2 and not out.weights["transformer.ln_f.bias"].equal(torch.zeros(16))


@pytest.mark.parametrize("flag", ["preprocess", "reward_fn"])
@pytest.mark.parametrize(("bug", "error"), [("1 / 0", ZeroDivisionError), ("open('/no/such')", FileNotFoundError)])
def test_a_bug_in_a_hook_shows_its_exception_file_and_line(flag, bug, error, tmp_path):
    (tmp_path / "hook.py").write_text(f"def f(*row, **columns):\n    return {bug}")
    with pytest.raises(error) as caught:
        tiny.run("ppo", **{flag: f"{tmp_path}/hook.py:f"})
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.filename, frame.lineno) == (f"{tmp_path}/hook.py", 2)


def test_a_bug_in_an_edited_copy_shows_its_exception_file_and_line(script, tmp_path):
    source = (tiny.ROOT / f"{script}.py").read_text(encoding="utf-8")
    (tmp_path / "copy.py").write_text(
        source.replace("    for step in run.steps(", "    tpyo\n    for step in run.steps(")
    )
    for load in (rlhf_run.load, tiny.imported):
        with pytest.raises(NameError, match="tpyo") as caught:
            tiny.run(script, module=load(tmp_path / "copy.py"))
        frame = traceback.extract_tb(caught.tb)[-1]
        assert (frame.filename, frame.line) == (str(tmp_path / "copy.py"), "tpyo")


def test_a_hook_may_import_a_file_beside_it(tmp_path):
    (tmp_path / "beside_the_hook.py").write_text("TEXT = 'hi'")
    (tmp_path / "hook.py").write_text(
        "def f(row):\n    import beside_the_hook\n    return {'prompt': beside_the_hook.TEXT}"
    )
    assert tiny.first_row("ppo", preprocess=f"{tmp_path}/hook.py:f") == "hi"


def narrow_stdout():
    sys.stdout = open(os.devnull, "w", encoding="cp1252")  # noqa: SIM115


def closed_pipes():
    reader, writer = os.pipe()
    os.close(reader)
    sys.stdout, sys.stderr = os.fdopen(writer, "w"), os.fdopen(os.dup(writer), "w")


def test_a_program_may_collect_the_output_with_only_write_and_flush(monkeypatch):
    written = []
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, SimpleNamespace(write=written.append, flush=lambda: None))
    assert str(tiny.run("sft").folder) in "".join(written)


@pytest.mark.parametrize(
    ("script", "prepare"), [("dpo", narrow_stdout), ("grpo", narrow_stdout), ("sft", closed_pipes)]
)
def test_printing_never_ends_a_run(script, prepare):
    flags = tiny.flags(
        script, [row | {"prompt": f"日本語{i}"} for i, row in enumerate(tiny.ROWS[script])], eval_samples=1
    )
    assert tiny.exit_codes(tiny.start(script, flags, prepare=prepare)) == [0]
    assert_same_run(tiny.result(flags["output_dir"]), straight(script, flags))


@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move], ids=["copied", "moved"])
def test_a_run_goes_on_where_it_lies(relocate, tmp_path):
    flags = tiny.flags("sft", lr_scheduler_type="constant")
    first = tiny.run("sft", **flags | tiny.length("sft", 2))
    relocate(first.folder, tmp_path / "copy")
    longer = tiny.length("sft", 3)
    assert_same_run(resume("sft", tmp_path / "copy", **longer), straight("sft", flags | longer))
    assert not first.folder.exists() if relocate is shutil.move else len(tiny.result(first.folder).metrics) == 2


@pytest.mark.parametrize(
    ("script", "flag"),
    [(s, "model_name_or_path") for s in tiny.SCRIPTS]
    + [("ppo", "value_model_path"), ("grpo", "reward_model_path")]
    + [(s, "ref_model_path") for s in ("dpo", *tiny.RL)],
)
def test_other_weights_on_resume_are_refused_by_name(script, flag, tmp_path):
    labels = 1 if flag in ("reward_model_path", "value_model_path") else 0
    shutil.copytree(tiny.model(labels=labels), tmp_path / "model")
    folder = tiny.run(script, **{flag: str(tmp_path / "model")}).folder
    shutil.copytree(tiny.model(labels=labels, seed=1), tmp_path / "model", dirs_exist_ok=True)
    with tiny.refused(tmp_path / "model"):
        resume(script, folder)


@pytest.mark.parametrize("script", ["reward_model", "dpo"])
def test_a_lora_base_that_changes_before_the_export_is_refused_and_the_work_kept(script, tmp_path):
    base = shutil.copytree(tiny.model(), tmp_path / "base")
    flags = tiny.flags(script, model_name_or_path=str(base), use_peft=True)

    def replace_weights(*_, seed=1):
        shutil.copy(Path(tiny.model(seed=seed), "model.safetensors"), tmp_path / "new").replace(
            base / "model.safetensors"
        )

    with register_optimizer_step_pre_hook(replace_weights), tiny.refused("--resume", base):
        tiny.run(script, **flags)
    replace_weights(seed=0)
    assert_same_run(resume(script, flags["output_dir"]), straight(script, flags))


def test_a_reward_function_can_end_the_processes_that_it_starts():
    result = tiny.run("ppo", reward_fn=f"{tiny.HOOKS}:exit_code_of_a_terminated_child")
    assert result.metrics[0]["objective/scores"] == -signal.SIGTERM


@pytest.mark.parametrize(("script", "save_steps"), [("sft", 0), ("reward_model", 100), ("grpo", 100)])
def test_the_advice_after_a_full_disk_in_the_export_works(script, save_steps, monkeypatch):
    save, limits = transformers.modeling_utils.safe_save_file, resource.getrlimit(resource.RLIMIT_FSIZE)

    def full_disk(*args, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # so that the real write fails part of the way
        try:
            save(*args, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    flags = tiny.flags(script, save_steps=save_steps)
    with (
        monkeypatch.context() as patch,
        tiny.refused(f'--config "{flags["output_dir"]}/args.yaml"', "--resume", "too large"),
    ):
        patch.setattr(transformers.modeling_utils, "safe_save_file", full_disk)
        tiny.run(script, **flags)
    with pytest.raises((OSError, ValueError, safetensors.SafetensorError)):
        tiny.load(flags["output_dir"], classifier=script == "reward_model")
    assert_same_run(resume(script, flags["output_dir"]), straight(script, flags))
