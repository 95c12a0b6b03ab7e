"""PPO against answers from elsewhere: numbers worked out on paper, a float64 version, and the exact optimum."""

import math

import probes
import pytest
import torch
from torch import tensor

import hooks
import naive
import ppo
import tiny
from rlhf_run.demo import DEMO_PROMPTS
from tiny import response_logprobs


@pytest.mark.parametrize("module", [ppo, None], ids=["python", "rlhf-run"])
@pytest.mark.parametrize("tokens", [1, 4096])
def test_ppo_matches_naive_float64(tokens, module):
    naive.assert_same_rl("ppo", naive.gae, naive.ppo_loss, module, micro_batch_tokens=tokens, **naive.PPO_SETTINGS)


@pytest.mark.parametrize("critic", [None, tiny.model("gpt2", "words", 1)], ids=["head", "separate"])
def test_ppo_reaches_the_exact_optimum(critic):
    steps = 120 if critic else 240  # a head shares its body with the policy, and so takes longer
    naive.assert_reaches_the_exact_optimum("ppo", ppo, value_model_path=critic, total_episodes=256 * steps)


def test_score_lands_on_last_real_token():
    mask = tensor([[True, True, False], [True, False, False], [True, True, True]])
    rewards = ppo.shaped_rewards(tensor([1.0, 2.0, 3.0]), 2.0 * mask, mask, 0.1)
    torch.testing.assert_close(rewards, tensor([[-0.2, 0.8, 0], [1.8, 0, 0], [-0.2, -0.2, 2.8]]))


@pytest.mark.parametrize("width", [3, 8])
def test_advantages_worked_on_paper_whatever_the_padding_holds(width):
    mask = torch.arange(width) < tensor([[3], [2]])
    rewards = ppo.shaped_rewards(torch.ones(2), torch.zeros(2, width), mask, 0.1)
    advantages, _ = ppo.masked_gae(rewards, torch.where(mask, 0, math.nan), mask, 1.0, 0.95)
    torch.testing.assert_close(advantages[:, :3], tensor([[0.9025, 0.95, 1], [0.95, 1, 0]]))


def test_whitening_ignores_masked_tokens():
    x, mask = tensor([[1.0, 5.0, math.nan]]), tensor([[True, True, False]])
    assert ppo.whiten(x, mask)[0].tolist() == pytest.approx([-1, 1, 0])


def test_policy_loss_takes_the_pessimistic_side():
    ratios, advantages = tensor([1.5, 1.5, 0.5, 0.5]), tensor([1.0, -1.0, 1.0, -1.0])
    loss = ppo.clipped_policy_loss(ratios, advantages, 0.2)
    assert loss.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])


def test_value_loss_takes_the_larger_error():
    loss = ppo.clipped_value_loss(tensor([1.0, -1.0, 0.1]), torch.zeros(3), torch.ones(3), 0.2)
    assert loss.tolist() == pytest.approx([0.32, 2, 0.405])


@pytest.mark.parametrize(("kl", "factor"), [(60, 1.02), (6.6, 1.01), (6, 1), (0, 0.98)])
def test_kl_controller_worked_on_paper(kl, factor):
    assert ppo.adapt_kl_coef(0.15, kl, 6, 1000, 10_000) == pytest.approx(0.15 * factor)


def test_adaptive_beta_follows_the_logged_kl():
    metrics = tiny.run("ppo", total_episodes=16, kl_coef=0.3, kl_target=0.02, kl_horizon=8, learning_rate=0.02).metrics
    beta = 0.3
    for row in metrics:
        assert row["objective/kl_coef"] == pytest.approx(beta)
        assert row["objective/rlhf_reward"] == pytest.approx(
            row["objective/scores"] - beta * row["objective/kl"], abs=1e-5
        )
        beta *= 1 + max(-0.2, min(0.2, row["objective/kl"] / 0.02 - 1)) * 4 / 8


class NaivePolicy(torch.nn.Module):
    """Plain transformers in float64, one episode at a time."""

    def __init__(self, folder, critic, weights):
        super().__init__()
        self.lm = tiny.load(folder)
        self.critic, self.value_head = (tiny.load(critic, True), None) if critic else (None, torch.nn.Linear(16, 1))
        self.double()
        for name, p in self.named_parameters():
            p.data = weights[name].double()

    def values(self, prompt, response):
        model = self.critic or self.lm
        hidden = model.base_model(tensor([prompt + response])).last_hidden_state[0, len(prompt) - 1 : -1]
        return (self.critic.score(hidden)[:, 0] - 0.3) / 2 if self.critic else self.value_head(hidden)[:, 0]


