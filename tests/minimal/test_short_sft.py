"""Which tokens minimal/sft.py trains, and how, against plain transformers in float64."""

import naive
import pytest
import short
import torch
import transformers
from short import turn

import tiny


def mean_loss(lm, words, examples):
    """Each example is a prompt and the text that is trained after it, tokenised apart."""
    pairs = [[words.encode(text, add_special_tokens=False) for text in example] for example in examples]
    return -torch.cat([tiny.response_logprobs(lm, x, y, 1) for x, y in pairs]).mean()


@pytest.mark.parametrize("micro_batch_tokens", [1, 30, 4096])
def test_training_matches_naive_float64(micro_batch_tokens):
    rows, lm = tiny.ROWS["sft"], tiny.load(tiny.model()).double()
    out = short.run("sft", batch_size=8, num_train_epochs=4, warmup_steps=2, micro_batch_tokens=micro_batch_tokens)
    examples = [(row["prompt"], row["completion"] + "<eos>") for row in rows]
    losses = ([mean_loss(lm, tiny.tokenizer(), examples)] for _ in range(4))
    naive.assert_same_training(out, lm, losses, rates=[5e-4, 1e-3, 1e-3, 5e-4])


HISTORY = [turn("user", "a?", name="Al"), turn("assistant", "b"), turn("user", "c?")]
RENDERED = "<s>user Al\na?<end>\n<s>assistant\nb<end>\n<s>user\nc?<end>\n<s>assistant\n"


@pytest.mark.parametrize(
    ("kind", "prompt", "completion", "context", "trained"),
    [
        ("bytes", "a", " b<eos>", "a", " b<eos>"),
        ("bos", "a", " b", "<s>a", " b<eos>"),
        ("bytes", "x hel", "lo", "x ", "hello<eos>"),
        ("bytes", "hel", "lo", "<eos>", "hello<eos>"),
        ("bytes", "007", "2024-01-01", "007", "2024-01-01<eos>"),
        ("bos", HISTORY, [turn("assistant", "d")], RENDERED, "d<end>"),
    ],
    ids=["ends in EOS", "one BOS", "merged token", "merged first token", "stays text", "chat"],
)
def test_the_reply_and_its_end_are_trained_and_nothing_else(kind, prompt, completion, context, trained):
    folder = tiny.model(kind=kind)
    out = short.run("sft", [{"prompt": prompt, "completion": completion}], model_name_or_path=folder)
    expected = mean_loss(tiny.load(folder), tiny.tokenizer(kind), [(context, trained)])
    assert out.metrics[0]["train/loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert repr(context + trained) in out.printed and repr(trained) in out.printed


@pytest.mark.parametrize("is_chat", [False, True])
def test_an_overfitted_model_stops_in_plain_transformers(is_chat):
    rows = [{"prompt": text, "completion": " ok"} for text in "abcd"]
    flags = {"model_name_or_path": tiny.model("llama", "chat"), "num_train_epochs": 40, "learning_rate": 0.02}
    folder = short.run("sft", [*map(short.as_chat, rows)] if is_chat else rows, **flags).folder
    words = transformers.AutoTokenizer.from_pretrained(folder)
    ids = words("<s>user\na<end>\n<s>assistant\n" if is_chat else "a", return_tensors="pt").input_ids
    reply = tiny.load(folder).generate(ids, max_new_tokens=9)[0, ids.shape[1] :]
    assert words.eos_token_id in tiny.load(folder).generation_config.eos_token_id
    assert words.decode(reply) == ("ok<end>" if is_chat else " ok<eos>")


def test_long_rows_are_cut_and_those_left_without_a_reply_are_dropped():
    rows = [{"prompt": "x" * 5, "completion": "y"}] * 3 + [{"prompt": "ab", "completion": "cdefgh"}]
    out = short.run("sft", rows, max_length=5)
    expected = mean_loss(tiny.load(tiny.model()), tiny.tokenizer(), [("ab", "cde")])
    assert out.metrics[0]["train/loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert {1, 4} <= tiny.numbers(out.printed)
    assert tiny.load(out.folder).generation_config.eos_token_id == [tiny.tokenizer().eos_token_id]
    short.assert_refused("sft", ["--max_length"], rows[:3], max_length=5)


def test_a_row_is_cut_to_the_models_context():
    rows = [{"prompt": "a", "completion": "b" * 200}]
    assert short.gap(short.run("sft", rows, max_length=999), short.run("sft", rows, max_length=128)) == 0


def test_the_summary_has_the_held_out_loss_before_and_after():
    out = short.run("sft", tiny.ROWS["sft"][:1] * 10, eval_samples=1)
    for folder in (tiny.model(), out.folder):
        loss = mean_loss(tiny.load(folder), tiny.tokenizer(), [("a", " yes<eos>")]).item()
        assert f"{loss:.3f}" in out.printed.split("3/3")[1]
    assert out.metrics[-1]["eval/loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}<s>{{ m.content }}<end>{% endfor %}{{ '<s>think' if add_generation_prompt }}",
        "{% for m in messages %}<s>{{ m.content }}{% endfor %}{{ '<s>' if add_generation_prompt }}",
    ],
    ids=["reply does not follow the generation prompt", "no end token"],
)
def test_a_template_that_needs_the_full_script_is_refused(template, tmp_path):
    words = transformers.AutoTokenizer.from_pretrained(tiny.model(), chat_template=template)
    words.save_pretrained(tmp_path), tiny.load(tiny.model()).save_pretrained(tmp_path)
    short.assert_refused("sft", ["full"], [short.as_chat(tiny.ROWS["sft"][0])], model_name_or_path=str(tmp_path))
