"""The variants of grpo.py compute what their papers say, and those with a known optimum reach it."""

import itertools
from statistics import mean, stdev
from types import SimpleNamespace

import pytest
import torch
from patching import assert_gradient, in_float64, in_runner, patched, watched

import hooks
import tiny

START, OTHER = tiny.model(kind="words"), tiny.model(kind="words", seed=1)
ROWS = [{"prompt": prompt} for prompt in ("a", "b c d", "d a", "c c a b e")]
WORDS = {"model_name_or_path": START, "reward_fn": f"{tiny.HOOKS}:a_then_b"}
SIX_UPDATES = {"batch_size": 16, "total_episodes": 16, "group_size": 4, "num_ppo_epochs": 3, "num_mini_batches": 2}
RESPONSES = [[*y, 0][:3] for n in range(4) for y in itertools.product(range(1, 6), repeat=n)]  # all of up to 3 tokens


@pytest.fixture
def without_groups(monkeypatch):
    """Distillation has no --group_size."""
    flags = tiny.flags
    monkeypatch.setattr(tiny, "flags", lambda *x, **y: {k: v for k, v in flags(*x, **y).items() if k != "group_size"})


def six_updates(name, **flags):
    reference = {"ref_model_path" if name == "distillation" else "reference": OTHER}
    flags = reference | {"learning_rate": 1e-2, "micro_batch_tokens": 20} | flags
    return watched("grpo", patched(name), ROWS, **WORDS | SIX_UPDATES | flags)


def episodes_of(rollout):
    episodes, old, reference = [], in_float64(START), in_float64(OTHER)
    for (ids, start, *_), score in zip(rollout.texts, rollout.scores.tolist()):
        e = SimpleNamespace(x=ids[:start], y=ids[start:], score=score)
        e.old, e.ref = (tiny.response_logprobs(lm, e.x, e.y, 0.7).detach() for lm in (old, reference))
        episodes.append(e)
    for i, e in enumerate(episodes):
        e.group = episodes[i - i % 4 :][:4]
        e.scores = [other.score for other in e.group]
        e.advantage = (e.score - mean(e.scores)) / (stdev(e.scores) + 1e-4)
    return episodes


def assert_trains_on(loss, name, out, episodes=None, is_clipped=None):
    """Each update has the gradient of `loss`. Some tokens are clipped, and as many as the log says."""
    episodes, fractions = episodes or episodes_of(out.rollouts[0]), []
    minibatches = patched(name).minibatches(1, len(episodes), out.runs[0].args)
    for rows, weights, grads in zip(minibatches, out.weights, out.grads, strict=True):
        lm, minibatch = in_float64(START, weights), [episodes[i] for i in rows]
        for e in minibatch:
            e.new = tiny.response_logprobs(lm, e.x, e.y, 0.7)
            e.ratio = (e.new - e.old).exp()
        assert_gradient(grads, lm, loss(minibatch))
        if is_clipped:
            fractions.append(torch.cat([is_clipped(e) for e in minibatch]))
    if is_clipped:
        assert 0 < out.metrics[0]["policy/clipfrac_avg"] == pytest.approx(torch.cat(fractions).double().mean().item())


def is_outside(ratio, advantage, low, high):
    return ((ratio > 1 + high) & (advantage > 0)) | ((ratio < 1 - low) & (advantage < 0))


def surrogate(ratio, advantage, low=0.2, high=0.2):
    """Its gradient is that of the clipped loss."""
    return -ratio * advantage * ~is_outside(ratio, advantage, low, high)


def k3(e):
    return (e.ref - e.new).exp() - (e.ref - e.new) - 1


def distribution(folder):
    lm = in_float64(folder)
    with torch.no_grad():
        return torch.stack([tiny.response_logprobs(lm, [4], y, 1).sum() for y in RESPONSES])


def assert_reaches(target, name, **flags):
    flags |= {"batch_size": 256, "response_length": 3, "temperature": 1, "num_ppo_epochs": 1, "save_steps": 0}
    out = tiny.run("grpo", [{"prompt": "d"}], patched(name), micro_batch_tokens=4096, **WORDS | flags)
    before, after = ((p.exp() * (p - target)).sum().item() for p in (distribution(START), distribution(out.folder)))
    print(f"{name}: KL to the target over {len(RESPONSES)} responses, {before:.3f} before and {after:.4f} after")
    assert target.exp().sum() == pytest.approx(1) and before > 0.5 and after < 0.02


@pytest.mark.parametrize("name", ["cispo", "dapo", "dr_grpo"])
def test_a_paper_without_a_kl_penalty_has_none_by_default(name):
    assert patched(name).Args().kl_coef == 0