@pytest.mark.parametrize("is_plain", [True, False], ids=["python", "rlhf-run"])
@pytest.mark.parametrize(("separate", "micro_batch_tokens"), [(False, 12), (True, 4096)])
def test_one_update_matches_naive_float64(separate, micro_batch_tokens, is_plain, backend, seen):
    """The second epoch of the second step, where KL, values and both clips all count."""
    if backend == "torch" and torch.cuda.is_available():
        pytest.skip("on a GPU the scripts take Triton")
    folder, critic = tiny.model(kind="words"), separate and tiny.model("llama", "words", 1, score_mean=0.3, score_std=2)
    settings = {"temperature": 0.7, "gamma": 0.9, "lam": 0.8, "kl_coef": 0.3, "vf_coef": 0.4, "cliprange": 0.1}
    settings |= {"cliprange_value": 0.05, "whiten_rewards": separate, "missing_eos_penalty": 0.5, "learning_rate": 0.01}
    settings |= {"model_name_or_path": folder, "value_model_path": critic or None, "batch_size": 8}
    settings |= {"reward_fn": f"{tiny.HOOKS}:a_then_b", "micro_batch_tokens": micro_batch_tokens}
    with tiny.as_scripts(is_plain):
        logged = tiny.run("ppo", total_episodes=16, **settings).metrics[1]
    reference, old, new = (NaivePolicy(folder, critic, seen.weights[i]) for i in (0, 2, 3))
    episodes = probes.episodes(seen.rollouts[1])
    assert len({len(y) for _, y in episodes}) > 2 and all(0 not in y[:-1] for _, y in episodes)

    with torch.no_grad():
        old_logprobs = [response_logprobs(old.lm, x, y, 0.7) for x, y in episodes]
        kls = [p - response_logprobs(reference.lm, x, y, 0.7) for p, (x, y) in zip(old_logprobs, episodes)]
        old_values, rewards, advantages = [old.values(x, y) for x, y in episodes], [-0.3 * kl for kl in kls], []
    texts = [tiny.tokenizer("words").decode(y, skip_special_tokens=True) for _, y in episodes]
    scores = [s - 0.5 * (y[-1] != 0) for s, (_, y) in zip(hooks.a_then_b(None, texts), episodes)]
    shift = probes.mean(score + r[-1] - v[-1] for score, r, v in zip(scores, rewards, old_values)).item()
    for r, score in zip(rewards, scores):
        r[-1] += score - shift
    if separate:
        mean, std = torch.cat(rewards).mean(), torch.cat(rewards).std(correction=0)
        rewards = [(r - mean) / std + mean for r in rewards]
    for r, v in zip(rewards, old_values):
        deltas = [r[t] + 0.9 * (v[t + 1] if t + 1 < len(r) else 0) - v[t] for t in range(len(r))]
        advantages += [sum(d * (0.9 * 0.8) ** k for k, d in enumerate(deltas[t:])) for t in range(len(r))]
    advantages, old_logprobs, old_values = torch.stack(advantages), torch.cat(old_logprobs), torch.cat(old_values)
    returns, advantages = advantages + old_values, (advantages - advantages.mean()) / advantages.std(correction=0)

    def losses(policy):
        log_ratio = torch.cat([response_logprobs(policy.lm, x, y, 0.7) for x, y in episodes]) - old_logprobs
        plain, clipped = -advantages * log_ratio.exp(), -advantages * log_ratio.exp().clamp(0.9, 1.1)
        values = torch.cat([policy.values(x, y) for x, y in episodes])
        errors = torch.stack([values, old_values + (values - old_values).clamp(-0.05, 0.05)]).sub(returns).square()
        terms = [torch.max(plain, clipped), errors.max(0).values / 2, log_ratio**2 / 2, clipped > plain]
        return torch.stack([*terms, log_ratio.exp()]).mean(1)

    names = ["loss/policy_avg", "loss/value_avg", "policy/approxkl_avg", "policy/clipfrac_avg", "val/ratio"]
    expected = dict(zip(names, ((losses(old) + losses(new)) / 2).tolist()))
    kl, score = torch.cat(kls).sum().item() / 8, sum(scores) / 8
    expected |= {"objective/kl": kl, "objective/scores": score, "objective/rlhf_reward": score - 0.3 * kl}
    expected |= {"objective/entropy": -old_logprobs.sum().item() / 8, "objective/response_length": len(returns) / 8}
    expected |= {"val/explained_variance": 1 - ((returns - old_values).var() / returns.var()).item()}
    expected |= {"objective/stop_rate": sum(y[-1] == 0 for _, y in episodes) / 8, "episode": 16}
    expected["objective/score_std"] = tensor(scores).std(correction=0).item()
    expected["train/loss"] = expected["loss/policy_avg"] + 0.4 * expected["loss/value_avg"]
    expected["train/grad_norm"] = sum(torch.nn.utils.get_total_norm(x.values()).item() for x in seen.grads[2:]) / 2
    expected["objective/score_shift"] = shift
    if is_plain:  # only the runner logs these
        del expected["objective/entropy"], expected["objective/score_std"]
    assert {name: logged[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert logged["policy/clipfrac_avg"] > 0 and abs(kl) > 0.01
    (losses(new)[:2] @ tensor([1, 0.4]).double()).backward()
    torch.testing.assert_close(seen.grads[3], {n: p.grad.float() for n, p in new.named_parameters()}, atol=1e-4, rtol=0)


def test_a_whole_update_runs_through_both_triton_kernels(triton_on, monkeypatch):
    from rlhf_kernels import advantages_triton, logprobs_triton

    calls = []
    for module, name in [(advantages_triton, "scan_rows"), (logprobs_triton, "differentiate_rows")]:
        kernel = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=kernel: calls.append(f.__name__) or f(*a))
    tiny.run("ppo", total_episodes=4, num_ppo_epochs=1)
    assert calls == ["scan_rows", "differentiate_rows"]


@pytest.mark.parametrize("score", [100.1, -0.35, 12345.678])
def test_equal_scores_give_no_gradient(score):
    flags = {"lam": 1, "kl_coef": 0, "vf_coef": 0, "min_response_length": 1, "batch_size": 7, "total_episodes": 14}
    out = naive.run_recorded("ppo", f"[{score}] * len(responses)", **flags)
    assert [row["train/grad_norm"] for row in out.metrics] == [0, 0]


def test_a_batch_of_one_response_that_is_only_eos_stays_finite():
    flags = {"batch_size": 1, "total_episodes": 2, "whiten_rewards": True, "reward_fn": f"{tiny.HOOKS}:constant"}
    out = tiny.run("ppo", model_name_or_path=probes.with_logits(0), **flags)
    assert out.metrics[1]["objective/response_length"] == 1 and all(map(math.isfinite, out.metrics[1].values()))
    assert all(x.isfinite().all() for x in out.weights.values())


@pytest.mark.parametrize(
    ("critic", "head"), [(None, "value_head."), (tiny.model(seed=1), "critic.score.")], ids=["head", "critic"]
)
def test_a_new_value_head_starts_at_zero_and_learns(critic, head, seen):
    tiny.run("ppo", value_model_path=critic)
    first, last = (torch.cat([x.flatten() for name, x in w.items() if head in name]) for w in seen.weights[::3])
    assert not first.any() and last.all()


def test_shared_layers_and_the_embeddings_stay_as_they_were():
    start, out = tiny.load(tiny.model()).state_dict(), tiny.run("ppo", num_shared_layers=1, learning_rate=0.01)
    frozen = {name for name, x in out.weights.items() if x.equal(start[name])}
    assert frozen == {name for name in out.weights if name.split(".")[1] in ("wte", "wpe") or ".h.0." in name}
    assert abs(out.metrics[1]["objective/kl"]) > 1e-3  # the reference did not follow


def test_prompt_and_response_lengths_are_drawn_from_their_ranges(seen):
    flags = {"prompt_prefix_tokens": (2, 4), "min_response_length": 3, "stop_token": "none", "batch_size": 64}
    tiny.run("ppo", [{"prompt": "a b c d e a b"}], model_name_or_path=naive.WORDS, **flags)
    prompts, responses = zip(*probes.episodes(seen.rollouts[0]))
    assert set(map(tuple, prompts)) == {(1, 2), (1, 2, 3), (1, 2, 3, 4)} and set(map(len, responses)) == {3, 4, 5, 6}


def test_demo_is_a_preset_that_flags_override(seen):
    judge, ppo = tiny.model("bert", "encoder", 2), tiny.SCRIPTS["ppo"]
    flags = ["--demo", "--model-name-or-path", tiny.model(), "--reward_model_path", judge, "--reward_label", "1"]
    args = ppo.parse(
        [*flags, "--total_episodes", "32", "--num_shared_layers", "1", "--output_dir", str(tiny.new_folder())]
    )
    ppo.main(args)
    assert args.kl_coef == 0.24 != ppo.Args.kl_coef
    assert {tiny.tokenizer().decode(x) for x, _ in probes.episodes(seen.rollouts[0])} < set(DEMO_PROMPTS)
