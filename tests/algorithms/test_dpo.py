"""DPO against float64, its closed-form optimum and plain transformers."""

import itertools
import math

import pytest
import torch
from probes import evaluated, on_path
from torch.nn.functional import logsigmoid

import naive
import tiny


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
@pytest.mark.parametrize("path", ["shared", "plain", "script"])
def test_dpo_matches_naive_float64_and_logs_both_rewards(path, micro_batch_tokens):
    with on_path("dpo", path):
        out, rewards = naive.assert_same_dpo(lambda h: -logsigmoid(0.3 * h), micro_batch_tokens=micro_batch_tokens)
    chosen, rejected = rewards
    expected = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected}
    for name, x in (expected | {"accuracy": (chosen > rejected).double()}).items():
        assert out.metrics[-1][f"train/{name}"] == pytest.approx(x.mean().item(), abs=1e-4)
    assert out.metrics[0]["train/tokens"] == sum(len(f"{x}{y} {x}{z}".split()) + 2 for x, y, z in naive.PAIRS)


def test_dpo_reaches_the_exact_optimum():
    """With pairs in Bradley-Terry proportions, pi is proportional to pi_ref * exp(r / beta) among their responses."""
    odds, beta, rows = {" a": 1, " b c": 2, " e": 3, " c a b": 4}, 0.5, []  # the odds are exp(r)
    for a, b in itertools.permutations(odds, 2):
        rows += [{"prompt": "d", "chosen": a, "rejected": b}] * odds[a]
    flags = {"batch_size": len(rows), "num_train_epochs": 150, "learning_rate": 5e-3, "beta": beta}
    with tiny.as_scripts():
        out = tiny.run("dpo", rows, model_name_or_path=naive.WORDS, **flags)
    responses = [[*naive.word_ids(y), 0] for y in odds]
    start, end = (naive.distribution(folder, responses).log_softmax(0) for folder in (naive.WORDS, out.folder))
    optimum = (start + torch.tensor([*odds.values()]).log() / beta).log_softmax(0)
    before, after = ((p.exp() * (p - optimum)).sum().item() for p in (start, end))
    assert before > 0.3 and after < 0.02


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("way", ["script", "whole", "LoRA"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dpo_starts_at_ln_2_with_rewards_of_0(dtype, way, family):
    flags = {"dtype": dtype, "batch_size": 8, "max_steps": 2, "learning_rate": 0.01}
    flags |= {"use_peft": True} if way == "LoRA" else {}
    with tiny.as_scripts(way == "script"):
        first, second = tiny.run("dpo", model_name_or_path=tiny.model(family), micro_batch_tokens=100, **flags).metrics
    assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-6) and first["train/accuracy"] == 0.5
    assert first["train/chosen_reward"] == first["train/rejected_reward"] == 0
    assert second["train/margin"] > 0.01  # the reference stayed behind


@pytest.mark.parametrize(
    ("kind", "row", "context", "chosen", "rejected"),
    [
        ("bos", {"prompt": "x hel", "chosen": "lo", "rejected": "p"}, "<s>x ", "hello", "help"),
        ("bytes", {"prompt": "hel", "chosen": "lo", "rejected": "p"}, "<eos>", "hello", "help"),
        ("bytes", {"prompt": "Q:", "chosen": " a b", "rejected": " a cd"}, "Q:", " a b", " a cd"),
        ("bytes", {"chosen": "Q: a b", "rejected": "Q: a cd"}, "Q: a ", "b", "cd"),
        ("bytes", {"chosen": "lo", "rejected": "p"}, "<eos>", "lo", "p"),
        ("bos", {"prompt": "<s>2+2=", "chosen": "4<eos>\n", "rejected": "5"}, "<s>2+2=", "4", "5"),
    ],
    ids=["merged token", "merged first token", "common words", "whole texts", "no prompt", "already rendered"],
)
def test_a_reward_is_the_sum_over_all_of_a_response_and_its_end(kind, row, context, chosen, rejected):
    policy, reference, words = tiny.model(kind=kind), tiny.model(kind=kind, seed=1), tiny.tokenizer(kind)
    out, rewards = evaluated("dpo", [row], model_name_or_path=policy, ref_model_path=reference), []
    for side, response in {"chosen": chosen, "rejected": rejected}.items():
        x, y = (words.encode(text, add_special_tokens=False) for text in (context, response + "<eos>"))
        own, theirs = (tiny.response_logprobs(tiny.load(path), x, y, 1).sum().item() for path in (policy, reference))
        rewards.append(0.1 * (own - theirs))
        logged = [out.metrics[0][f"eval/{side}_reward"], out.samples[0][f"{side}_score"]]
        assert logged == pytest.approx([rewards[-1]] * 2, abs=1e-5)
        assert out.samples[0][side] == context + response + "<eos>"
    assert out.metrics[0]["eval/loss"] == pytest.approx(math.log1p(math.exp(rewards[1] - rewards[0])), abs=1e-5)


def test_a_pair_must_fit_the_references_context_too():
    rows = [{"prompt": "x" * n, "chosen": "a", "rejected": "b"} for n in (15, 14)]
    kept = tiny.start_up("dpo", rows, ref_model_path=tiny.model(max_position_embeddings=16)).rows
    assert [len(row.texts[0].ids) for row in kept] == [16]
