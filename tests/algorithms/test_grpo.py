"""GRPO against float64, numbers worked out on paper, and the point where theory says that it converges."""

import math

import pytest
import torch
from probes import episodes, on_path

import grpo
import naive
import tiny


@pytest.mark.parametrize(
    ("path", "tokens"), [("shared", 12), ("shared", 4096), ("plain", 1), ("plain", 25), ("script", 1), ("script", 4096)]
)
def test_grpo_matches_naive_float64(path, tokens):
    def loss(episodes):
        return sum((naive.surrogate(e) + 0.3 * naive.k3(e)).mean() for e in episodes) / 4

    with on_path("grpo", path):
        naive.assert_same_rl("grpo", naive.standardise, loss, group_size=4, micro_batch_tokens=tokens)


def test_grpo_rests_where_theory_says():
    """With one-token responses, p = p_ref / (1 - E[advantage of a right one] / beta). That is not PPO's optimum."""
    size, beta = 8, 1.0

    def advantage(p):
        total = 0
        for right in range(1, size):  # in the group, this response included
            chance = math.comb(size - 1, right - 1) * p ** (right - 1) * (1 - p) ** (size - right)
            total += chance * (1 - right / size) / math.sqrt(right * (size - right) / size / (size - 1))
        return total

    start = naive.distribution(naive.WORDS, [[1]]).exp().item()
    expected = min((i / 1000 for i in range(1, 1000)), key=lambda p: abs(p * (1 - advantage(p) / beta) - start))
    flags = {"model_name_or_path": naive.WORDS, "response_length": 1, "temperature": 1, "kl_coef": beta}
    flags |= {"group_size": size, "batch_size": 256, "total_episodes": 256 * 100, "micro_batch_tokens": 4096}
    flags |= {"learning_rate": 3e-3, "num_ppo_epochs": 1}
    with tiny.as_scripts():
        out = naive.run_recorded("grpo", "[float('a' in y) for y in responses]", [{"prompt": "d"}], **flags)
    end, ppo_optimum = naive.distribution(out.folder, [[1]]).exp().item(), 1 / (1 + (1 / start - 1) / math.e)
    assert abs(end - expected) < 0.025 and abs(ppo_optimum - expected) > 0.1


@naive.both_ways
def test_the_loss_terms_are_logged_as_the_loss_weighs_them_and_the_statistics_per_token(seen):
    """The second step's two epochs, where the KL and the clip both count."""
    flags = naive.SETTINGS | {"num_mini_batches": 1, "group_size": 4, "micro_batch_tokens": 16}
    logged = naive.run_recorded("grpo", naive.SCORE, naive.PROMPTS, **flags).metrics[1]
    reference, old, new = (tiny.load(naive.WORDS).double().requires_grad_(False) for _ in range(3))
    for lm, weights in [(old, seen.weights[2]), (new, seen.weights[3])]:
        lm.load_state_dict({name.removeprefix("lm."): x for name, x in weights.items()}, strict=False)
    groups, terms = seen.rollouts[1].scores.double().cpu().view(2, 4), []
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    for (x, y), advantage in zip(episodes(seen.rollouts[1]), advantages.flatten()):
        for lm in (old, new):
            own, sampled, ref = (tiny.response_logprobs(model, x, y, 0.7) for model in (lm, old, reference))
            ratio, logits = (own - sampled).exp(), lm(torch.tensor([x + y])).logits[0, len(x) - 1 : -1] / 0.7
            is_clipped = ratio > 1.1 if advantage > 0 else (ratio < 0.9) & (advantage < 0)
            loss = -advantage * torch.where(is_clipped, ratio.clamp(0.9, 1.1), ratio)
            kl, entropy = (ref - own).exp() - (ref - own) - 1, torch.distributions.Categorical(logits=logits).entropy()
            terms.append(torch.stack([loss, kl, entropy, is_clipped, ratio, ratio.log() ** 2 / 2]))
    names = ["loss/policy_avg", "loss/kl_avg", "policy/entropy_avg", "policy/clipfrac_avg", "val/ratio"]
    per_response, per_token = torch.stack([x.mean(1) for x in terms]).mean(0), torch.cat(terms, 1).mean(1)
    expected = dict(zip([*names, "policy/approxkl_avg"], per_response[:2].tolist() + per_token[2:].tolist()))
    assert {name: logged[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert expected["policy/clipfrac_avg"] > 0.01 and expected["loss/kl_avg"] > 0.01
    if tiny.SCRIPTS["grpo"] is not grpo:  # only the runner logs the gap, which is of the first epoch alone
        assert logged["policy/logprob_gap"] < 1e-5


@naive.both_ways
def test_with_one_update_a_batch_the_loss_is_0_and_the_ratio_1_but_the_gradient_is_not_0():
    first = naive.run_recorded("grpo", "[0, 1, 5, 3]", num_ppo_epochs=1).metrics[0]
    assert (first["train/loss"], first["val/ratio"]) == pytest.approx((0, 1), abs=1e-5)
    assert first["policy/clipfrac_avg"] == 0 and first["train/grad_norm"] > 0.1


def test_each_group_has_its_own_mean_and_spread():
    advantages = grpo.group_advantages(torch.tensor([[1.0, 2.0, 3.0], [130.0, 110.0, 120.0]]))
    torch.testing.assert_close(advantages, torch.tensor([[-1.0, 0, 1], [1, -1, 0]]), atol=2e-4, rtol=0)


@naive.both_ways
@pytest.mark.parametrize("score", [0.35, 100.1])
def test_seven_equal_scores_give_no_gradient(score):
    flags = {"group_size": 7, "batch_size": 7, "total_episodes": 14, "kl_coef": 0, "model_name_or_path": naive.WORDS}
    out = naive.run_recorded("grpo", f"[{score}] * len(responses)", **flags)
    assert [row["train/grad_norm"] for row in out.metrics] == [0, 0]


def test_the_spread_of_scores_and_the_share_of_equal_groups_are_logged(capsys):
    (logged,) = naive.run_recorded("grpo", "[1, 1, 2, 2, 3, 3, 4, 8]", batch_size=8).metrics
    expected = {"equal_groups": 0.75, "group_std": math.sqrt(8) / 4, "score_std": math.sqrt(4.5), "scores": 3}
    assert {name: logged[f"objective/{name}"] for name in expected} == pytest.approx(expected)
    assert "equal_groups 0.75" in capsys.readouterr().out


@naive.both_ways
@pytest.mark.parametrize("group_size", [1, 3])
def test_a_batch_must_be_whole_groups_of_at_least_two(group_size):
    with tiny.refused("--group_size"):
        tiny.run("grpo", group_size=group_size)


@naive.both_ways
def test_a_groups_draws_are_independent_and_follow_the_seed():
    flags = {"group_size": 8, "batch_size": 8, "learning_rate": 0, "total_episodes": 16}
    runs = [naive.run_recorded("grpo", "[0] * 8", [{"prompt": "a"}], seed=seed, **flags).batches for seed in (0, 0, 1)]
    assert runs[0] == runs[1] and len({y for batch in runs[1] + runs[2] for y in batch["responses"]}) == 32


def test_a_log_ratio_of_100_gives_a_finite_penalty_and_gradient():
    logprobs = torch.tensor([-100.0, 0.0, -1.0], requires_grad=True)
    penalty = grpo.kl_penalty(logprobs, torch.tensor([0.0, -100.0, -1.0]))
    penalty.sum().backward()
    assert penalty.isfinite().all() and logprobs.grad.isfinite().all() and penalty[1:].tolist() == [99, 0]
