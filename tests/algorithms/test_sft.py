"""SFT: its loss, which tokens it trains, and its evaluation."""

import math

import pytest
import torch
import transformers
from probes import evaluated, with_logits

import naive
import tiny

CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "one?"},
    {"role": "assistant", "content": "uno"},
    {"role": "user", "content": "two?"},
    {"role": "assistant", "content": "dos"},
]


def marked(row, kind="bytes", **flags):
    shown = tiny.first_row("sft", [row], model_name_or_path=tiny.model(kind=kind), **flags)
    return shown.replace("⟦", "[").replace("⟧", "]")


def mean_loss(lm, examples):
    """Each example is a prompt and the text that is trained after it, tokenised apart."""
    pairs = [map(tiny.tokenizer().encode, example) for example in examples]
    return -torch.cat([tiny.response_logprobs(lm, x, y, 1) for x, y in pairs]).mean()


@naive.both_ways
@pytest.mark.parametrize("micro_batch_tokens", [1, 30, 4096])
def test_training_matches_naive_float64(micro_batch_tokens):
    lm = tiny.load(tiny.model()).double()
    out = tiny.run("sft", batch_size=8, num_train_epochs=4, warmup_steps=2, micro_batch_tokens=micro_batch_tokens)
    examples = [(row["prompt"], row["completion"] + "<eos>") for row in tiny.ROWS["sft"]]
    naive.assert_same_training(out, lm, ([mean_loss(lm, examples)] for _ in range(4)), rates=[5e-4, 1e-3, 1e-3, 5e-4])


@naive.both_ways
def test_the_loss_is_the_mean_over_tokens_and_not_over_micro_batches():
    """One `b` of loss 4 is in one micro-batch, and three `a` of loss 0.0185 are in another."""
    folder = with_logits(-50, math.log(1 - math.exp(-4)), -4)
    rows = [{"prompt": "a a a", "completion": " b"}, {"prompt": "a", "completion": " a a a"}]
    (logged,) = tiny.run("sft", rows, model_name_or_path=folder, max_length=4, micro_batch_tokens=1).metrics
    assert logged["train/loss"] == pytest.approx((4 + 3 * 0.0185) / 4, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "way"),
    [(family, "runner") for family in ["gpt2", "gptj", "llama", "gemma2", "granite", "mamba"]]
    + [(family, "script") for family in ["gpt2", "gptj", "llama", "mamba"]],  # the others cap or scale their logits
)
def test_loss_and_gradients_match_plain_transformers(family, way, seen):
    folder, words = tiny.model(family), tiny.tokenizer()
    with tiny.as_scripts(way == "script"):
        out = tiny.run("sft", model_name_or_path=folder, batch_size=8, micro_batch_tokens=40)
    rows = [(words.encode(row["prompt"]), words.encode(row["completion"] + "<eos>")) for row in tiny.ROWS["sft"]]
    ids = torch.tensor([x + y + [0] * (40 - len(x + y)) for x, y in rows])
    labels = torch.tensor([[-100] * len(x) + y + [-100] * (40 - len(x + y)) for x, y in rows])
    lm = tiny.load(folder)
    loss = lm(ids, labels=labels).loss
    loss.backward()
    assert out.metrics[0]["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert out.metrics[0]["train/tokens"] == sum(len(x + y) for x, y in rows)
    expected = {f"lm.{name}": p.grad for name, p in lm.named_parameters()}
    torch.testing.assert_close(seen.grads[0], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "row", "expected"),
    [
        ("bytes", {"text": "abc"}, "a[bc<eos>]"),
        ("bytes", {"text": "abc<eos>"}, "a[bc<eos>]"),
        ("bytes", {"text": "abc<eos>\n"}, "a[bc<eos>]"),
        ("bos", {"text": "abc"}, "<s>[abc<eos>]"),
        ("bos", {"text": "<s>abc"}, "<s>[abc<eos>]"),
        ("pad_is_eos", {"prompt": "2+2=", "completion": "4"}, "2+2=[4<eos>]"),
        ("bytes", {"prompt": "a", "completion": " b<eos>"}, "a[ b<eos>]"),
        ("bos", {"prompt": "a", "completion": " b"}, "<s>a[ b<eos>]"),
        ("bytes", {"prompt": "007", "completion": "2024-01-01"}, "007[2024-01-01<eos>]"),
        ("bytes", {"prompt": "o hel", "completion": "lo"}, "o [hello<eos>]"),
        ("bytes", {"prompt": "hel", "completion": "lo"}, "<eos>[hello<eos>]"),
        ("bos", {"messages": CHAT[1:3]}, "<s>user\none?<end>\n<s>assistant\n[uno<end>]"),
        ("bos", {"messages": [CHAT[1] | {"name": "Al"}, CHAT[2]]}, "<s>user Al\none?<end>\n<s>assistant\n[uno<end>]"),
        ("bytes", {"messages": CHAT[1:4]}, "User:\none?\n\nAssistant:\n[uno<eos>]"),
        (
            "chat",
            {"messages": CHAT},
            "<s>system\nbe brief<end>\n<s>user\none?<end>\n<s>assistant\n[uno<end>]\n"
            "<s>user\ntwo?<end>\n<s>assistant\n[dos<end>]",
        ),
        (
            "chat",
            {"prompt": CHAT[1:4], "completion": CHAT[4:]},
            "<s>user\none?<end>\n<s>assistant\nuno<end>\n<s>user\ntwo?<end>\n<s>assistant\n[dos<end>]",
        ),
    ],
)
def test_responses_and_their_terminators_are_trained_and_nothing_else(kind, row, expected):
    assert marked(row, kind) == expected


