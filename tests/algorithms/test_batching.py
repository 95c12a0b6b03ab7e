"""Which rows each optimiser step trains on, and what their loss is divided by."""

import itertools
import string
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import each, passes
from torch.optim.optimizer import register_optimizer_step_pre_hook

import tiny
from rlhf_run.data.tokenizer import Text
from rlhf_run.models.policies import collate
from rlhf_run.run.batches import micro_batches


def lettered(count):
    """Rows for any script, each known by its first token."""
    replies = [{"completion": "x" * (1 + i % 3), "chosen": "x" * (1 + i % 3), "rejected": "y"} for i in range(count)]
    return [{"prompt": letter} | reply for letter, reply in zip(string.ascii_uppercase, replies)]


@pytest.fixture
def updates():
    """For each optimiser step, the token ids (B, L) of the micro-batches that its gradient came from."""
    updates, micro_batches = [], []

    def note(layer, inputs):
        if isinstance(layer, torch.nn.Embedding) and layer.num_embeddings > 256 and torch.is_grad_enabled():
            micro_batches.append(inputs[0].cpu())

    def close(*_):
        updates.append(micro_batches.copy())
        micro_batches.clear()

    with torch.nn.modules.module.register_module_forward_pre_hook(note), register_optimizer_step_pre_hook(close):
        yield updates


def letters(*updates):
    """The `lettered` rows that these updates trained on, sorted. The texts of a pair or a group count once."""
    found = [{tiny.tokenizer().decode(row[:1]) for ids in update for row in ids} for update in updates]
    return "".join(sorted(itertools.chain(*found)))


def prompts(rollout):
    return [sample["prompt"] for sample in rollout.samples]


def test_each_epoch_takes_every_row_once_in_an_order_of_its_own(script, updates):
    size = 16 if script == "grpo" else 8
    flags = {"batch_size": size} | tiny.length(script, 4, size) | ({"num_ppo_epochs": 1} if script in tiny.RL else {})
    for seed in (0, 1):
        tiny.run(script, lettered(16), seed=seed, **flags)
    assert [letters(*updates[i : i + 2]) for i in range(0, 8, 2)] == ["ABCDEFGHIJKLMNOP"] * 4
    assert len({"ABCDEFGH", *map(letters, updates)}) == 1 + 8


