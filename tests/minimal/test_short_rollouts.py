"""How minimal/ppo.py and minimal/grpo.py sample and score."""

import shutil
from collections import Counter

import naive
import pytest
import short
import torch
import transformers

import tiny

pytestmark = short.each(*short.SAMPLING)
ZEROS = "[0] * len(responses)"


def with_generation_config(folder, **settings):
    copy = shutil.copytree(folder, tiny.new_folder() / "model")
    transformers.GenerationConfig(**settings).save_pretrained(copy)
    return str(copy)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "bloom"])
def test_a_response_does_not_depend_on_its_batch_and_starts_at_kl_0_and_ratio_1(script, family):
    flags = {
        "model_name_or_path": tiny.model(family, "pad_is_eos", use_cache=False),
        "learning_rate": 0,
        "batch_size": 8,
    }
    rows = [*tiny.ROWS["ppo"][:7], {"prompt": "a<eos>b"}]
    together, alone = (short.run_recorded(script, ZEROS, rows, micro_batch_tokens=x, **flags) for x in (4096, 1))
    assert together.batches == alone.batches
    assert abs(together.metrics[0]["objective/kl"]) < 1e-4 and together.metrics[0]["policy/approxkl_avg"] < 1e-8


def test_a_cold_policy_samples_what_plain_transformers_decodes_greedily(script):
    folder, words = tiny.model(use_cache=False, initializer_range=1.0), tiny.tokenizer()
    flags = {"model_name_or_path": folder, "temperature": 1e-4, "learning_rate": 0, "batch_size": 8}
    (batch,) = short.run_recorded(script, ZEROS, **flags).batches
    for prompt, response in zip(batch["prompts"], batch["responses"]):
        ids = tiny.load(folder).generate(torch.tensor([words.encode(prompt)]), max_new_tokens=6)[0]
        assert prompt + response == words.decode(ids, skip_special_tokens=True)


def test_draws_match_the_softmax_whatever_the_generation_config_says(script):
    folder = with_generation_config(short.WORDS, do_sample=True, top_k=1, repetition_penalty=5.0, min_new_tokens=3)
    flags = {"batch_size": 4000, "response_length": 1, "temperature": 0.5, "micro_batch_tokens": 10**5}
    (batch,) = short.run_recorded(script, ZEROS, [{"prompt": "d"}], model_name_or_path=folder, **flags).batches
    counts = Counter(y.strip() for y in batch["responses"])
    expected = (naive.distribution(short.WORDS, [[i] for i in range(6)]) / 0.5).softmax(0)
    assert [counts[y] / 4000 for y in ["", *"abcde"]] == pytest.approx(expected.tolist(), abs=0.025)


def test_each_eos_id_ends_a_response_and_only_those_that_never_stop_are_penalised(script):
    flags = {"model_name_or_path": with_generation_config(short.WORDS, eos_token_id=[2]), "response_length": 3}
    rows, flags = [{"prompt": "b <eos> d"}] * 400, flags | {"eval_samples": 40, "missing_eos_penalty": 2}
    samples = short.run_recorded(script, "[5] * len(responses)", rows, **flags).samples
    for x in samples:
        assert "b" not in x["response"] and x["length"] == len(x["response"].split()) + x["stopped"]
        assert x["score"] == (5 if x["stopped"] else 3) and (x["stopped"] or x["length"] == 3)
    assert {x["stopped"] for x in samples} == {True, False}
    endless = short.run_recorded(script, ZEROS, rows, **flags, stop_token="none").samples
    assert {(x["length"], x["stopped"]) for x in endless} == {(3, False)}


def test_the_saved_model_stops_at_the_end_of_a_turn(script):
    out = short.run(script, [*map(short.as_chat, tiny.ROWS["ppo"])], model_name_or_path=tiny.model(kind="chat"))
    stops = tiny.load(out.folder).generation_config.eos_token_id
    assert tiny.tokenizer("chat").convert_ids_to_tokens(stops) == ["<eos>", "<end>"]


