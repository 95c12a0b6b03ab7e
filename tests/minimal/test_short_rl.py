"""The updates of minimal/ppo.py and minimal/grpo.py against float64 and against theory."""

import math

import naive
import pytest
import short
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import tiny


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_ppo_matches_naive_float64(micro_batch_tokens):
    naive.assert_same_rl("ppo", naive.gae, naive.ppo_loss, micro_batch_tokens=micro_batch_tokens, **naive.PPO_SETTINGS)


def test_ppo_reaches_the_exact_optimum():
    naive.assert_reaches_the_exact_optimum("ppo")


@pytest.mark.parametrize("micro_batch_tokens", [1, 25, 4096])
def test_grpo_matches_naive_float64(micro_batch_tokens):
    def loss(episodes):
        return sum((naive.surrogate(e) + 0.3 * naive.k3(e)).mean() for e in episodes) / 4

    naive.assert_same_rl("grpo", naive.standardise, loss, group_size=4, micro_batch_tokens=micro_batch_tokens)


def test_grpo_rests_where_theory_says():
    """With one-token replies, p = p_ref / (1 - E[advantage of a right reply] / beta). That is not PPO's optimum."""
    size, beta = 8, 1.0

    def advantage(p):
        total = 0
        for right in range(1, size):  # in the group, this reply included
            chance = math.comb(size - 1, right - 1) * p ** (right - 1) * (1 - p) ** (size - right)
            total += chance * (1 - right / size) / math.sqrt(right * (size - right) / size / (size - 1))
        return total

    start = naive.distribution(short.WORDS, [[1]]).exp().item()
    expected = min((i / 1000 for i in range(1, 1000)), key=lambda p: abs(p * (1 - advantage(p) / beta) - start))
    flags = {"model_name_or_path": short.WORDS, "response_length": 1, "temperature": 1, "kl_coef": beta}
    flags |= {"group_size": size, "batch_size": 256, "total_episodes": 256 * 100, "micro_batch_tokens": 4096}
    flags |= {"learning_rate": 3e-3, "num_ppo_epochs": 1}
    out = short.run_recorded("grpo", "[float('a' in y) for y in responses]", [{"prompt": "d"}], **flags)
    end, ppo_optimum = naive.distribution(out.folder, [[1]]).exp().item(), 1 / (1 + (1 / start - 1) / math.e)
    print(f"P(right): {start:.3f} at first, {end:.3f} at the end, {expected:.3f} in theory, {ppo_optimum:.3f} for PPO")
    assert abs(end - expected) < 0.025 and abs(ppo_optimum - expected) > 0.1


@pytest.mark.parametrize("score", [0.35, 100.1])
@pytest.mark.parametrize(
    ("script", "flags"), [("ppo", {"lam": 1, "vf_coef": 0}), ("grpo", {"group_size": 7})], ids=["ppo", "grpo"]
)
def test_equal_scores_give_no_gradient(script, flags, score):
    flags = flags | {"batch_size": 7, "total_episodes": 14, "kl_coef": 0, "model_name_or_path": short.WORDS}
    out = short.run_recorded(script, f"[{score}] * len(responses)", **flags)
    assert [row["train/grad_norm"] for row in out.metrics] == [0, 0]


def test_the_share_of_equal_groups_is_logged_and_shown():
    out = short.run_recorded("grpo", "[1, 1, 2, 2, 3, 3, 4, 5]", batch_size=8)
    assert out.metrics[0]["objective/equal_groups"] == 0.75 and "75%" in out.printed


@pytest.mark.parametrize("flags", [{"group_size": 1}, {"group_size": 3}])
def test_a_batch_must_be_whole_groups_of_at_least_two(flags):
    short.assert_refused("grpo", ["--group_size"], **flags)


def test_a_groups_draws_are_independent_and_follow_the_seed():
    flags = {"group_size": 8, "batch_size": 8, "learning_rate": 0, "total_episodes": 16}
    runs = [short.run_recorded("grpo", "[0] * 8", [{"prompt": "a"}], seed=seed, **flags).batches for seed in (0, 0, 1)]
    assert runs[0] == runs[1] and len({y for batch in runs[1] + runs[2] for y in batch["responses"]}) == 32


def test_a_log_ratio_of_100_gives_a_finite_penalty_and_gradient():
    logprobs = torch.tensor([-100.0, 0.0, -1.0], requires_grad=True)
    penalty = short.grpo.kl_penalty(logprobs, torch.tensor([0.0, -100.0, -1.0]))
    penalty.sum().backward()
    assert penalty.isfinite().all() and logprobs.grad.isfinite().all() and penalty[1:].tolist() == [99, 0]


@short.each(*short.SAMPLING)
def test_three_prompts_fill_a_batch_of_eight_and_take_six_optimiser_steps(script):
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        flags = {"batch_size": 8, "num_mini_batches": 2, "num_ppo_epochs": 3, "total_episodes": 7}
        out = short.run_recorded(script, "[len(y) for y in responses]", tiny.ROWS["ppo"][:3], **flags)
    assert len(steps) == 6 and len(out.batches[0]["responses"]) == 8


@short.each(*short.SAMPLING)
def test_each_epoch_takes_every_prompt_once_in_an_order_of_its_own(script):
    repeats = 2 if script == "grpo" else 1
    out = short.run_recorded(script, "[0] * len(prompts)", batch_size=8 * repeats, total_episodes=16 * repeats)
    first, second = (batch["prompts"][::repeats] for batch in out.batches)
    assert sorted(first) == sorted(second) == sorted(tiny.TEXTS) and first != second


def test_a_batch_of_one_that_is_only_eos_stays_finite(tmp_path):
    lm = tiny.load(tiny.model("gptj", "words"))
    lm.lm_head.bias.data[0] = 50
    lm.save_pretrained(tmp_path), tiny.tokenizer("words").save_pretrained(tmp_path)
    out = short.run("ppo", model_name_or_path=str(tmp_path), batch_size=1, total_episodes=2)
    assert out.metrics[1]["objective/response_length"] == 1 and all(map(math.isfinite, out.metrics[1].values()))


def test_the_defaults_of_dpo_and_grpo_are_the_published_ones():
    dpo, grpo = short.dpo.Args(), short.grpo.Args()
    assert (dpo.beta, dpo.learning_rate, dpo.batch_size) == (0.1, 1e-6, 64)
    assert (grpo.kl_coef, grpo.num_ppo_epochs, grpo.group_size, grpo.cliprange) == (0.04, 1, 8, 0.2)
