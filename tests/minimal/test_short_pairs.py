"""minimal/reward_model.py and minimal/dpo.py against float64, a closed form and plain transformers."""

import itertools
import math

import naive
import pytest
import short
import torch
import transformers
from short import turn
from torch.nn.functional import logsigmoid

import tiny


def plain_scores(model, folder, rows):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [row["prompt"] + row[side] + "<eos>" for row in rows for side in ("chosen", "rejected")]
    return torch.cat([model(**words(text, return_tensors="pt")).logits for text in texts]).view(-1, 2)


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_reward_model_matches_naive_float64(micro_batch_tokens):
    rows, start = tiny.ROWS["reward_model"], short.run("reward_model", learning_rate=0).folder
    flags = {"model_name_or_path": str(start), "batch_size": 8, "num_train_epochs": 2}
    out = short.run("reward_model", micro_batch_tokens=micro_batch_tokens, **flags)
    model = tiny.load(start, classifier=True).double()
    gaps = plain_scores(model, start, rows).diff().neg()
    assert out.metrics[0]["train/accuracy"] == (gaps > 0).double().mean()
    losses = ([-logsigmoid(-plain_scores(model, start, rows).diff()).mean()] for _ in range(2))
    naive.assert_same_training(out, model, losses, rates=[1e-3, 5e-4])


def test_one_score_alone_in_a_padded_batch_and_inside_ppo_with_mean_0_on_chosen_texts():
    rows, base = tiny.ROWS["reward_model"], tiny.model(kind="pad_is_eos")
    folder = short.run("reward_model", model_name_or_path=base, num_train_epochs=2).folder
    model, words = tiny.load(folder, classifier=True), transformers.AutoTokenizer.from_pretrained(folder)
    assert plain_scores(model, folder, rows)[:, 0].mean().item() == pytest.approx(model.config.score_mean, abs=1e-5)
    samples = short.run(
        "ppo", tiny.ROWS["ppo"] * 5, reward_model_path=str(folder), reward_fn=None, eval_samples=4
    ).samples
    batch = words([x["prompt"] + x["response"] + "<eos>" for x in samples], padding=True, return_tensors="pt")
    hidden = model.base_model(**batch).last_hidden_state[range(8), batch.attention_mask.sum(1) - 1]
    for logits in (model(**batch).logits, model.score(hidden)):
        expected = (logits[:, 0] - model.config.score_mean).tolist()
        assert [x["score"] for x in samples] == pytest.approx(expected, abs=1e-4)


def test_the_mean_score_is_of_the_chosen_texts_that_were_trained_on():
    rows = tiny.ROWS["reward_model"][:2]
    folder = short.run("reward_model", rows, batch_size=1, num_train_epochs=0.5).folder
    model = tiny.load(folder, classifier=True)
    assert (plain_scores(model, folder, rows)[:, 0] - model.config.score_mean).abs().min() < 1e-5


def test_a_pad_token_that_also_ends_a_turn_is_replaced():
    rows = [*map(short.as_chat, tiny.ROWS["reward_model"])]
    out = short.run("reward_model", rows, model_name_or_path=tiny.model(kind="pad_ends_turns"))
    assert tiny.load(out.folder, classifier=True).config.pad_token_id == len(tiny.tokenizer())


def test_a_new_head_has_the_papers_spread_and_follows_the_seed():
    base = tiny.model(hidden_size=256, num_hidden_layers=1)
    a, b, c = (short.run("reward_model", model_name_or_path=base, learning_rate=0, seed=x) for x in (0, 0, 1))
    assert a.weights["score.weight"].std().item() == pytest.approx(257**-0.5, rel=0.15)
    assert short.gap(a, b) == 0 and not a.weights["score.weight"].equal(c.weights["score.weight"])


def test_an_encoder_is_sent_to_the_full_reward_model():
    short.assert_refused("reward_model", ["full"], model_name_or_path=tiny.model("bert", "encoder"))


