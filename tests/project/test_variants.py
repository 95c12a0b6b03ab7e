"""Each diff in recipes/variants applies to a copy of its script, and the copy computes what the paper says."""

import re
import shutil
import subprocess

import pytest
import torch
import transformers
from test_ppo_math import assert_reaches_the_exact_optimum, response_logprobs

import tiny

WORDS = tiny.model(kind="words")


@pytest.fixture
def variant(request, tmp_path, monkeypatch):
    """The patched module, and what its runs did."""
    diff = tiny.ROOT / "recipes/variants" / f"{request.param}.diff"
    text = diff.read_text(encoding="utf-8")
    assert len(re.findall(r"^\+(?!\+\+)", text, re.MULTILINE)) <= 50
    script = re.search(r"^\+\+\+ b/(.*)", text, re.MULTILINE)[1]
    shutil.copy(tiny.ROOT / script, tmp_path)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    subprocess.run(["git", "apply", diff], cwd=tmp_path, check=True)
    module = tiny.imported(tmp_path / script)
    with tiny.watching([module], monkeypatch) as seen:
        seen.module = module
        yield seen


def using(name):
    return pytest.mark.parametrize("variant", [name], indirect=True)


def assert_gradient(grads, loss, model, prefix="lm."):
    expected = torch.autograd.grad(loss, list(model.parameters()))
    for (name, _), grad in zip(model.named_parameters(), expected):
        torch.testing.assert_close(grads[prefix + name], grad.float(), atol=1e-5, rtol=1e-4)


def added_gradient(variant, flags, **term):
    """What a term adds to the first update: the difference between runs without and with it."""
    for coefficients in (dict.fromkeys(term, 0), term):
        tiny.run("ppo", module=variant.module, total_episodes=4, num_ppo_epochs=1, **flags | coefficients)
    return {name: variant.grads[1][name] - grad for name, grad in variant.grads[0].items()}


@using("group_baseline")
def test_group_baseline_is_reinforce_with_the_others_mean(variant):
    flags = {"model_name_or_path": WORDS, "ref_model_path": tiny.model(kind="words", seed=1), "kl_coef": 0.3}
    flags |= {
        "batch_size": 6,
        "group_size": 3,
        "total_episodes": 6,
        "num_ppo_epochs": 1,
        "prompt_prefix_tokens": (1, 9),
    }
    tiny.run("ppo", module=variant.module, **flags)
    (rollout,), policy, reference = variant.rollouts, tiny.load(WORDS).double(), tiny.load(flags["ref_model_path"])
    assert rollout.prompts == 3 * rollout.prompts[:1] + 3 * rollout.prompts[3:4]
    episodes = list(zip(rollout.prompts, rollout.responses))
    logprobs = [response_logprobs(policy, x, y, 0.7).sum() for x, y in episodes]
    kls = [(p - response_logprobs(reference, x, y, 0.7).sum()).item() for p, (x, y) in zip(logprobs, episodes)]
    rewards, loss = [score - 0.3 * kl for score, kl in zip(rollout.scores.tolist(), kls)], 0
    for i, logprob in enumerate(logprobs):
        baseline = sum(rewards[j] for j in range(6) if j != i and j // 3 == i // 3) / 2
        loss -= (rewards[i] - baseline) * logprob / sum(map(len, rollout.responses))
    assert_gradient(variant.grads[0], loss, policy)
    assert all(name.startswith("lm.") for name in variant.grads[0])


@using("group_baseline")
def test_group_baseline_reaches_the_exact_optimum(variant):
    assert_reaches_the_exact_optimum(module=variant.module)


@using("entropy_bonus")
@pytest.mark.parametrize("family", ["gpt2", "granite"], ids=["fused", "own logits"])
def test_entropy_bonus_has_the_gradient_of_the_entropy(variant, family):
    folder = tiny.model(family, "words")
    added, policy = (
        added_gradient(variant, {"model_name_or_path": folder}, entropy_coef=0.5),
        tiny.load(folder).double(),
    )
    episodes = zip(variant.rollouts[0].prompts, variant.rollouts[0].responses)
    logits = torch.cat([policy(torch.tensor([x + y])).logits[0, len(x) - 1 : -1] for x, y in episodes])
    assert_gradient(added, -0.5 * torch.distributions.Categorical(logits=logits / 0.7).entropy().mean(), policy)


@using("pretraining_mix")
def test_pretraining_mix_adds_the_language_models_own_loss_at_temperature_1(variant):
    flags = {"ptx_dataset_name": tiny.write_rows([{"text": "a b c d a "}]), "ptx_columns": ("prompt=text",)}
    added = added_gradient(variant, flags | {"model_name_or_path": WORDS, "micro_batch_tokens": 20}, ptx_coef=2.0)
    policy, ids = tiny.load(WORDS).double(), torch.tensor([[1, 2, 3, 4, 1, 0]])
    assert_gradient(added, 2 * policy(ids, labels=ids).loss, policy)


@using("best_of_four")
@pytest.mark.parametrize("family", ["gpt2", "gemma2"], ids=["shared prompts", "four texts"])
def test_best_of_four_is_the_cross_entropy_of_four_scores(variant, family):
    replies = {"chosen": " good", "rejected": " bad", "rejected_2": " go", "rejected_3": "!"}
    rows = [replies | {"prompt": text} for text in tiny.TEXTS[:4]]
    out = tiny.run("reward_model", rows, variant.module, model_name_or_path=tiny.model(family), learning_rate=0)
    model, words = (
        tiny.load(out.folder, classifier=True).double(),
        transformers.AutoTokenizer.from_pretrained(out.folder),
    )
    texts = [row["prompt"] + reply + "<eos>" for row in rows for reply in replies.values()]
    scores = torch.cat([model(torch.tensor([words.encode(text)])).logits for text in texts]).view(4, 4)
    loss = (scores.logsumexp(1) - scores[:, 0]).mean()
    assert out.metrics[0]["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert out.metrics[0]["train/accuracy"] == (scores.argmax(1) == 0).double().mean()
    assert_gradient(variant.grads[0], loss, model, prefix="classifier.")
