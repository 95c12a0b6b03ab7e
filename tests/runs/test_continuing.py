"""A run that was stopped, copied or edited continues as it should, or is refused by name."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rlhf_run
import tiny
from tiny import assert_same_run

CONSTANT = {"lr_scheduler_type": "constant"}


def resume(script, folder, **changes):
    module = tiny.SCRIPTS[script]
    module.main(module.Args(config=f"{folder}/args.yaml", resume=True, **changes))
    return tiny.result(folder)


def checkpoint_step(folder):
    with safetensors.safe_open(f"{folder}/checkpoint.safetensors", "pt") as file:
        return int(file.metadata()["step"])


def signalled(number):
    """Sends the signal to this process in every update."""
    return register_optimizer_step_pre_hook(lambda *_: os.kill(os.getpid(), number))


@pytest.fixture
def on_hangup():
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


def test_a_closed_terminal_leaves_a_checkpoint(on_hangup):
    on_hangup(lambda *_: pytest.fail("the signal would have killed the run"))
    flags = tiny.flags("dpo", save_steps=0)
    with signalled(signal.SIGHUP), tiny.refused("--resume"):
        tiny.run("dpo", **flags)
    assert checkpoint_step(flags["output_dir"]) == 1
    assert_same_run(resume("dpo", flags["output_dir"]), tiny.run("dpo"))


def test_a_run_under_nohup_ignores_a_closed_terminal(on_hangup):
    on_hangup(signal.SIG_IGN)
    with signalled(signal.SIGHUP):
        assert len(tiny.run("sft").metrics) == 2


def test_a_reward_model_that_ends_at_the_step_where_it_stopped_is_normalised():
    flags = tiny.flags("reward_model", normalize_std=True, **CONSTANT)
    with signalled(signal.SIGTERM), tiny.refused("--resume"):
        tiny.run("reward_model", **flags, max_steps=5)
    ended = resume("reward_model", flags["output_dir"], max_steps=1).folder
    straight = tiny.run("reward_model", normalize_std=True, max_steps=1, **CONSTANT).folder
    got, expected = map(transformers.AutoConfig.from_pretrained, (ended, straight))
    assert (got.score_mean, got.score_std) == (expected.score_mean, expected.score_std) != (0, 1)


REWARD = """
calls = iter(range(99))
def f(responses, **_):
    if next(calls) == {call}:
        {fault}
    return [sum(map(ord, response)) % 7 for response in responses]
