"""PPO's and GRPO's metrics and checks cover every token and every step."""

import subprocess
from functools import cache

import pytest
import torch
import transformers
from probes import each, episodes, saved

import rlhf_run
import tiny
from resuming import saved_state


def test_the_entropy_is_a_mean_per_token_however_the_loss_is_weighted(monkeypatch, tmp_path):
    patch = ["patch", "--fuzz=0", "-o", tmp_path / "dr_grpo.py", "grpo.py", "recipes/variants/dr_grpo.diff"]
    subprocess.run(patch, cwd=tiny.ROOT, check=True)
    folder = tiny.model(kind="words")
    flags = {"model_name_or_path": folder, "batch_size": 16, "total_episodes": 16, "num_ppo_epochs": 1}
    modules = [tiny.SCRIPTS["grpo"], rlhf_run.load(tmp_path / "dr_grpo.py")]
    with tiny.watching(modules, monkeypatch) as seen:
        (plain,), (patched,) = (tiny.run("grpo", module=module, **flags).metrics for module in modules)

    lm = tiny.load(folder)
    logits = [lm(torch.tensor([x + y])).logits[0, len(x) - 1 : -1] for x, y in episodes(seen.rollouts[0])]
    assert len({len(x) for x in logits}) > 1
    expected = torch.distributions.Categorical(logits=torch.cat(logits) / 0.7).entropy().mean().item()
    assert [plain["policy/entropy_avg"], patched["policy/entropy_avg"]] == pytest.approx([expected] * 2, abs=1e-5)


@cache
def phi3_with_long_rope():
    """Once a batch is longer than 16 tokens, all of its positions are rotated otherwise."""
    words = tiny.tokenizer()
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    ids = {"vocab_size": len(words), "eos_token_id": words.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    shape = tiny.SIZES | {"intermediate_size": 32, "initializer_range": 0.4, "original_max_position_embeddings": 16}
    torch.manual_seed(0)
    return saved(transformers.Phi3ForCausalLM(transformers.Phi3Config(rope_parameters=rope, **shape, **ids)), words)


@pytest.mark.parametrize("length", [14, 20], ids=["a response crosses the original context", "a prompt is past it"])
@each(*tiny.RL)
def test_a_gap_between_sampling_and_training_stops_the_run_at_any_step(script, length, seen):
    """The longer prompt is sampled beside the others but trained apart, so the gap is in the shortest texts."""
    prompts = [f"a{letter}" for letter in "abcdefghijklmnop"]
    changes = {"model_name_or_path": phi3_with_long_rope(), "micro_batch_tokens": 26, **tiny.length(script, 4)}
    tiny.run(script, [{"prompt": x} for x in prompts], **changes)  # to see which row comes when
    in_step_3 = seen.rollouts[2].samples[0]["prompt"]
    flags = tiny.flags(script, [{"prompt": x * (length // 2) if x == in_step_3 else x} for x in prompts], **changes)
    with tiny.refused("--max_prompt_length"):
        tiny.run(script, **flags)
    assert saved_state(flags["output_dir"])["step"] == 2


@pytest.mark.parametrize(("family", "kind", "reads"), [("gpt2", "bytes", "full"), ("bert", "encoder", "pair")])
@each(*tiny.RL)
def test_the_share_of_texts_that_the_reward_model_cuts_is_a_metric(script, family, kind, reads):
    rows = [{"prompt": x} for x in ("a", "b", "c", "d" * 40)]
    judge, size = tiny.model(family, kind, labels=1, max_position_embeddings=32), {"ppo": 4, "grpo": 8}[script]
    flags = {"reward_model_path": judge, "reward_input": reads, "dataset_eval_split": "train", "eval_samples": 4}
    (logged,) = tiny.run(script, rows, batch_size=size, total_episodes=size, **flags).metrics
    assert (logged["objective/reward_model_cut"], logged["eval/reward_model_cut"]) == (0.25, 0.25)
