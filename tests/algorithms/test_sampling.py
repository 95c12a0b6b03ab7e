"""How PPO and GRPO sample: the distribution, the KV cache, stop tokens and prompts."""

import math
import re
from collections import Counter

import probes
import pytest
import torch
import transformers
from probes import each, episodes, evaluated, passes, with_generation_config

import naive
import tiny
from rlhf_run.models import language, sampling
from templates import turns

pytestmark = each(*tiny.RL)
FAMILIES = ["gpt2", "gpt_neox", "gptj", "llama", "qwen2", "gemma2", "gemma3_text", "granite", "bloom", "opt"]
FAMILIES += ["qwen3_5_text", "lfm2"]  # hybrids, with recurrent or convolutional layers


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_agrees_with_the_models_own_full_pass(script, family, seen):
    """Uneven and repeated prompts, and responses that end early. Granite scales its logits, and Gemma 2 caps them."""
    folder = probes.model(family, "words", vocab_size=8)  # wider than the tokenizer, as Pythia is
    flags = {"learning_rate": 0, "temperature": 0.6, "batch_size": 12, "response_length": 10, "total_episodes": 12}
    lm, entropies = tiny.load(folder).requires_grad_(False), []
    first = torch.stack([lm(torch.tensor([naive.word_ids(row["prompt"])])).logits[0, -1] for row in naive.PROMPTS])
    chances = (first / 0.6).softmax(1).mean(0)[1:6]
    flags["stop_token"] = "abcde"[(chances - 0.2).abs().argmin()]  # a word that is neither rare nor certain
    (logged,) = tiny.run(script, naive.PROMPTS, model_name_or_path=folder, **flags).metrics
    rollout = seen.rollouts[0]
    lengths = rollout.mask.sum(1)
    assert lengths.min() <= 4 < lengths.max()  # so some rows left the cache
    for i, (x, y) in enumerate(episodes(rollout)):
        logits = lm(torch.tensor([x + y]), use_cache=False).logits[0, len(x) - 1 : -1].double() / 0.6
        expected = torch.zeros(rollout.mask.shape[1])
        expected[: len(y)] = logits.log_softmax(1)[range(len(y)), y]
        for got in (rollout.logprobs, rollout.ref_logprobs):
            torch.testing.assert_close(got[i].cpu(), expected, atol=1e-4, rtol=0)
        entropies.append(torch.distributions.Categorical(logits=logits).entropy())
    assert (logged["objective/kl"], logged["val/ratio"]) == pytest.approx((0, 1), abs=1e-4)
    assert logged["policy/logprob_gap"] < 1e-5 and logged["policy/approxkl_avg"] < 1e-8
    entropy = torch.cat(entropies).mean()
    assert logged["policy/entropy_avg"] == pytest.approx(entropy.item(), abs=1e-4)


@pytest.mark.parametrize("is_fused", [True, False])
def test_logprob_and_entropy_worked_on_paper(script, is_fused, seen, monkeypatch):
    """Logits of 0 and ln 2 at temperature 0.5 give the probabilities 0.2 and 0.8."""
    monkeypatch.setattr(language, "has_plain_head", lambda *_: is_fused)
    flags = {"temperature": 0.5, "learning_rate": 0, "batch_size": 8}
    (logged,) = tiny.run(script, model_name_or_path=probes.with_logits(0, math.log(2)), **flags).metrics
    rollout = seen.rollouts[0]
    expected = [{0: -1.6094, 1: -0.2231}[token] for _, y in episodes(rollout) for token in y]
    for got in (rollout.logprobs, rollout.ref_logprobs):
        assert got[rollout.mask].tolist() == pytest.approx(expected, abs=1e-4)
    assert logged["policy/entropy_avg"] == pytest.approx(0.5004, abs=1e-4)


def test_draws_match_the_softmax_whatever_the_generation_config_says(script):
    folder = with_generation_config(naive.WORDS, do_sample=True, top_k=1, repetition_penalty=5.0, min_new_tokens=3)
    flags = {"batch_size": 2000, "response_length": 2, "temperature": 0.8, "stop_token": "none", "num_ppo_epochs": 1}
    flags |= {"model_name_or_path": folder, "micro_batch_tokens": 10**5}
    hook = probes.function("f = lambda completion_ids: [6 * a + b for a, b in completion_ids]")
    scores = [x["score"] for x in evaluated(script, [{"prompt": "d"}] * 2000, reward_fn=hook, **flags).samples]
    lm, counts = tiny.load(naive.WORDS).requires_grad_(False), Counter(scores)
    expected = [2000 * tiny.response_logprobs(lm, [4], [*divmod(i, 6)], 0.8).sum().exp() for i in range(36)]
    assert sum((counts[i] - e) ** 2 / e for i, e in enumerate(expected)) < 66.6  # chi-squared, 35 degrees, p = 0.001


