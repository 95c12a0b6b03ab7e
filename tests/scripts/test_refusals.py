"""What a script does not take stops it before it trains, with one line that has the cause and the runner's command."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from both_ways import command_line, exit_of, model, turns

import rlhf_run.command
import tiny


def advised(script, values, cause):
    """The command that the script prints. The script must have left no file that would be in the command's way."""
    line = exit_of(script, values)
    reason, _, command = line.partition(". Use: ")
    assert "\n" not in line and cause in reason and command, line
    assert not any(Path(values["output_dir"]).glob("*"))
    return shlex.split(command)


def assert_the_runner_takes_over(script, values, cause):
    command = advised(script, values, cause)
    assert command == ["rlhf-run", str(tiny.ROOT / f"{script}.py"), *tiny.argv(values)]
    with command_line(command):
        rlhf_run.command.cli()
    assert tiny.result(values["output_dir"]).weights


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("sft", {"use_peft": True}),
        ("sft", {"dtype": "bfloat16-pure"}),
        ("reward_model", {"overlong": "keep_end"}),
        ("dpo", {"gradient-checkpointing": True}),
        ("ppo", {"num_shared_layers": 1}),
        ("grpo", {"resume": False}),
    ],
    ids=str,
)
def test_a_flag_of_the_runner(script, flags, tmp_path):
    values = tiny.flags(script, output_dir=tmp_path / "it's $my run", **flags)
    assert_the_runner_takes_over(script, values, "--" + next(iter(flags)).replace("-", "_"))


def test_the_demo():
    assert exit_of("ppo", {"demo": True}).endswith("ppo.py --demo")


@pytest.mark.parametrize("flag", ["learning_rat", "use_pef", "lora_rank"])
def test_a_mistyped_flag_is_not_sent_to_the_runner(flag, capsys):
    assert exit_of("sft", tiny.flags("sft", **{flag: 1})) == 2
    said = "".join(capsys.readouterr())
    assert f"--{flag}" in said and "rlhf-run" not in said


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"batch_size": 0}, "--batch_size"), ({"save_steps": -1}, "--save_steps"), ({"dataset_name": "no.jsonl"}, "no.j")],
)
def test_a_mistake_that_the_runner_refuses_too_is_not_sent_there(script, flags, cause):
    line = exit_of(script, tiny.flags(script, **flags))
    assert cause in line and "rlhf-run" not in line and "\n" not in line
    with tiny.refused(cause):
        tiny.run(script, **flags)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "prompt,completion\na,b\nc,d\n"),
        ("rows.txt", "one\ntwo\n"),
        ("rows.json", json.dumps(tiny.ROWS["sft"])),
        ("folder/train.jsonl", '{"text": "one"}\n'),
    ],
    ids=["csv", "txt", "json", "folder"],
)
def test_another_kind_of_file(name, text, tmp_path):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text(text)
    assert_the_runner_takes_over("sft", tiny.flags("sft", dataset_name=tmp_path / name.split("/")[0]), ".jsonl")


@pytest.mark.parametrize(
    ("script", "row", "cause"),
    [
        ("sft", {"prompt": turns("a"), "completion": "b"}, "string"),
        ("sft", {"messages": [turns("a")[0] | {"name": "Al"}, turns("a", "b")[1]]}, "messages"),
        ("sft", {"messages": json.dumps(turns("a", "b"))}, "messages"),
        ("reward_model", {"input_ids_chosen": [1, 2], "input_ids_rejected": [1, 3]}, "input_ids"),
        ("reward_model", {"chosen": "a b", "rejected": "a c"}, "prompt"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": "c"}, "no token of its own"),
        ("grpo", {"prompt": turns("a"), "tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ],
)
def test_one_unusual_row_among_many(script, row, cause):
    values = tiny.flags(script, tiny.ROWS[script] + [row], model_name_or_path=model())
    assert_the_runner_takes_over(script, values, cause)


def test_rows_that_all_have_one_prompt():
    assert_the_runner_takes_over("grpo", tiny.flags("grpo", [{"prompt": "a"}], eval_samples=128), "held out")


def test_a_chat_without_a_template():
    assert_the_runner_takes_over("sft", tiny.flags("sft", [{"messages": turns("a", "b")}]), "chat template")


def test_chats_for_a_reward_model_from_elsewhere():
    flags = {"model_name_or_path": model(), "reward_model_path": model(labels=1)}
    assert_the_runner_takes_over("grpo", tiny.flags("grpo", [{"prompt": turns("a")}], **flags), "reward model")


@pytest.mark.parametrize("script", tiny.RL)
def test_such_a_chat_is_found_before_training_though_it_is_not_in_the_first_batch(script):
    data = [{"prompt": turns("a")}] + [{"prompt": "a" + "c" * n} for n in range(15)]
    flags = {"model_name_or_path": model(), "reward_model_path": model(labels=1), "total_episodes": 32}
    assert tiny.PLAIN[script].shuffled(16, 0, 0).tolist().index(0) >= 4
    advised(script, tiny.flags(script, data, **flags), "reward model")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("async def f(responses): return [1, 2, 3, 4]", "task.py:f"),
        ("def f(responses): return [None, 2, 3, 4]", "--reward_fn"),
    ],
    ids=["async", "None"],
)
def test_an_unusual_reward_function(function, cause, tmp_path):
    (tmp_path / "task.py").write_text(function)
    assert_the_runner_takes_over("ppo", tiny.flags("ppo", reward_fn=f"{tmp_path}/task.py:f"), cause)


@pytest.mark.parametrize(
    ("script", "family", "kind", "cause"),
    [("sft", "gemma2", "bytes", "logits"), ("reward_model", "bert", "encoder", "decoder-only")],
)
def test_an_unusual_model(script, family, kind, cause):
    assert_the_runner_takes_over(script, tiny.flags(script, model_name_or_path=tiny.model(family, kind)), cause)


def test_a_tokenizer_that_splits_special_tokens(script, tmp_path):
    path = shutil.copytree(tiny.model(), tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"split_special_tokens": True}))
    advised(script, tiny.flags(script, model_name_or_path=path.parent), "splits")


def test_torchrun(script, monkeypatch):
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    values = tiny.flags(script)
    launcher = ["torchrun", "--nproc-per-node", "2", "-m", "rlhf_run", str(tiny.ROOT / f"{script}.py")]
    assert advised(script, values, "one process") == launcher + tiny.argv(values)


@pytest.mark.parametrize("script", ["sft", "grpo"])
def test_the_args_yaml_of_an_earlier_release(script, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests/released", tmp_path / "released"))
    assert_the_runner_takes_over(script, {"config": f"{script}/args.yaml", "output_dir": "new"}, "has no --")
