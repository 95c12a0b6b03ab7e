"""Flags and configs: the right values, or a short refusal before any work."""

import inspect
import re
import sys
from dataclasses import fields
from itertools import cycle
from pathlib import Path

import pytest

import tiny
from rlhf_run import command

COMMON = [  # the flags, and what the refusal names
    ({"batch_size": 0}, "--batch_size"),
    ({"learning_rate": -1}, "--learning_rate"),
    ({"eval_samples": -1}, "--eval_samples"),
    ({"max_grad_norm": -1}, "--max_grad_norm"),
    ({"learning_rate": float("nan")}, "--learning_rate"),
    ({"model_name_or_path": ""}, "--model_name_or_path"),
    ({"model_name_or_path": "nobody/misspelt"}, "nobody/misspelt"),
    ({"dataset_name": "misspelt.jsonl"}, "misspelt.jsonl"),
    ({"dataset_name": "nobody/misspelt"}, "nobody/misspelt"),
    ({"dataset_train_split": "trian"}, "trian 'train' --dataset_train_split"),
    ({"dataset_eval_split": "tset", "eval_samples": 1}, "tset --dataset_eval_split"),
    ({"columns": ("prompt",)}, "--columns"),
    ({"preprocess": f"{tiny.HOOKS}:misspelt"}, "hooks.py misspelt"),
    ({"load_in_4bit": True}, "--use_peft"),
    ({"use_peft": True, "load_in_4bit": True, "load_in_8bit": True}, "--load_in_4bit --load_in_8bit"),
    ({"use_peft": True, "load_in_4bit": True, "fsdp": True}, "--use_peft --fsdp"),
    ({"fsdp": True}, "--fsdp"),
    ({"output_dir": f"{tiny.HOOKS}/out"}, "hooks.py/out"),
]
SAMPLING = [
    ({"temperature": 0}, "--temperature"),
    ({"num_ppo_epochs": 0}, "--num_ppo_epochs"),
    ({"num_mini_batches": 5}, "--num_mini_batches --batch_size"),
    ({"response_length": -1}, "--response_length"),
    ({"response_length": 128}, "--response_length 128"),
    ({"reward_fn": None}, "--reward_model_path --reward_fn"),
    ({"missing_eos_penalty": 1, "missing_eos_score": -1}, "--missing_eos_penalty --missing_eos_score"),
    ({"missing_eos_penalty": 1, "stop_token": "none"}, "--stop_token"),
    ({"stop_token": "two words"}, "--stop_token"),
]
EPOCHS = [
    ({"max_steps": -1}, "--max_steps"),
    ({"max_length": -1}, "--max_length"),
    ({"num_train_epochs": 0}, "--num_train_epochs"),
]
OWN = [
    ("ppo", {"min_response_length": 7}, "--min_response_length --response_length"),
    ("ppo", {"prompt_prefix_tokens": (5, 2)}, "--prompt_prefix_tokens"),
    ("ppo", {"gamma": 1.1}, "--gamma"),
    ("ppo", {"lam": 1.1}, "--lam"),
    ("ppo", {"kl_target": 6, "kl_horizon": 1, "batch_size": 5}, "--kl_horizon"),
    ("ppo", {"num_shared_layers": 1, "use_peft": True}, "--num_shared_layers --use_peft"),
    ("ppo", {"num_shared_layers": 2}, "--num_shared_layers 2"),
    ("dpo", {"beta": 0}, "--beta"),
    ("grpo", {"group_size": 1}, "--group_size"),
    ("grpo", {"group_size": 3}, "--group_size --batch_size"),
]
OWN += [(script, *case) for script in tiny.RL for case in SAMPLING]
OWN += [(script, *case) for script in ("sft", *tiny.PAIRS) for case in EPOCHS]