def test_each_ppo_epoch_deals_every_episode_once_into_fresh_minibatches(updates, seen):
    for seed in (0, 1):
        tiny.run("ppo", lettered(16), batch_size=16, total_episodes=32, num_mini_batches=2, num_ppo_epochs=2, seed=seed)
    assert [letters(*updates[i : i + 2]) for i in range(0, 16, 2)] == ["ABCDEFGHIJKLMNOP"] * 8
    hands = set()  # by their places in the batch, whose order changes anyway
    for i, update in enumerate(updates):
        hands.add(frozenset(map(prompts(seen.rollouts[i // 4]).index, letters(update))))
    assert [len(hand) for hand in hands] == [8] * 16


def test_a_ppo_loss_is_the_mean_over_the_tokens_of_its_own_minibatch(updates, seen):
    """At learning rate 0, the minibatches' gradients, weighted by their tokens, average to that of the whole batch."""
    flags = {"batch_size": 8, "learning_rate": 0, "num_ppo_epochs": 1, "min_response_length": 1}
    for count in (1, 3):
        tiny.run("ppo", lettered(8), num_mini_batches=count, micro_batch_tokens=10, **flags)
    rollout, (whole, *parts) = seen.rollouts[1], seen.grads
    lengths = {sample["prompt"]: sample["length"] for sample in rollout.samples}
    shares = [sum(map(lengths.get, letters(update))) / sum(lengths.values()) for update in updates[1:]]
    assert len(set(shares)) > 1
    average = {name: sum(share * part[name] for share, part in zip(shares, parts, strict=True)) for name in whole}
    torch.testing.assert_close(average, whole, atol=1e-5, rtol=0)


@each("sft", *tiny.PAIRS)
def test_a_short_last_batch_counts_as_much_as_a_full_one(script, seen):
    """The rows are all alike, so each step at learning rate 0 has the same loss and gradient."""
    full, short = tiny.run(script, lettered(1) * 5, learning_rate=0).metrics
    assert full["train/tokens"] == 4 * short["train/tokens"]
    assert short["train/loss"] == pytest.approx(full["train/loss"], abs=1e-5)
    torch.testing.assert_close(*seen.grads, atol=1e-5, rtol=0)


@each("sft", *tiny.PAIRS)
@pytest.mark.parametrize(("epochs", "steps"), [(0.3, 2), (1.5, 6), (2, 8)])
def test_a_fraction_of_an_epoch_is_rounded_up_to_whole_steps(script, epochs, steps):
    assert len(tiny.run(script, lettered(7), batch_size=2, num_train_epochs=epochs).metrics) == steps


@each(*tiny.RL)
def test_episodes_are_rounded_up_to_whole_batches(script):
    assert [row["episode"] for row in tiny.run(script, total_episodes=9).metrics] == [4, 8, 12]


def test_micro_batches_keep_within_their_tokens(script, updates):
    tiny.run(script, lettered(8), batch_size=8, micro_batch_tokens=16, **tiny.length(script, 1))
    assert 1 < len(updates[0]) < 8 and max(ids.numel() for ids in updates[0]) <= 16


@each(*tiny.RL)
def test_three_prompts_fill_a_batch_of_eight_and_take_six_optimiser_steps(script, seen):
    tiny.run(script, tiny.ROWS[script][:3], batch_size=8, num_mini_batches=2, num_ppo_epochs=3)
    assert sorted(Counter(prompts(seen.rollouts[0])).values()) == {"ppo": [2, 3, 3], "grpo": [2, 2, 4]}[script]
    embeddings = [weights["lm.transformer.wte.weight"] for weights in seen.weights]
    assert len(embeddings) == 6 and not any(a.equal(b) for a, b in itertools.pairwise(embeddings))


def test_one_long_prompt_is_not_padded_against_many_short_ones(script):
    """In no pass: neither in sampling, nor for the reward model, the reference or training."""
    rows = [row | {"prompt": "p" * 100} for row in lettered(1)] + lettered(26)
    size = 54 if script == "grpo" else 27
    flags = {"batch_size": size, "micro_batch_tokens": 10**5} | tiny.length(script, 1, size)
    flags |= {"reward_model_path": tiny.model(labels=1)} if script in tiny.RL else {}
    with passes() as found:
        tiny.run(script, rows, **flags)
    wide = [x.ids for x in found if x.ids.shape[1] >= 100]
    assert max(map(len, wide)) <= 2 and len(wide) < len(found)


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 120), st.integers(1, 4))
def test_micro_batches_hold_every_row_once_within_the_budget(sizes, budget, world):
    shares = []
    for rank in range(world):
        with mock.patch.multiple("rlhf_run.run.batches", RANK=rank, WORLD=world):
            shares.append(micro_batches(dict(enumerate(sizes)), budget))
    batches = [rows for share in shares for rows, weight in share if weight]
    assert len(set(map(len, shares))) == 1 and sorted(i for rows in batches for i in rows) == list(range(len(sizes)))
    assert all(len(rows) == 1 or len(rows) * max(sizes[i] for i in rows) <= budget for rows in batches)


TOKENS = st.lists(st.integers(0, 5), min_size=1, max_size=6)


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=5))
def test_each_response_token_is_predicted_from_exactly_what_precedes_it(pairs):
    inputs, before, targets = collate([Text(x + y, len(x)) for x, y in pairs])
    ids = inputs["input_ids"]
    contexts = [ids[row, : column + 1].tolist() for row, column in (divmod(i, ids.shape[1]) for i in before)]
    assert list(zip(contexts, targets)) == [(x + y[:t], y[t]) for x, y in pairs for t in range(len(y))]