def test_dr_grpo_divides_by_neither_spread_nor_length():
    def loss(episodes):
        return sum((surrogate(e.ratio, e.score - mean(e.scores)) + 0.3 * k3(e)).sum() / 6 for e in episodes) / 8

    assert_trains_on(loss, "dr_grpo", six_updates("dr_grpo", kl_coef=0.3))


def test_rloo_is_reinforce_with_the_others_mean():
    def reward(e):
        return e.score - 0.3 * (e.old - e.ref).sum().item()

    def loss(episodes):
        advantages = [reward(e) - mean(reward(other) for other in e.group if other is not e) for e in episodes]
        return sum(surrogate(e.ratio, advantage).sum() for e, advantage in zip(episodes, advantages)) / 8

    assert_trains_on(loss, "rloo", six_updates("rloo", kl_coef=0.3))


def test_rloo_reaches_the_exact_optimum():
    scores = torch.tensor(hooks.a_then_b(None, [" ".join(" abcde"[t] for t in y) for y in RESPONSES]))
    optimum = (distribution(START) + scores / 0.5).log_softmax(0)
    assert_reaches(optimum, "rloo", total_episodes=256 * 120, learning_rate=5e-3, kl_coef=0.5, group_size=8)


def test_dapo_clips_higher_and_averages_over_the_tokens_of_unequal_groups():
    def loss(episodes):
        return torch.cat([surrogate(e.ratio, e.advantage, 0.1, 0.3) for e in episodes]).mean()

    out = six_updates("dapo", cliprange=0.1, cliprange_high=0.3, response_length=2, batch_size=32, group_size=4)
    unequal = [e for rollout in out.rollouts for e in episodes_of(rollout) if len(set(e.scores)) > 1]
    assert len(out.rollouts) > 1 and out.metrics[0]["episode"] == 32 * len(out.rollouts)
    assert_trains_on(loss, "dapo", out, unequal[:32], lambda e: is_outside(e.ratio, e.advantage, 0.1, 0.3))


def test_dapo_can_have_a_kl_penalty():
    def loss(episodes):
        return torch.cat([surrogate(e.ratio, e.advantage, 0.2, 0.28) + 0.3 * k3(e) for e in episodes]).mean()

    out = six_updates("dapo", kl_coef=0.3, response_length=2)
    unequal = [e for rollout in out.rollouts for e in episodes_of(rollout) if len(set(e.scores)) > 1]
    assert_trains_on(loss, "dapo", out, unequal[:16])


def test_dapo_keeps_a_group_as_often_as_its_scores_differ(tmp_path):
    (tmp_path / "reward.py").write_text("def is_a(responses): return [y.strip() == 'a' for y in responses]")
    flags = {"batch_size": 1024, "total_episodes": 1024, "group_size": 4, "response_length": 1, "num_ppo_epochs": 1}
    flags |= {"model_name_or_path": START, "reward_fn": f"{tmp_path}/reward.py:is_a", "micro_batch_tokens": 4096}
    [metrics] = tiny.run("grpo", [{"prompt": "d"}], patched("dapo"), **flags).metrics
    p = tiny.response_logprobs(in_float64(START), [4], [1], 0.7).exp().item()
    kept, groups = 1 - p**4 - (1 - p) ** 4, metrics["episode"] / 4
    assert 1 - metrics["objective/equal_groups"] == pytest.approx(kept, abs=3 * (kept * (1 - kept) / groups) ** 0.5)
    assert 256 <= round(groups * (1 - metrics["objective/equal_groups"])) < 512 <= groups


def test_dapo_gives_up_sampling_at_its_cap():
    out = tiny.run("grpo", None, patched("dapo"), reward_fn=f"{tiny.HOOKS}:constant", max_sampling_rounds=3)
    assert [(row["episode"], row["train/grad_norm"]) for row in out.metrics] == [(12, 0), (24, 0)]


def test_gspo_clips_whole_responses_by_their_geometric_mean_ratio():
    def loss(episodes):
        ratios = [e.ratio.prod() ** (1 / len(e.y)) for e in episodes]
        return sum(surrogate(s, e.advantage, 0.05, 0.15) + 0.3 * k3(e).mean() for s, e in zip(ratios, episodes)) / 8

    out = six_updates("gspo", cliprange=0.05, cliprange_high=0.15, kl_coef=0.3)
    assert_trains_on(loss, "gspo", out)
    assert 0 < out.metrics[0]["policy/clipfrac_avg"] < 1


def test_gspo_clips_nothing_before_an_update_even_in_bfloat16():
    """It takes the runner, since at this size the script's sampler rounds just as its training does."""
    flags = {"batch_size": 64, "total_episodes": 64, "group_size": 4, "num_ppo_epochs": 1, "dtype": "bfloat16"}
    [metrics] = tiny.run("grpo", ROWS, in_runner("gspo"), cliprange=1e-5, cliprange_high=1e-5, **WORDS | flags).metrics
    assert metrics["policy/logprob_gap"] > 1e-5 and metrics["policy/clipfrac_avg"] == 0