@pytest.mark.parametrize(
    ("name", "changes", "named"), [(s, *case) for s, case in zip(cycle(tiny.SCRIPTS), COMMON)] + OWN
)
def test_impossible_flags_are_refused_by_name_and_leave_no_files(name, changes, named):
    flags = tiny.flags(name, **changes)
    with tiny.refused(*named.split()):
        tiny.run(name, **flags)
    assert {path.name for path in Path(flags["output_dir"]).glob("*")} <= {".lock"}


def test_a_refused_start_does_not_block_its_folder(script):
    flags = tiny.flags(script)
    with tiny.refused("trian"):
        tiny.run(script, **flags, dataset_train_split="trian")
    assert len(tiny.run(script, **flags).metrics) == 2


@pytest.mark.parametrize("script", ["sft", *tiny.PAIRS])
def test_a_length_above_the_context_is_capped(script):
    rows = [*tiny.ROWS[script], tiny.ROWS[script][0] | {"prompt": "x" * 150}]
    found = tiny.start_up(script, rows, max_length=500)
    assert len(found.rows) == 8 and {8, 9, 128} <= found.numbers


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_reads_as_the_flags_would_and_the_command_line_wins(script, encoding, newline, tmp_path):
    text = "# Grüße\nlearning-rate: 3e-6\n\nseed: 1\nuse_peft: yes\ncolumns: [a=b, c=d]\noutput_dir: 你好 [1]\n"
    (path := tmp_path / "my [new] run.yaml").write_bytes(text.replace("\n", newline).encode(encoding))
    module = tiny.SCRIPTS[script]
    expected = module.Args(learning_rate=3e-6, seed=2, use_peft=True, columns=("a=b", "c=d"), output_dir="你好 [1]")
    assert module.parse(["--config", str(path), "--seed", "2"]) == expected


def test_numbers_and_names_in_a_config_keep_their_spelling(tmp_path):
    (path := tmp_path / "a.yaml").write_text("output_dir: 1.10\ndataset_config: 007\nseed: 010\nstop_token: no\n")
    expected = tiny.SCRIPTS["ppo"].Args(output_dir="1.10", dataset_config="007", seed=10, stop_token="no")
    assert tiny.SCRIPTS["ppo"].parse(["--config", str(path)]) == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("learning_rte: 1", ["learning_rte"]),
        ("per_device_train_batch_size: 1", ["per_device_train_batch_size", "docs/trl.md"]),
        ("seed: 1\nseed: 2", []),
        ("seed: 1\n\tbatch_size: 2", ["line 2"]),
        ("- seed", []),
    ],
)
def test_a_bad_config_names_its_cause(text, named, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with tiny.refused("a.yaml", *named):
        tiny.SCRIPTS["sft"].parse(["--config", str(tmp_path / "a.yaml")])


def test_a_config_cannot_run_code(tmp_path):
    (tmp_path / "a.yaml").write_text(f"seed: !!python/object/apply:os.mkdir ['{tmp_path}/sprung']")
    with tiny.refused("a.yaml"):
        tiny.SCRIPTS["sft"].parse(["--config", str(tmp_path / "a.yaml")])
    assert not (tmp_path / "sprung").exists()


def test_hyphens_and_underscores_both_work():
    module = tiny.SCRIPTS["sft"]
    assert module.parse(["--batch-size", "3", "--max_grad_norm=2"]) == module.Args(batch_size=3, max_grad_norm=2)


@pytest.mark.parametrize("plain", [True, False], ids=["python", "rlhf-run"])
def test_help_explains_every_flag(script, plain, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit, match="0"):
        tiny.PLAIN[script].cli() if plain else getattr(command, script)()
    shown = " ".join(capsys.readouterr().out.replace("│", " ").split())
    added = [] if plain else tiny.SCRIPTS[script].stage.Flags.__mro__[:-1]
    source = "".join(map(inspect.getsource, [*added, tiny.PLAIN[script].Args]))
    for field in fields((tiny.PLAIN if plain else tiny.SCRIPTS)[script].Args):
        comment = re.search(rf'^    {field.name}: .*(?:  # |\n    """)(\S+ \S+)', source, re.MULTILINE)[1]
        assert f"--{field.name}" in shown and comment in shown
