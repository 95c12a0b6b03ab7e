"""Each algorithm written out in float64 with plain transformers, one text at a time, and the exact optimum."""

import functools
import inspect
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hooks
import tiny

WORDS = tiny.model(kind="words")  # its tokens are <eos>, a, b, c, d, e
RECORDING = """
import json
def reward(prompts, responses, **columns):
    scores = {expression}
    with open({log!r}, "a") as file:
        print(json.dumps(dict(columns, prompts=prompts, responses=responses, scores=scores)), file=file)
    return scores
"""
SCORE = "[0.6 * y.count('a') + 0.8 * y.count('a b') - 0.4 * y.count('c') for y in responses]"  # hooks.a_then_b
PROMPTS = [{"prompt": text} for text in ("a", "b c d e a", "d e", "c c b")]
SETTINGS = {"model_name_or_path": WORDS, "batch_size": 8, "total_episodes": 16, "response_length": 5}
SETTINGS |= {"num_ppo_epochs": 2, "num_mini_batches": 2, "temperature": 0.7, "learning_rate": 0.01, "kl_coef": 0.3}
SETTINGS |= {"cliprange": 0.1, "missing_eos_penalty": 0.5}


def both_ways(test):
    """Run a test once on the scripts themselves, and once through the runner."""

    @functools.wraps(test)
    def wrapped(way, **arguments):
        with tiny.as_scripts(way == "script"):
            test(**arguments)

    way = inspect.Parameter("way", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    wrapped.__signature__ = inspect.Signature([way, *inspect.signature(test).parameters.values()])
    return pytest.mark.parametrize("way", ["script", "runner"])(wrapped)


def run_recorded(script, expression, rows=None, module=None, **changes):
    """With this expression as the reward function. `batches` has what each call was given, and its scores."""
    folder = tiny.new_folder()
    (folder / "hook.py").write_text(RECORDING.format(expression=expression, log=str(folder / "calls")))
    out = tiny.run(script, rows, module, reward_fn=f"{folder}/hook.py:reward", **changes)
    out.batches = tiny.read_rows(folder / "calls")
    return out


def word_ids(text):
    return tiny.tokenizer("words").encode(text)


def assert_same_training(out, model, losses_by_step, rates):
    """Take Adam's steps on the losses, and compare each step's logged loss and gradient norm, and the final weights."""
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-5)
    for logged, losses, rate in zip(out.metrics, losses_by_step, rates, strict=True):
        optimizer.param_groups[0]["lr"], seen = rate, []
        for loss in losses:
            optimizer.zero_grad()
            loss.backward()
            seen.append([loss.item(), math.hypot(*(p.grad.norm() for p in model.parameters() if p.grad is not None))])
            optimizer.step()
        assert [logged["train/loss"], logged["train/grad_norm"]] == pytest.approx(np.mean(seen, 0), rel=1e-3, abs=1e-5)
    for name, p in model.named_parameters():
        if name in out.weights:  # where the true gradient is 0, as for a key's bias, Adam follows rounding errors
            has_gradient = optimizer.state[p]["exp_avg_sq"] > 1e-16
            torch.testing.assert_close(out.weights[name][has_gradient], p[has_gradient].float(), atol=1e-4, rtol=0)


def assert_same_rl(script, advantages, loss, module=None, **changes):
    """Two steps of two epochs of two minibatches, on the responses that the script sampled.

    `advantages(episodes)` prepares a batch, and `loss(episodes)` is a minibatch's. Returns all the episodes.
    """
    out = run_recorded(script, SCORE, PROMPTS, module, **SETTINGS | changes)
    policy, reference, everyone = tiny.load(WORDS).double(), tiny.load(WORDS).double(), []
    policy.critic = torch.nn.Linear(16, 1).double()
    policy.critic.weight.data.zero_(), policy.critic.bias.data.zero_()

    def read(e):
        e.policy, e.logprobs = policy, tiny.response_logprobs(policy, e.x, e.y, 0.7)
        hidden = policy.base_model(torch.tensor([e.x + e.y])).last_hidden_state[0, len(e.x) - 1 : -1]
        e.values = policy.critic(hidden)[:, 0]
        return e

    def losses(step, batch):
        episodes = []
        for prompt, response, score in zip(batch["prompts"], batch["responses"], batch["scores"], strict=True):
            y = [*word_ids(response), 0][:5]
            e = read(SimpleNamespace(x=word_ids(prompt), y=y, score=score - 0.5 * (y[-1] != 0)))
            e.old, e.old_values = e.logprobs.detach(), e.values.detach()
            e.ref = tiny.response_logprobs(reference, e.x, e.y, 0.7).detach()
            episodes.append(e)
        kl, score = np.mean([(e.old - e.ref).sum() for e in episodes]), np.mean([e.score for e in episodes])
        expected = {"kl": kl, "scores": score, "response_length": np.mean([len(e.y) for e in episodes])}
        expected["stop_rate"] = np.mean([e.y[-1] == 0 for e in episodes])
        expected |= {"rlhf_reward": score - 0.3 * kl} if script == "ppo" else {}
        assert {key: out.metrics[step - 1][f"objective/{key}"] for key in expected} == pytest.approx(expected, abs=1e-3)
        if script == "ppo":  # on average, a last token's reward is its value
            shift = np.mean([e.score - 0.3 * (e.old - e.ref)[-1] - e.old_values[-1] for e in episodes])
            for e in episodes:
                e.score -= shift
        advantages(episodes)
        everyone.extend(episodes)
        for epoch in range(2):
            for rows in np.random.default_rng([0, 2, step, epoch]).permutation(8).reshape(2, 4):
                yield loss([read(episodes[i]) for i in rows])

    assert_same_training(out, policy, itertools.starmap(losses, enumerate(out.batches, 1)), rates=[0.01, 0.005])
    assert len({len(e.y) for e in everyone}) > 2 and abs(out.metrics[1]["objective/kl"]) > 0.01
    assert max((e.logprobs - e.old).max() for e in everyone) > 0.1  # the clip had work to do
    return everyone