def test_a_cold_policy_samples_what_plain_transformers_decodes_greedily(script):
    folder, words = tiny.model(use_cache=False, initializer_range=1.0), tiny.tokenizer()
    lm = tiny.load(folder)
    for x in evaluated(script, tiny.ROWS[script], model_name_or_path=folder, temperature=1e-4).samples:
        ids = lm.generate(torch.tensor([words.encode(x["prompt"])]), max_new_tokens=6)[0]
        assert x["prompt"] + x["response"] == words.decode(ids, skip_special_tokens=True)


def test_pad_token_and_padding_side_make_no_difference(script):
    rows = [*tiny.ROWS[script][:3], {"prompt": "one<eos>two"}]
    a, b = (tiny.run(script, rows, model_name_or_path=tiny.model(kind=kind)) for kind in ("bytes", "pad_is_eos"))
    assert tiny.repeatable(a.metrics) == tiny.repeatable(b.metrics)


def test_a_row_alone_and_beside_longer_rows_gives_the_same(script, seen):
    flags = {"model_name_or_path": naive.WORDS, "reward_model_path": tiny.model(labels=1), "response_length": 16}
    flags |= {"value_model_path": tiny.model("gpt2", "words", 1)} if script == "ppo" else {}
    alone, together = (tiny.run(script, micro_batch_tokens=n, **flags) for n in (1, 4096))
    assert [x.texts for x in seen.rollouts[:2]] == [x.texts for x in seen.rollouts[2:]]
    for a, b in zip(tiny.repeatable(alone.metrics), tiny.repeatable(together.metrics), strict=True):
        assert a == pytest.approx(b, abs=1e-4)


@pytest.mark.parametrize("gradient_checkpointing", [False, True])
def test_dropout_is_off_even_where_it_is_a_plain_number(script, gradient_checkpointing):
    flags = {"gradient_checkpointing": gradient_checkpointing, "learning_rate": 0, "total_episodes": 4}
    (logged,) = tiny.run(script, model_name_or_path=tiny.model("llama", attention_dropout=0.5), **flags).metrics
    assert abs(logged["objective/kl"]) < 1e-4 and logged["policy/approxkl_avg"] < 1e-8


def test_a_prompt_is_read_once_and_finished_responses_leave_the_cache(script, seen):
    flags = {"batch_size": 16, "response_length": 40, "model_name_or_path": probes.with_logits(0, 1)}
    with passes() as found:
        tiny.run(script, [{"prompt": "a b c d e"}, {"prompt": "e d c"}], **flags)
    prompts, *steps = (x.ids for x in found if x.samples)
    lengths = seen.rollouts[0].mask.sum(1)
    assert prompts.shape == (2, 5) and lengths.min() < 4 and 8 < lengths.max() <= len(steps) + 1 < lengths.max() + 4
    for done, ids in enumerate(steps, 1):  # a row stays for at most three tokens after its last
        assert (lengths > done).sum() <= ids.numel() <= (lengths > done - 4).sum()


def test_the_old_logprobs_come_from_sampling_and_need_no_pass_of_their_own(script):
    with passes() as found:
        tiny.run(script, [{"prompt": "abc"}], total_episodes=4, num_ppo_epochs=1)
    others = [x.trains for x in found if not x.samples]
    assert others == {"ppo": [False, False, True], "grpo": [False, True]}[script]  # the reference, and PPO's values