@pytest.mark.parametrize("way", ["python", "runner", "lora"])
def test_a_moving_reference_is_the_policy_at_the_start_of_each_iteration(way):
    flags = WORDS | {"total_episodes": 20, "ref_update_steps": 2, "learning_rate": 0.03}
    if way == "python":
        out = watched("grpo", patched("moving_reference"), ROWS, **flags)
        second, third = (in_float64(START, out.weights[2 * step]) for step in (2, 4))  # a step has two updates
    else:
        out = watched("grpo", in_runner("moving_reference"), ROWS, use_peft=way == "lora", export_steps=2, **flags)
        second, third = (in_float64(out.folder / f"step-{step}") for step in (2, 4))
    first = in_float64(START)
    for rollout, lm in zip(out.rollouts, [first, first, second, second, third], strict=True):
        expected = torch.cat([tiny.response_logprobs(lm, ids[:n], ids[n:], 0.7) for ids, n in rollout.texts])
        assert rollout.ref_logprobs[rollout.mask].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert [abs(row["objective/kl"]) < 1e-4 for row in out.metrics] == [True, False, True, False, True]


def test_cispo_caps_the_weight_and_keeps_every_gradient():
    def loss(episodes):
        return -torch.cat([e.ratio.detach().clip(0, 1.2) * e.advantage * e.new for e in episodes]).mean()

    assert_trains_on(loss, "cispo", six_updates("cispo", max_ratio=1.2), is_clipped=lambda e: e.ratio > 1.2)


@pytest.mark.parametrize("train_on", ["high", "low"])
def test_high_entropy_keeps_a_share_of_the_whole_batchs_tokens(train_on):
    def loss(episodes):
        return sum((surrogate(e.ratio, e.advantage) * e.is_kept + 0.3 * k3(e)).mean() for e in episodes) / 8

    out = six_updates("high_entropy", kl_coef=0.3, top_entropy_share=0.3, train_on=train_on)
    episodes, old = episodes_of(out.rollouts[0]), in_float64(START)
    for e in episodes:
        logits = old(torch.tensor([[*e.x, *e.y]])).logits[0, len(e.x) - 1 : -1].detach() / 0.7
        e.entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
    falling = sorted((x for e in episodes for x in e.entropy.tolist()), reverse=True)
    threshold = falling[round(0.3 * len(falling)) - 1]
    for e in episodes:
        e.is_kept = (e.entropy > threshold - 1e-9) == (train_on == "high")
    kept = torch.cat([e.is_kept for e in episodes]).double().mean().item()
    assert 0.2 < kept < 0.8 and out.metrics[0]["objective/kept_tokens"] == pytest.approx(kept)
    assert_trains_on(loss, "high_entropy", out, episodes)


def test_high_entropy_does_not_depend_on_the_micro_batch_size():
    small, large = (six_updates("high_entropy", micro_batch_tokens=tokens) for tokens in (12, 4096))
    assert small.metrics[0]["objective/kept_tokens"] == large.metrics[0]["objective/kept_tokens"] < 0.5
    torch.testing.assert_close(small.grads, large.grads, rtol=1e-3, atol=1e-5)


def test_high_entropy_keeps_ties_that_rounding_has_parted_and_no_padding():
    entropy, mask = torch.tensor([[1.0, 0.5, 9.0], [0.999999, 0.1, 0.2]]), torch.tensor([[1, 1, 0], [1, 1, 1]]).bool()
    assert patched("high_entropy").is_high_entropy(entropy, mask, 0.2).tolist() == [[1, 0, 0], [1, 0, 0]]


def test_rejection_sampling_is_sft_on_the_best_of_each_group():
    out = six_updates("rejection_sampling")
    best = [max(e.group, key=lambda other: other.score) for e in episodes_of(out.rollouts[0])[::4]]
    assert_trains_on(lambda episodes: -torch.cat([e.new for e in episodes]).mean(), "rejection_sampling", out, best)


def test_distillation_has_the_teachers_log_ratio_as_its_advantage(without_groups):
    def loss(episodes):
        return torch.cat([surrogate(e.ratio, e.ref - e.old) for e in episodes]).mean()

    assert_trains_on(loss, "distillation", six_updates("distillation"))


def test_distillation_reaches_its_teacher_without_a_reward(without_groups):
    flags = {"ref_model_path": OTHER, "reward_fn": None, "total_episodes": 256 * 80, "learning_rate": 1e-2}
    assert_reaches(distribution(OTHER), "distillation", **flags)