def test_train_on_prompt_trains_everything():
    assert marked({"prompt": "2+2=", "completion": "4"}, train_on_prompt=True) == "2[+2=4<eos>]"
    assert marked({"prompt": "hel", "completion": "lo"}, train_on_prompt=True) == "hello[<eos>]"


@pytest.mark.parametrize(("overlong", "expected"), [("keep_start", "abc[de]"), ("keep_end", "c[def<eos>]")])
def test_overlong_rows_are_cut_from_either_end(overlong, expected):
    assert marked({"prompt": "abc", "completion": "def"}, max_length=5, overlong=overlong) == expected


@pytest.mark.parametrize(
    ("overlong", "row"),
    [("keep_start", {"prompt": "abcdefgh", "completion": "x"}), ("drop", {"prompt": "a", "completion": "bcde"})],
    ids=["no label is left", "asked for"],
)
def test_overlong_rows_are_dropped_and_counted(overlong, row):
    flags = {"max_length": 5, "overlong": overlong}
    start = tiny.start_up("sft", [row] * 13 + [{"prompt": "a", "completion": "bcd"}] * 2, **flags)
    assert len(start.rows) == 2 and 13 in start.numbers and "--max_length" in start.text
    with tiny.refused("rows.jsonl", "--max_length"):
        tiny.run("sft", [row], **flags)


@pytest.mark.parametrize("chat", [False, True])
def test_overfitted_responses_stop_under_plain_generate(chat):
    pairs = {"a?": "one", "b?": "two", "c?": "six", "d?": "ten"}
    wrap = (lambda text: [{"role": "user", "content": text}]) if chat else str
    rows = [{"prompt": wrap(x), "completion": y} for x, y in pairs.items()]
    folder = tiny.model(kind="chat" if chat else "pad_is_eos")
    out = tiny.run("sft", rows, model_name_or_path=folder, max_steps=80, learning_rate=0.02, save_steps=0)
    lm, words = tiny.load(out.folder), transformers.AutoTokenizer.from_pretrained(out.folder)
    assert words.eos_token_id in lm.generation_config.eos_token_id
    for x, y in pairs.items():
        text = words.apply_chat_template(wrap(x), add_generation_prompt=True, tokenize=False) if chat else x
        ids = lm.generate(**words(text, return_tensors="pt"), max_new_tokens=20)
        assert words.decode(ids[0]) == text + y + ("<end>" if chat else "<eos>")


def test_a_stop_token_without_an_embedding_is_refused():
    with tiny.refused("--tokenizer_name"):
        tiny.run("sft", model_name_or_path=tiny.model(vocab_size=260, eos_token_id=None))


@pytest.mark.parametrize(
    ("weights", "expected"), [((0, 1), ["dos<end>"]), ((1, 0), ["uno<end>"]), ((1, 1), ["uno<end>", "dos<end>"])]
)
def test_a_turn_of_weight_0_is_only_context(weights, expected):
    turns = [CHAT[1], CHAT[2] | {"weight": weights[0]}, CHAT[3], CHAT[4] | {"weight": weights[1]}]
    assert [x.split("]")[0] for x in marked({"messages": turns}, "chat").split("[")[1:]] == expected


@pytest.mark.parametrize(("context", "given", "kept"), [(128, 999, 128), (2048, None, 1024), (2048, 1100, 1100)])
def test_a_row_is_cut_to_1024_tokens_by_default_and_always_to_the_context(context, given, kept):
    flags = {"model_name_or_path": tiny.model(max_position_embeddings=context), "max_length": given}
    assert len(tiny.start_up("sft", [{"text": "b" * 1200}], **flags).rows[0].ids) == kept


def test_the_first_row_is_shown_with_what_is_trained():
    text = tiny.start_up("sft", [{"messages": CHAT[1:]}], model_name_or_path=tiny.model(kind="chat")).text
    assert "assistant\\n⟦uno<end>⟧\\n<s>user" in text and "⟦dos<end>⟧" in text


def test_evaluation_gives_the_loss_per_token_and_its_perplexity_before_and_after():
    rows = [{"text": "abcd"}, {"prompt": "one", "completion": "s"}]
    out = tiny.run("sft", eval_samples=4, eval_dataset_name=tiny.write_rows(rows))
    for prefix, logged, folder in [("initial", out.metrics[0], tiny.model()), ("eval", out.metrics[-1], out.folder)]:
        loss = mean_loss(tiny.load(folder), [("a", "bcd<eos>"), ("one", "s<eos>")]).item()
        assert [logged[f"{prefix}/loss"], math.log(logged[f"{prefix}/perplexity"])] == pytest.approx([loss] * 2)
    assert [sample["prompt"] for sample in out.samples] == ["ab", "one"]
    assert "Assistant:" in transformers.AutoTokenizer.from_pretrained(out.folder).chat_template


def test_a_sample_is_the_greedy_response_as_far_as_the_context_allows():
    folder = tiny.model(kind="words", max_position_embeddings=8, seed=1)
    (sample,) = evaluated("sft", [{"prompt": "a b", "completion": " c"}], model_name_or_path=folder).samples
    ids = tiny.load(folder).generate(torch.tensor([[1, 2]]), max_length=8)[0]
    assert sample["prompt"] + sample["response"] == tiny.tokenizer("words").decode(ids)
