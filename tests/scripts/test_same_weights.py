"""A command that a script accepts gives the runner's weights. Every flag that is not named has its default."""

import json
import shutil

import pytest
from both_ways import PROMPTS, assert_agree, assert_same_result, defaults, model, reward_model, rows, run, turns

import tiny

each_rl = pytest.mark.parametrize("script", tiny.RL)


@pytest.mark.parametrize(
    ("form", "family", "bos"),
    [("text", "gpt2", False), ("text", "llama", True), ("chat", "gpt2", True), ("chat", "llama", False)],
)
def test_text_and_chats(script, form, family, bos):
    """PPO and GRPO are scored by a model from reward_model.py, as in the pipeline."""
    values = defaults(script, rows(script, form), model_name_or_path=model(family, bos))
    if script in tiny.RL:
        values |= {"reward_fn": None, "reward_model_path": reward_model(family, bos, form)}
    own, runners = assert_agree(script, values)
    assert any(name.startswith("eval/") for name in own.metrics[-1])
    if script in tiny.RL:
        assert [x["response"] for x in own.samples] == [x["response"] for x in runners.samples]
        assert 0.1 < own.metrics[0]["objective/stop_rate"] < 0.9


REWARDS = {
    "a function of a column": lambda: {"reward_fn": f"{tiny.HOOKS}:from_column"},
    "a model and a function": lambda: {"reward_model_path": reward_model()},
    "a decoder from elsewhere": lambda: {"reward_fn": None, "reward_model_path": model("llama", True, labels=1)},
    "an encoder's class": lambda: {
        "reward_fn": None,
        "reward_model_path": tiny.model("bert", "encoder", 2),
        "reward_label": "LABEL_1",
    },
    "a penalty without EOS": lambda: {"missing_eos_penalty": 0.5},
    "a score without EOS": lambda: {"reward_model_path": reward_model(), "missing_eos_score": -2},
    "no rule without EOS": lambda: {"reward_model_path": reward_model(), "missing_eos_penalty": "None"},
    "no stop token": lambda: {"reward_model_path": reward_model(), "stop_token": "none"},
}


@each_rl
@pytest.mark.parametrize("reward", REWARDS)
def test_each_kind_of_reward(script, reward):
    values = defaults(script, **REWARDS[reward]())
    if reward == "a function of a column":  # alone, it would be the same throughout a group
        values["reward_model_path"] = reward_model()
    assert_agree(script, values)


@each_rl
def test_a_second_step_with_a_function_alone(script):
    assert_agree(script, defaults(script, total_episodes=1024))


def test_a_separate_critic():
    judge = reward_model()
    assert_agree("ppo", defaults("ppo", reward_fn=None, reward_model_path=judge, value_model_path=judge))


def test_a_tokenizer_without_tokenizer_json(script, tmp_path):
    folder = shutil.copytree(tiny.model(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    tiny.tokenizer().backend_tokenizer.model.save(str(folder))
    added = {str(256 + 4 + i): {"content": x, "special": True} for i, x in enumerate(["<eos>", "<s>", "<end>"])}
    settings = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": added}
    settings |= dict.fromkeys(["eos_token", "bos_token", "unk_token"], "<eos>")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_agree(script, defaults(script, model_name_or_path=folder))


def pair(prompt):
    return {"chosen": turns(prompt, "a b"), "rejected": turns(prompt, "c")}


@pytest.mark.parametrize(
    ("script", "row"),
    [
        ("sft", lambda x: {"text": f"{x} a b"}),
        ("sft", lambda x: {"text": f"{x} c" * 40}),
        ("sft", lambda x: {"prompt": turns(x, "c", "a"), "completion": turns("", "b")[1:]}),
        ("reward_model", lambda x: {"prompt": x, "chosen": f"{x} a", "rejected": f"{x} c", "margin": len(x) / 4}),
        ("reward_model", pair),
        ("dpo", lambda x: {"prompt": x} | pair(x)),
        ("dpo", lambda x: {"prompt": x, "chosen": " a" * (70 if x[:2] == "cc" else 1), "rejected": " c"}),
        ("grpo", lambda x: {"messages": [{"role": "system", "content": "c"}, *turns(x, "a")]}),
    ],
    ids=["text", "cut", "last turn", "margins", "whole chats", "with a prompt", "some too long", "messages"],
)
def test_other_forms_of_rows(script, row):
    assert_agree(script, defaults(script, [row(x) for x in PROMPTS]))


def test_the_other_flags_mean_the_same(script):
    flags = {"seed": 3, "weight_decay": 0.1, "max_grad_norm": 0.1, "warmup_steps": 2, "micro_batch_tokens": 40}
    flags |= {"batch_size": 8, "eval_steps": 1, "eval_samples": 64} | tiny.length(script, 3, 8)
    flags |= {"eval_group_size": 2, "num_mini_batches": 2, "temperature": 1.3} if script in tiny.RL else {}
    flags |= {
        "sft": {"train_on_prompt": True, "max_length": 6},
        "reward_model": {"normalize_on": "all", "normalize_std": True, "center_rewards_coefficient": 0.1},
        "dpo": {"beta": 0.5, "max_length": 11},
        "ppo": {"kl_target": 0.01, "kl_horizon": 8, "whiten_rewards": True, "max_prompt_length": 3},
        "grpo": {"group_size": 4, "kl_coef": 0, "num_ppo_epochs": 2},
    }[script]
    assert_agree(script, defaults(script, **flags))


def test_a_limit_on_evaluation_picks_the_same_prompts():
    data = [{"prompt": prompt, "completion": " a" + " c" * (i % 3)} for i, prompt in enumerate(PROMPTS)]
    assert_agree("sft", defaults("sft", data, eval_samples=4))


def test_the_flags_that_a_script_stores_repeat_its_run_both_ways(script):
    first = run(tiny.PLAIN[script], tiny.flags(script))
    for module in (tiny.PLAIN[script], tiny.SCRIPTS[script]):
        assert_same_result(first, run(module, {"config": first.folder / "args.yaml"}))