def test_samples_have_each_responses_kl_and_the_summary_their_means(script):
    flags = {"model_name_or_path": short.WORDS, "eval_samples": 4, "learning_rate": 0.01}
    out = short.run_recorded(script, naive.SCORE, naive.PROMPTS * 10, **flags)
    assert [x["step"] for x in out.samples] == [0] * 4 + [2] * 4 and len(out.batches) == 4
    for x in out.samples[4:]:
        episode = naive.word_ids(x["prompt"]), naive.word_ids(x["response"]) + [0] * x["stopped"]
        own, theirs = (
            tiny.response_logprobs(tiny.load(path), *episode, 0.7).sum() for path in (out.folder, short.WORDS)
        )
        assert x["kl"] == pytest.approx((own - theirs).item(), abs=1e-4)
    before, after = (sum(x["score"] for x in half) / 4 for half in (out.samples[:4], out.samples[4:]))
    assert out.metrics[-1]["eval/scores"] == pytest.approx(after) and before != after
    assert all(f"{x:.2f}" in out.printed.split("2/2")[1] for x in (before, after))


def test_held_out_prompts_are_never_trained_on(script):
    out = short.run_recorded(script, ZEROS, [{"prompt": f"p{i}"} for i in range(20)], eval_samples=9, batch_size=40)
    before, trained, after = (set(batch["prompts"]) for batch in out.batches)
    assert before == after and len(before) == 2 and len(trained) == 18 and not trained & before


def test_a_head_wider_than_the_tokenizer_is_no_trouble(script):
    out = short.run(script, model_name_or_path=tiny.model(vocab_size=600), learning_rate=0)
    assert out.metrics[1]["policy/approxkl_avg"] < 1e-8


def test_prompts_that_leave_no_room_for_the_response_are_dropped(script):
    rows = [{"prompt": "x" * 123}, {"prompt": "y" * 122}]
    for limit in (None, 999):
        assert set(short.run_recorded(script, ZEROS, rows, max_prompt_length=limit).batches[0]["prompts"]) == {
            "y" * 122
        }
    short.assert_refused(script, ["--response_length"], rows, response_length=7)
    short.assert_refused(script, ["--max_prompt_length"], rows, max_prompt_length=121)


def test_a_reward_function_gets_text_and_the_rows_other_columns_unchanged(script):
    rows = [
        {"prompt": [short.turn("user", "a?")], "answer": "007", "day": "2024-01-01", "n": 7},
        {"prompt": "b", "x": 1},
    ]
    (batch,) = short.run_recorded(script, ZEROS, rows, model_name_or_path=tiny.model(kind="chat"), batch_size=8).batches
    cells = set(zip(*(batch[key] for key in ("prompts", "answer", "day", "n", "x"))))
    assert cells == {("user\na?\nassistant\n", "007", "2024-01-01", 7, None), ("b", None, None, None, 1)}


@pytest.mark.parametrize("hook", ["nan", "too_few"])
def test_a_bad_reward_names_its_function(script, hook):
    short.assert_refused(script, [hook], tiny.ROWS["ppo"] * 3, reward_fn=f"{tiny.HOOKS}:{hook}", eval_samples=2)


def test_a_reward_model_with_a_short_context_reads_the_end_and_adds_to_the_function(script):
    judge = tiny.model("bert", "encoder", 2, max_position_embeddings=12)
    flags = {"reward_model_path": judge, "reward_label": "LABEL_1", "eval_samples": 4}
    out, words = (
        short.run_recorded(script, "[10] * len(responses)", tiny.ROWS["ppo"] * 5, **flags),
        tiny.tokenizer("encoder"),
    )
    for x in out.samples:
        first, *middle, last = words.encode(x["prompt"] + x["response"])
        logits = tiny.load(judge, classifier=True)(torch.tensor([[first, *middle[-10:], last]])).logits
        assert x["score"] == pytest.approx(10 + logits[0, 1].item(), abs=1e-4)
    assert 12 in tiny.numbers(out.printed)


def test_models_that_cannot_do_their_job_are_refused(script, tmp_path):
    short.assert_refused(script, ["--reward_model_path", "--reward_fn"], reward_fn=None)
    short.assert_refused(script, [tiny.model(seed=1)], reward_model_path=tiny.model(seed=1))
    short.assert_refused(script, ["--reward_label", "LABEL_2"], reward_model_path=tiny.model(labels=3))
    transformers.BartConfig().save_pretrained(tmp_path)
    short.assert_refused(script, ["decoder"], model_name_or_path=str(tmp_path))


def test_a_conversation_that_ends_in_a_reply_is_refused(script):
    row = {"prompt": [short.turn("user", "a"), short.turn("assistant", "b")]}
    short.assert_refused(script, ["full"], [row], model_name_or_path=tiny.model(kind="chat"))