@pytest.mark.parametrize(("stop_token", "stops"), [("eos", {0, 2}), ("c", {0, 2, 3}), ("none", set())])
def test_each_stop_token_ends_the_response_and_is_trained(script, stop_token, stops, seen):
    flags = {"batch_size": 64, "response_length": 5, "reward_fn": f"{tiny.HOOKS}:constant", "num_ppo_epochs": 1}
    flags |= {"stop_token": stop_token, "missing_eos_penalty": 3 if stops else None}
    folder = with_generation_config(naive.WORDS, eos_token_id=[2])
    tiny.run(script, [{"prompt": "a <eos> b"}], model_name_or_path=folder, **flags)
    rollout, responses = seen.rollouts[0], [y for _, y in episodes(seen.rollouts[0])]
    assert {y[-1] for y in responses if len(y) < 5} == stops and not any(stops & set(y[:-1]) for y in responses)
    assert rollout.mask.sum(1).tolist() == [len(y) for y in responses] == [x["length"] for x in rollout.samples]
    assert rollout.scores.tolist() == [1 if y[-1] in stops or not stops else -2 for y in responses]
    for sample, y in zip(rollout.samples, responses):  # the text keeps a stop token that is no EOS
        assert naive.word_ids(sample["response"]) == [token for token in y if token not in (0, 2)]
        assert sample["stopped"] == (y[-1] in stops)


def test_the_saved_model_stops_at_the_end_of_a_turn(script):
    out = tiny.run(script, [{"prompt": turns("a")}], model_name_or_path=tiny.model(kind="chat"))
    stops = tiny.load(out.folder).generation_config.eos_token_id
    assert tiny.tokenizer("chat").convert_ids_to_tokens(stops) == ["<eos>", "<end>"]


def test_prompt_forms_give_the_same_ids(script):
    ids = tiny.tokenizer("chat").encode("<s>user\nhi<end>\n<s>assistant\n")
    rows = [{"prompt": turns("hi")}, {"messages": turns("hi", "x")}, {"input_ids": ids}]
    rows.append({"input_ids": [0, *ids], "attention_mask": [0] + [1] * len(ids)})
    kept = tiny.start_up(script, rows, model_name_or_path=tiny.model(kind="chat")).rows
    assert [list(row.ids) for row in kept] == [ids] * 4


@pytest.mark.parametrize(("given", "limit"), [(None, 122), (999, 122), (20, 20)])
def test_prompts_that_are_too_long_are_dropped_at_start_up(script, given, limit):
    rows = [{"prompt": "x" * limit}] * 2 + [{"prompt": "x" * (limit + 1)}] * 13
    start = tiny.start_up(script, rows, max_prompt_length=given)
    assert [len(row.ids) for row in start.rows] == [limit] * 2
    assert "--max_prompt_length" in start.text and start.numbers >= {13, limit}


def test_a_response_may_end_at_the_last_position_of_the_context_but_not_fill_it(script):
    out = tiny.run(script, [{"prompt": "x" * 122}], stop_token="none", total_episodes=4)
    assert out.metrics[0]["objective/response_length"] == 6
    with tiny.refused("--response_length", 128):
        tiny.run(script, response_length=128)


def test_a_prompt_must_fit_the_shortest_context_of_all_models(script):
    rows = [{"prompt": "x" * 11}, {"prompt": "y" * 10}]
    for flag in ["ref_model_path", "value_model_path"] if script == "ppo" else ["ref_model_path"]:
        kept = tiny.start_up(script, rows, **{flag: tiny.model(max_position_embeddings=16)}).rows
        assert [len(row.ids) for row in kept] == [10]


def test_a_model_without_a_kv_cache_is_refused(script):
    with tiny.refused("mamba"):
        tiny.run(script, model_name_or_path=tiny.model("mamba"))


def test_a_model_whose_cache_gives_other_logprobs_is_refused_and_in_bf16_gets_a_warning(script, monkeypatch):
    def forgetful(self, keys, values, *args, **kwargs):
        return transformers.DynamicCache.update(self, keys, 0 * values, *args, **kwargs)

    monkeypatch.setattr(sampling.KVCache, "update", forgetful)
    with tiny.refused("sampling", "one distribution") as refusal:
        tiny.run(script)
    assert 0.1 < float(re.search(r"by ([\d.]+)", str(refusal.value))[1]) < 9 and "RoPE" not in str(refusal.value)
    assert tiny.printed(script, dtype="bfloat16").count("--dtype float32") == 1
    monkeypatch.undo()
    assert "--dtype float32" not in tiny.printed(script, dtype="bfloat16")


def test_a_gap_as_wide_as_the_rounding_of_bf16_gets_no_warning(script, monkeypatch):
    def a_little_off(*inputs, sample=sampling.sample_round):
        tokens, logprobs, mask = sample(*inputs)
        return [tokens, logprobs + 0.045 * mask, mask]

    monkeypatch.setattr(sampling, "sample_round", a_little_off)
    assert "--dtype float32" not in tiny.printed(script, dtype="bfloat16")
