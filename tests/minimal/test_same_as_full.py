"""The same command gives the same weights in a short script and in the full one."""

from dataclasses import asdict

import pytest
import short
import transformers

import tiny

OTHER = {"seed": 3, "warmup_steps": 2, "max_grad_norm": 0.5, "micro_batch_tokens": 100}


def rows_of(script, is_chat):
    """24 rows of mixed lengths, in which some prompts come twice."""
    rows = [
        {key: x + (" x" * (i // 2) if key == "prompt" else "!" * i) for key, x in row.items()}
        for i in range(3)
        for row in tiny.ROWS[script]
    ]
    return [*map(short.as_chat, rows)] if is_chat else rows


def both(script, rows, **flags):
    flags = {"batch_size": 8, "eval_samples": 4} | flags
    flags |= {"total_episodes": 32} if script == "ppo" else {"num_train_epochs": 1.5}
    full, own = tiny.run(script, rows, **flags), short.run(script, rows, **flags)
    assert short.gap(full, own) < 2e-5 and len(own.metrics) > 2
    for theirs, ours in zip(full.metrics, own.metrics, strict=True):
        assert ours == pytest.approx({key: theirs[key] for key in ours}, rel=2e-4, abs=2e-4)
    if script == "ppo":
        for theirs, ours in zip(full.samples, own.samples, strict=True):
            assert ours == pytest.approx(theirs, abs=2e-4)
    return full, own


@short.each(*tiny.SCRIPTS)
def test_flags_are_a_subset_with_the_same_defaults(script):
    assert asdict(short.SCRIPTS[script].Args()).items() < asdict(tiny.SCRIPTS[script].Args()).items()


@pytest.mark.parametrize(
    ("family", "kind", "is_chat", "flags"),
    [("gpt2", "bytes", False, {}), ("llama", "chat", True, OTHER), ("gptj", "bos", False, OTHER | {"max_length": 30})],
)
def test_the_pipeline_gives_the_same_weights_and_each_set_reads_the_others_folders(family, kind, is_chat, flags):
    _, tuned = both("sft", rows_of("sft", is_chat), model_name_or_path=tiny.model(family, kind), **flags)
    judges = both("reward_model", rows_of("reward_model", is_chat), model_name_or_path=str(tuned.folder), **flags)
    theirs, ours = (transformers.AutoConfig.from_pretrained(judge.folder) for judge in judges)
    assert (ours.score_mean, ours.score_std) == pytest.approx((theirs.score_mean, theirs.score_std), abs=1e-4)
    flags = {key: x for key, x in flags.items() if key != "max_length"}
    flags |= {"num_mini_batches": 3, "missing_eos_penalty": 1, "gamma": 0.9, "max_prompt_length": 40} if flags else {}
    flags |= {"model_name_or_path": str(tuned.folder), "reward_model_path": str(judges[is_chat].folder)}
    both("ppo", rows_of("ppo", is_chat), response_length=16, **flags)


@pytest.mark.parametrize(
    ("is_chat", "judge", "flags"),
    [
        (False, ("bert", "encoder", 2), {"reward_label": "LABEL_1", "stop_token": "none"}),
        (True, ("bert", "encoder", 2), {"reward_label": "LABEL_0", "reward_input": "response"}),
        (True, ("qwen2", "chat", 1), {}),
        (False, ("gpt2", "bytes", 1), {}),
        (False, ("gpt2", "bytes", 3), {"reward_label": "LABEL_2"}),
    ],
    ids=["encoder", "response alone", "chat template", "no pad token", "several classes"],
)
def test_reward_models_from_elsewhere_give_the_same_weights(is_chat, judge, flags):
    models = {"model_name_or_path": tiny.model("gpt2", "chat"), "reward_model_path": tiny.model(*judge)}
    both("ppo", rows_of("ppo", is_chat), **models, **flags)


@pytest.mark.parametrize("prompts", [["Say:"], ["a", "b", "c"]], ids=["one prompt", "prompts of over a tenth"])
def test_few_prompts_hold_out_the_same_pairs(prompts):
    rows = [{"prompt": prompts[i % len(prompts)], "chosen": f" {i}", "rejected": f" no {i}"} for i in range(24)]
    assert "eval/loss" in both("reward_model", rows)[1].metrics[-1]


@short.each(*tiny.SCRIPTS)
def test_a_short_scripts_args_yaml_is_a_config_for_the_full_one(script):
    flags = short.flags(script, learning_rate=3e-6, seed=4)
    args = tiny.SCRIPTS[script].parse(["--config", str(short.run(script, **flags).folder / "args.yaml")])
    assert args == tiny.SCRIPTS[script].Args(**flags)