@short.each(*short.PAIRS)
def test_a_prompt_beside_the_replies_inside_them_or_both_is_used_once(script):
    def run(row):
        return short.run(script, [row], model_name_or_path=tiny.model(kind="chat"), num_train_epochs=2)

    question, yes, no = ([turn(role, x)] for role, x in [("user", "a?"), ("assistant", "yes"), ("assistant", "no")])
    for prompt, chosen, rejected in [("a?", " yes", " no"), (question, yes, no)]:
        beside = run({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        inside = {"chosen": prompt + chosen, "rejected": prompt + rejected}
        assert short.gap(beside, run(inside | {"prompt": prompt})) == 0
        assert run(inside).metrics[0]["train/loss"] == pytest.approx(beside.metrics[0]["train/loss"])
    assert short.gap(beside, run(inside)) == 0


@short.each(*short.PAIRS)
def test_a_prompt_that_only_one_reply_repeats_stays_in_that_reply(script):
    printed = short.run(script, [{"prompt": "Hi", "chosen": "Hi there", "rejected": "Go away"}]).printed
    assert "'HiHi there<eos>'" in printed and "'HiGo away<eos>'" in printed


@short.each(*short.PAIRS)
def test_conversations_that_differ_before_their_last_turn_are_refused(script):
    row = {side: [turn("user", side), turn("assistant", "b")] for side in ("chosen", "rejected")}
    short.assert_refused(script, ["full"], [row], model_name_or_path=tiny.model(kind="chat"))


@short.each(*short.PAIRS)
def test_long_and_equal_pairs_are_dropped_and_counted(script):
    good = {"prompt": "a", "chosen": "bcd", "rejected": "e"}
    rows = [good | {"rejected": "four"}, good | {"chosen": "four"}, good | {"rejected": "bcd"}, *[good] * 4]
    out = short.run(script, rows, max_length=5)
    assert short.gap(out, short.run(script, [good] * 4)) == 0 and {4, 7} <= tiny.numbers(out.printed)


@short.each(*short.PAIRS)
@pytest.mark.parametrize(("prompts", "trained"), [("abcde", 16), ("a", 18), ([""], 18)])
def test_whole_prompts_are_held_out_unless_there_is_only_one(script, prompts, trained):
    rows = [{"prompt": prompts[i % len(prompts)], "chosen": f" {i}", "rejected": " no"} for i in range(20)]
    out = short.run(script, rows, eval_samples=9, batch_size=1)
    assert len(out.metrics) == trained and f"{out.metrics[-1]['eval/accuracy']:.1%}" in out.printed


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_dpo_matches_naive_float64_and_logs_both_rewards(micro_batch_tokens):
    out, (chosen, rejected) = naive.assert_same_dpo(
        lambda h: -logsigmoid(0.3 * h), micro_batch_tokens=micro_batch_tokens
    )
    expected = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected}
    for name, x in (expected | {"accuracy": (chosen > rejected).double()}).items():
        assert out.metrics[-1][f"train/{name}"] == pytest.approx(x.mean().item(), abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dpo_starts_at_ln_2_with_rewards_of_0(dtype):
    first = short.run("dpo", dtype=dtype).metrics[0]
    assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-7) and first["train/accuracy"] == 0.5
    assert first["train/chosen_reward"] == first["train/rejected_reward"] == 0


@pytest.mark.parametrize(
    ("kind", "prompt", "chosen", "rejected"),
    [("bos", "x hel", ("<s>x ", "hello"), ("<s>x hel", "p")), ("bytes", "", ("<eos>", "lo"), ("<eos>", "p"))],
    ids=["merged token and one BOS", "no prompt"],
)
def test_dpo_scores_all_of_each_reply_on_held_out_pairs(kind, prompt, chosen, rejected):
    base, words = tiny.model(kind=kind), tiny.tokenizer(kind)
    rows = [{"prompt": prompt, "chosen": "lo", "rejected": "p"}] * 5
    out = short.run("dpo", rows, model_name_or_path=base, eval_samples=1, learning_rate=0.01)
    for side, (context, reply) in {"chosen": chosen, "rejected": rejected}.items():
        x, y = (words.encode(text, add_special_tokens=False) for text in (context, reply + "<eos>"))
        own, theirs = (tiny.response_logprobs(tiny.load(folder), x, y, 1).sum().item() for folder in (out.folder, base))
        assert out.metrics[-1][f"eval/{side}_reward"] == pytest.approx(0.1 * (own - theirs), abs=1e-5)


def test_dpo_reaches_the_exact_optimum():
    """With pairs in Bradley-Terry proportions, pi is proportional to pi_ref * exp(r / beta) among their replies."""
    odds, beta = {" a": 1, " b c": 2, " e": 3, " c a b": 4}, 0.5  # exp(r)
    rows = []
    for a, b in itertools.permutations(odds, 2):
        rows += [{"prompt": "d", "chosen": a, "rejected": b}] * odds[a]
    flags = {"batch_size": len(rows), "num_train_epochs": 150, "learning_rate": 5e-3, "beta": beta}
    out, replies = (
        short.run("dpo", rows, model_name_or_path=short.WORDS, **flags),
        [[*naive.word_ids(y), 0] for y in odds],
    )
    start, end = (naive.distribution(folder, replies).log_softmax(0) for folder in (short.WORDS, out.folder))
    optimum = (start + torch.tensor([*odds.values()]).log() / beta).log_softmax(0)
    before, after = ((p.exp() * (p - optimum)).sum().item() for p in (start, end))
    print(f"KL to the optimum: {before:.3f} before, {after:.5f} after")
    assert before > 0.3 and after < 0.02