def surrogate(e, low=0.1, high=0.1):
    ratio = (e.logprobs - e.old).exp()
    return torch.maximum(-e.advantage * ratio, -e.advantage * ratio.clamp(1 - low, 1 + high))


def k3(e):
    return (e.ref - e.logprobs).exp() - (e.ref - e.logprobs) - 1


PPO_SETTINGS = {"gamma": 0.9, "lam": 0.8, "vf_coef": 0.4, "cliprange_value": 0.05}


def gae(episodes):
    for e in episodes:
        rewards, values = -0.3 * (e.old - e.ref), [*e.old_values, 0]
        rewards[-1] += e.score
        deltas = [rewards[t] + 0.9 * values[t + 1] - values[t] for t in range(len(e.y))]
        e.raw = torch.stack([sum(d * 0.72**k for k, d in enumerate(deltas[t:])) for t in range(len(e.y))])
    everything = torch.cat([e.raw for e in episodes])
    for e in episodes:
        e.advantage = (e.raw - everything.mean()) / everything.std(correction=0)


def ppo_loss(episodes):
    terms = []
    for e in episodes:
        returns, clipped = e.raw + e.old_values, e.old_values + (e.values - e.old_values).clamp(-0.05, 0.05)
        terms.append(surrogate(e) + 0.4 * torch.maximum((e.values - returns) ** 2, (clipped - returns) ** 2) / 2)
    return torch.cat(terms).mean()


def groups_of_four(episodes):
    assert all(e.x == episodes[i // 4 * 4].x for i, e in enumerate(episodes))
    return [episodes[:4], episodes[4:]]


def standardise(episodes):
    for group in groups_of_four(episodes):
        scores = [e.score for e in group]
        for e in group:
            e.advantage = (e.score - np.mean(scores)) / (np.std(scores, ddof=1) + 1e-4)


PAIRS = [("a", " b", " c d e"), ("b c d", " a a", " e"), ("e", " d c b a", " d"), ("c c", " e", " a")]


def assert_same_dpo(loss, module=None, **changes):
    """Three steps on one batch. `loss(h)` takes the pairs' gaps of log-ratios. Returns the run and the last rewards."""
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair)) for pair in PAIRS]
    flags = {"model_name_or_path": WORDS, "num_train_epochs": 3, "learning_rate": 0.01, "beta": 0.3}
    out, log_ratios = tiny.run("dpo", rows, module, **flags | changes), []
    policy, reference = tiny.load(WORDS).double(), tiny.load(WORDS).double().requires_grad_(False)

    def log_ratio(x, y):
        own, theirs = (tiny.response_logprobs(lm, word_ids(x), [*word_ids(y), 0], 1) for lm in (policy, reference))
        return own.sum() - theirs.sum()

    def losses():
        log_ratios[:] = [torch.stack([log_ratio(pair[0], pair[side]) for pair in PAIRS]) for side in (1, 2)]
        yield loss(log_ratios[0] - log_ratios[1]).mean()

    assert_same_training(out, policy, (losses() for _ in range(3)), rates=[0.01, 0.0075, 0.0025])
    return out, [0.3 * x.detach() for x in log_ratios]


@torch.no_grad()
def distribution(folder, responses):
    lm = tiny.load(folder)
    return torch.stack([tiny.response_logprobs(lm, [4], y, 1).sum() for y in responses])


def assert_reaches_the_exact_optimum(script, module=None, **changes):
    """pi* is proportional to pi_ref * exp(score / beta), over all 156 responses of up to three tokens."""
    responses = [[*y, 0][:3] for n in range(4) for y in itertools.product(range(1, 6), repeat=n)]
    scores = torch.tensor(hooks.a_then_b(None, [" ".join(" abcde"[t] for t in y) for y in responses]))
    flags = {"model_name_or_path": WORDS, "reward_fn": f"{tiny.HOOKS}:a_then_b", "micro_batch_tokens": 4096}
    flags |= {"batch_size": 256, "total_episodes": 256 * 120, "response_length": 3, "temperature": 1}
    flags |= {"kl_coef": 0.5, "learning_rate": 5e-3, "num_ppo_epochs": 1}
    start = distribution(WORDS, responses)
    end = distribution(tiny.run(script, [{"prompt": "d"}], module, **flags | changes).folder, responses)
    before, after = ((p.exp() * (p - (start + scores / 0.5).log_softmax(0))).sum().item() for p in (start, end))
    print(f"KL to the optimum: {before:.3f} before, {after:.4f} after")
    assert start.exp().sum() == pytest.approx(1) and before > 0.5 and after < 0.005
