"""A prompt that several texts share is computed once, where that gives the same numbers and pays."""

from types import SimpleNamespace

import probes
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import each, episodes, passes

import tiny
from rlhf_run.data.tokenizer import Text
from rlhf_run.models.shared_prompts import MASKABLE, lay_out

SHARING = ("reward_model", "dpo", "grpo")
PAIRS = [
    {"prompt": "pqrs" * 6, "chosen": "abc", "rejected": "d"},
    {"prompt": "another prompt", "chosen": "e", "rejected": "fghi"},
]


def one_step(script, rows, folder, **flags):
    """The run, and its passes other than those of sampling."""
    flags = {"model_name_or_path": folder, "learning_rate": 0} | tiny.length(script, 1) | flags
    flags |= {"num_ppo_epochs": 1} if script == "grpo" else {}
    with passes() as found:
        out = tiny.run(script, rows, **flags)
    return out, [x for x in found if not x.samples]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", sorted(MASKABLE))
def test_every_maskable_family_gives_the_logprobs_of_plain_transformers(family, attention, seen):
    folder = probes.model(family)
    flags = {"attn_implementation": None if attention == "sdpa" else attention, "group_size": 4, "batch_size": 8}
    out, found = one_step("grpo", PAIRS, folder, **flags)
    assert [(x.shares, len(x.ids)) for x in found] == [(True, 2)] * 2  # the reference, and training
    rollout, lm = seen.rollouts[0], tiny.load(folder)
    expected = torch.cat([tiny.response_logprobs(lm, x, y, 0.7) for x, y in episodes(rollout)])
    torch.testing.assert_close(rollout.ref_logprobs[rollout.mask].cpu(), expected, atol=1e-4, rtol=0)
    assert out.metrics[0]["policy/logprob_gap"] < 1e-5


@pytest.mark.parametrize("family", sorted(MASKABLE - {"granite"}))  # transformers has no classifier for it
def test_every_maskable_family_gives_the_scores_of_plain_transformers(family):
    flags = {"dataset_eval_split": "train", "eval_samples": 2, "normalize_on": "none"}
    out, found = one_step("reward_model", PAIRS, probes.model(family), **flags)
    assert {x.shares for x in found} == {True}
    model = tiny.load(out.folder, classifier=True)
    for sample in out.samples:
        for side in ("chosen", "rejected"):
            logits = model(torch.tensor([tiny.tokenizer().encode(sample[side])])).logits
            assert sample[f"{side}_score"] == pytest.approx(logits.item(), abs=1e-4)


@each(*SHARING)
def test_each_pass_reads_the_prompt_once(script):
    flags = {"stop_token": "none", "group_size": 4} if script == "grpo" else {}
    _, found = one_step(script, PAIRS[:1], tiny.model(), **flags)
    responses = 4 * 6 if script == "grpo" else 4 + 2  # each of a pair has its EOS
    assert [x.ids.numel() for x in found] == [24 + responses] * 2


@each(*SHARING)
@pytest.mark.parametrize(
    ("family", "changes"), [("mistral", {"sliding_window": 4}), ("gemma2", {}), ("bloom", {}), ("qwen3_5_text", {})]
)
def test_sliding_windows_and_other_kinds_of_attention_take_the_plain_path(script, family, changes):
    _, found = one_step(script, PAIRS, probes.model(family, **changes))
    assert {x.shares for x in found} == {False}


@each("dpo", "grpo")
def test_a_reference_that_cannot_share_takes_the_plain_path_by_itself(script):
    _, found = one_step(script, PAIRS, tiny.model(), ref_model_path=tiny.model("gemma2"))
    assert {(x.trains, x.shares) for x in found} == {(False, False), (True, True)}


@each(*SHARING)
def test_a_short_prompt_with_long_responses_takes_the_plain_path(script):
    flags = {"stop_token": "none", "response_length": 30} if script == "grpo" else {}
    _, found = one_step(script, [{"prompt": "a", "chosen": "b" * 30, "rejected": "c" * 30}], tiny.model(), **flags)
    assert {x.shares for x in found} == {False}


@pytest.mark.parametrize(("context", "tokens"), [(40, 4096), (128, 40), (128, 20)])
def test_a_group_is_split_where_it_would_not_fit_the_context_or_a_micro_batch(context, tokens):
    """Where one text is already longer than a micro-batch, its row may grow by a quarter."""
    flags = {"stop_token": "none", "group_size": 4, "micro_batch_tokens": tokens}
    out, found = one_step("grpo", PAIRS[:1], tiny.model("gptj", max_position_embeddings=context), **flags)
    assert [len(row) for x in found if x.trains for row in x.ids] == [24 + 2 * 6] * 2
    assert out.metrics[0]["policy/logprob_gap"] < 1e-5


RESPONSES = st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(1, 9), min_size=1, max_size=5)), min_size=1)


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(RESPONSES)
def test_each_token_sees_exactly_what_precedes_it_in_its_own_text(responses):
    prompts = [[1], [1, 2, 3, 4], [1, 2, 3, 5, 6, 7]]
    texts = [Text(prompts[i] + y, len(prompts[i])) for i, y in responses]
    sizes = {"hidden_size": 16, "max_position_embeddings": 128}
    config = SimpleNamespace(model_type="llama", _attn_implementation="sdpa", **sizes)
    inputs, places = lay_out(SimpleNamespace(config=config), texts, SimpleNamespace(dtype="float32"))
    ids = inputs["input_ids"].cpu()
    rows, width = ids.shape
    causal = torch.ones(rows, 1, width, width).triu(1)
    visible = inputs.get("attention_mask", causal).cpu()[:, 0] == 0
    positions = inputs.get("position_ids", torch.arange(width).repeat(rows, 1)).flatten()
    for text, own in zip(texts, places, strict=True):
        assert positions[own].tolist() == list(range(len(text.ids)))
        for t, (row, column) in enumerate(divmod(place, width) for place in own):
            assert ids[row][visible[row, column]].tolist() == text.ids[: t + 1]