"""


@pytest.mark.parametrize("script", tiny.RL)
@pytest.mark.parametrize(
    ("fault", "error", "call", "step"),
    [("1 / 0", ZeroDivisionError, 2, 1), ("return []", None, 3, 2)],
    ids=["in a rollout", "in an evaluation"],
)
def test_a_reward_function_that_fails_leaves_the_last_whole_step(script, fault, error, call, step, tmp_path):
    flags = {"reward_fn": f"{tmp_path}/hook.py:f", "total_episodes": 12, "eval_samples": 1, "eval_steps": 2}
    flags |= {"kl_target": 0.1, "kl_horizon": 8} if script == "ppo" else {}
    (tmp_path / "hook.py").write_text(REWARD.format(call=call, fault=fault))
    with pytest.raises(error or rlhf_run.InputError):
        tiny.run(script, output_dir=str(tmp_path / "out"), **flags)
    assert checkpoint_step(tmp_path / "out") == step and tiny.result(tmp_path / "out").weights is None
    (tmp_path / "hook.py").write_text(REWARD.format(call=-1, fault=fault))
    resumed, straight = resume(script, tmp_path / "out"), tiny.run(script, **flags)
    assert all(resumed.weights[name].equal(weight) for name, weight in straight.weights.items())
    assert [row["step"] for row in resumed.metrics] == [1, 2, 3]


@pytest.mark.parametrize("script", tiny.RL)
def test_a_reward_function_that_fails_in_the_first_step_leaves_no_model(script, tmp_path):
    flags = tiny.flags(script, reward_fn=f"{tmp_path}/hook.py:f")
    (tmp_path / "hook.py").write_text(REWARD.format(call=0, fault="1 / 0"))
    with pytest.raises(ZeroDivisionError):
        tiny.run(script, **flags)
    assert not list(Path(flags["output_dir"]).glob("*.safetensors"))
    (tmp_path / "hook.py").write_text(REWARD.format(call=-1, fault="1 / 0"))
    assert len(resume(script, flags["output_dir"]).metrics) == 2


def test_a_change_to_any_one_row_is_refused(script):
    flags = tiny.flags(script, eval_samples=1, **tiny.length(script, 1))
    folder, rows = tiny.run(script, **flags).folder, tiny.ROWS[script]
    *_, column = rows[0]
    for i in range(len(rows)) if script == "sft" else [5]:
        tiny.write_rows([*rows[:i], rows[i] | {column: "other"}, *rows[i + 1 :]], Path(flags["dataset_name"]))
        with tiny.refused(flags["dataset_name"]):
            resume(script, folder)


@pytest.mark.parametrize(("script", "column"), [("grpo", "answer"), ("reward_model", "margin")])
def test_a_change_to_a_cell_that_is_not_tokenised_is_refused(script, column):
    flags = tiny.flags(script, [row | {column: 1} for row in tiny.ROWS[script]], **tiny.length(script, 1))
    folder = tiny.run(script, **flags).folder
    tiny.write_rows(
        [row | {column: 1 + (i == 5)} for i, row in enumerate(tiny.ROWS[script])], Path(flags["dataset_name"])
    )
    with tiny.refused(flags["dataset_name"]):
        resume(script, folder)


def test_a_change_to_any_one_tensor_is_refused(tmp_path):
    base = shutil.copytree(tiny.model("llama", num_hidden_layers=1), tmp_path / "base")
    folder = tiny.run("sft", model_name_or_path=str(base), max_steps=1).folder
    weights = safetensors.torch.load((base / "model.safetensors").read_bytes())
    for name, x in weights.items():
        safetensors.torch.save_file(weights | {name: x + 0.01}, base / "model.safetensors", {"format": "pt"})
        with tiny.refused(base):
            resume("sft", folder)


@pytest.mark.parametrize("flag", ["tokenizer_name", "reward_model_path"])
def test_a_tokenizer_with_other_ids_is_refused_even_if_no_prompt_has_them(flag, tmp_path):
    words = shutil.copytree(tiny.model(labels=1), tmp_path / "words")
    folder = tiny.run("grpo", total_episodes=4, **{flag: str(words)}).folder
    saved = json.loads((words / "tokenizer.json").read_bytes())
    ids = saved["model"]["vocab"]
    ids["Y"], ids["Z"] = ids["Z"], ids["Y"]
    (words / "tokenizer.json").write_text(json.dumps(saved))
    with tiny.refused("tokenizer", words):
        resume("grpo", folder)


def test_a_resume_under_other_code_says_so_and_keeps_both_copies(script, tmp_path, capsys):
    original = (tiny.ROOT / f"{script}.py").read_bytes()
    (tmp_path / "copy.py").write_bytes(edited := original + b"# an edit\n")
    copy, flags, warned = rlhf_run.load(tmp_path / "copy.py"), tiny.flags(script, resume=True, **CONSTANT), []
    for steps, module in enumerate([None, None, copy, copy], 1):
        folder = tiny.run(script, module=module, **flags | tiny.length(script, steps)).folder
        warned.append("other code" in capsys.readouterr().out)
    assert warned == [False, False, True, False]
    assert [path.read_bytes() for path in sorted(folder.glob("script*.py"))] == [original, edited]


def test_a_validation_file_that_appears_or_changes_is_refused(tmp_path):
    tiny.write_rows(tiny.ROWS["sft"], tmp_path / "train.jsonl")
    for rows in ([tiny.ROWS["sft"][0] | {"prompt": prompt}] for prompt in ("new", "newer")):
        folder = tiny.run("sft", dataset_name=str(tmp_path), eval_samples=1, **tiny.length("sft", 1)).folder
        tiny.write_rows(rows, tmp_path / "validation.jsonl")
        with tiny.refused("validation"):
            resume("sft", folder)


def test_a_changed_chat_template_is_refused(tmp_path):
    words = shutil.copytree(tiny.model(kind="chat"), tmp_path / "words")
    rows = [{"prompt": [{"role": "user", "content": "A?"}], "completion": "a"}]
    folder = tiny.run("sft", rows, tokenizer_name=str(words)).folder
    (words / "chat_template.jinja").write_text("Hi " + tiny.CHATML)
    with tiny.refused("tokenizer"):
        resume("sft", folder)


def test_a_reward_model_whose_normalisation_has_changed_is_refused(tmp_path):
    judge = shutil.copytree(tiny.model(labels=1), tmp_path / "judge")
    folder = tiny.run("ppo", reward_model_path=str(judge)).folder
    (judge / "notes.json").write_text("{}")
    resume("ppo", folder)
    shutil.copy(Path(tiny.model(labels=1, score_mean=2.0), "config.json"), judge)
    with tiny.refused(judge):
        resume("ppo", folder)


def test_flags_and_checkpoint_alone_continue_in_their_new_folder(tmp_path):
    first = tiny.run("sft", max_steps=2, **CONSTANT)
    for name in ("args.yaml", "checkpoint.safetensors"):
        shutil.copy(first.folder / name, tmp_path)
    copy, straight = resume("sft", tmp_path, max_steps=3), tiny.run("sft", max_steps=3, **CONSTANT)
    assert tiny.repeatable(copy.metrics) == tiny.repeatable(straight.metrics[2:])
    assert checkpoint_step(first.folder) == 2


def test_blank_lines_in_the_logs_do_not_stop_a_resume():
    flags = {"eval_samples": 1, "eval_steps": 1} | CONSTANT
    folder = tiny.run("sft", max_steps=2, **flags).folder
    for path in folder.glob("*.jsonl"):
        path.write_text("\n" + path.read_text().replace("\n", "\n \n") + '{"step": 3}\n\n{"st')
    assert_same_run(resume("sft", folder, max_steps=3), tiny.run("sft", max_steps=3, **flags))


def test_a_sanity_check_resumes_and_says_what_it_is(capsys):
    flags = tiny.flags("grpo", sanity_check=True, **tiny.length("grpo", 9))
    with signalled(signal.SIGTERM), tiny.refused("--resume"):
        tiny.run("grpo", **flags)
    capsys.readouterr()
    assert len(resume("grpo", flags["output_dir"]).metrics) == 3 and "--sanity_check" in capsys.readouterr().out
    with tiny.refused("--sanity_check"):
        tiny.run("grpo", **flags | {"sanity_check": False}, resume=True)


def test_the_output_folder_may_have_two_colons_in_its_name(tmp_path):
    assert_same_run(tiny.run("sft", output_dir=str(tmp_path / "a::b")), tiny.run("sft"))


def test_the_same_rows_in_another_order_are_refused(tmp_path):
    path = tiny.write_rows(tiny.ROWS["sft"], tmp_path / "rows.jsonl")
    folder = tiny.run("sft", dataset_name=path).folder
    tiny.write_rows(tiny.ROWS["sft"][::-1], tmp_path / "rows.jsonl")
    with tiny.refused(path):
        resume("sft", folder)


@pytest.mark.parametrize("part", ["lora_B", "score"])
def test_a_change_to_an_adapter_or_to_its_head_is_refused(part):
    adapter = tiny.run("reward_model", use_peft=True).folder / "adapter"
    folder = tiny.run("ppo", reward_model_path=str(adapter)).folder
    weights = safetensors.torch.load((adapter / "adapter_model.safetensors").read_bytes())
    name = next(name for name in weights if part in name)
    safetensors.torch.save_file(weights | {name: weights[name] + 1}, adapter / "adapter_model.safetensors")
    with tiny.refused(adapter):
        resume("ppo", folder)
