"""The reward model: its loss, its pairs, its normalisation and its evaluation."""

import math

import pytest
import torch
import transformers
from probes import evaluated, on_path, saved
from torch import tensor
from torch.nn.functional import logsigmoid

import naive
import reward_model
import tiny

BACKBONES = [(family, "bytes") for family in ["gpt2", "gpt_neox", "gptj", "llama", "qwen2", "qwen3", "gemma2"]]
BACKBONES += [("bert", "encoder"), ("roberta", "encoder")]


def plain_scores(folder, rows):
    """Normalised scores (B, 2) from plain transformers, in one padded batch."""
    model, words = tiny.load(folder, classifier=True), transformers.AutoTokenizer.from_pretrained(folder)
    end = "" if "bert" in model.config.model_type else "<eos>"
    texts = [row["prompt"] + row[side] + end for row in rows for side in ("chosen", "rejected")]
    logits = model(**words(texts, padding=True, return_tensors="pt")).logits.detach().view(-1, 2)
    return (logits - model.config.score_mean) / model.config.score_std


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
@pytest.mark.parametrize("path", ["shared", "plain", "script"])
def test_reward_model_matches_naive_float64(path, micro_batch_tokens):
    rows, start = tiny.ROWS["reward_model"], tiny.run("reward_model", learning_rate=0).folder
    flags = {"model_name_or_path": str(start), "batch_size": 8, "num_train_epochs": 2}
    with on_path("reward_model", path):
        out = tiny.run("reward_model", micro_batch_tokens=micro_batch_tokens, **flags)
    model = tiny.load(start, classifier=True).double()
    texts = [tiny.tokenizer().encode(row["prompt"] + row[x] + "<eos>") for row in rows for x in ("chosen", "rejected")]

    def gaps():
        chosen, rejected = torch.cat([model(tensor([ids])).logits for ids in texts]).view(-1, 2).T
        return chosen - rejected

    assert out.metrics[0]["train/accuracy"] == (gaps() > 0).double().mean()
    assert out.metrics[0]["train/tokens"] == sum(map(len, texts))
    naive.assert_same_training(out, model, ([-logsigmoid(gaps()).mean()] for _ in range(2)), rates=[1e-3, 5e-4])


def test_margins_do_not_broadcast():
    loss = reward_model.preference_loss(tensor([[1.0, 0.0], [0.0, 0.0]]), tensor([1.0, 0.0]), 0)
    assert loss.mean().item() == pytest.approx(0.6931, abs=1e-4)


def test_centring_worked_on_paper():
    assert reward_model.preference_loss(tensor([[3.0, 1.0]]), tensor([0.0]), 0.01) == pytest.approx(0.2869, abs=1e-4)


CASES = [(*backbone, 80) for backbone in BACKBONES] + [("gpt2", "bytes", 1), ("gpt2", "pad_is_eos", 4096)]


@pytest.mark.parametrize(
    ("family", "kind", "tokens", "way"),
    [(*x, "runner") for x in CASES] + [(*x, "script") for x in CASES if x[1] != "encoder"],
)
def test_loss_and_gradients_match_plain_transformers(family, kind, tokens, way, seen):
    """Most of these families run a pair's common opening once. Plain transformers runs each text alone."""
    rows = [row | {"margin": i / 10} for i, row in enumerate(tiny.ROWS["reward_model"])]
    rows += [
        {"prompt": "p", "chosen": "q", "rejected": "q<eos>r"},
        {"prompt": "p", "chosen": "q<eos>r", "rejected": "q"},
    ]
    flags = {"batch_size": 10, "learning_rate": 0, "center_rewards_coefficient": 0.1, "micro_batch_tokens": tokens}
    with tiny.as_scripts(way == "script"):
        out = tiny.run("reward_model", rows, model_name_or_path=tiny.model(family, kind), **flags)
    model, words = tiny.load(out.folder, classifier=True), transformers.AutoTokenizer.from_pretrained(out.folder)
    loss, wins = 0, 0
    for row in rows:
        texts = [row["prompt"] + row[side] + "<eos>" * (kind != "encoder") for side in ("chosen", "rejected")]
        a, b = (model(tensor([words.encode(text)])).logits[0, 0] for text in texts)
        loss += (torch.log1p(torch.exp(b - a + row.get("margin", 0))) + 0.1 * (a + b) ** 2) / 10
        wins += int(a > b)
    loss.backward()
    assert out.metrics[0]["train/accuracy"] == pytest.approx(wins / 10)
    assert out.metrics[0]["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = {f"classifier.{name}": p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(seen.grads[0], expected, atol=1e-5, rtol=0)


@naive.both_ways
@pytest.mark.parametrize(("on", "scale"), [("chosen", False), ("all", True), ("none", False)])
def test_normalisation_is_saved_in_the_config(on, scale):
    folder = tiny.run("reward_model", normalize_on=on, normalize_std=scale).folder
    scores, config = plain_scores(folder, tiny.ROWS["reward_model"]), transformers.AutoConfig.from_pretrained(folder)
    sample = scores[:, 0] if on == "chosen" else scores
    assert (config.score_mean if on == "none" else sample.mean()) == pytest.approx(0, abs=1e-5)
    assert (sample.std(correction=0) if scale else config.score_std) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("overlong", "kept"), [("drop", 2), ("keep_start", 2), ("keep_end", 15)])
def test_overlong_pairs_are_dropped_or_cut_and_counted(overlong, kept):
    """Cut to their start, these pairs have nothing left to tell their texts apart."""
    rows = [{"chosen": "a", "rejected": "b"}] * 2 + [{"prompt": "12345", "chosen": "a", "rejected": "b"}] * 13
    start = tiny.start_up("reward_model", rows, max_length=4, overlong=overlong)
    assert len(start.rows) == kept and start.numbers >= {4, 13}
    assert ("--overlong" if overlong == "keep_end" else "--max_length") in start.text


@pytest.mark.parametrize(
    ("family", "kind", "overlong", "expected"),
    [
        ("gpt2", "bytes", "keep_start", "⟦a1234⟧ over ⟦b1234⟧"),
        ("gpt2", "bytes", "keep_end", "456⟦c<eos>⟧ over ⟦d<eos>⟧"),
        ("bert", "encoder", "keep_start", "<s>⟦a12<eos>⟧ over ⟦b12<eos>⟧"),
        ("bert", "encoder", "keep_end", "<s>56⟦c<eos>⟧ over ⟦d<eos>⟧"),
    ],
)
def test_an_overlong_pair_keeps_the_end_that_was_asked_for(family, kind, overlong, expected):
    flags = {"model_name_or_path": tiny.model(family, kind), "max_length": 5, "overlong": overlong}
    assert tiny.first_row("reward_model", [{"chosen": "a123456c", "rejected": "b123456d"}], **flags) == expected


def test_a_tie_is_half_a_win():
    """A head of zeros gives every text the same score, and the texts are equally long."""
    model = tiny.load(tiny.model(labels=1), classifier=True)
    torch.nn.init.zeros_(model.score.weight)
    flags = {"dataset_eval_split": "train", "eval_samples": 1, "learning_rate": 0}
    rows = [{"chosen": "a", "rejected": "b", "margin": 1}]
    (logged,) = tiny.run("reward_model", rows, model_name_or_path=saved(model, tiny.tokenizer()), **flags).metrics
    assert [logged[name] for name in ("train/accuracy", "eval/accuracy", "eval/longer_wins")] == [0.5] * 3
    assert logged["eval/loss"] == pytest.approx(math.log(1 + math.e))  # a tie falls short by the whole margin


def test_evaluation_gives_accuracy_its_error_and_the_length_baseline():
    rows = tiny.ROWS["reward_model"][:3] + [{"prompt": "x", "chosen": " bad", "rejected": " good"}]
    flags = {"eval_samples": 9, "eval_dataset_name": tiny.write_rows(rows), "max_steps": 40, "learning_rate": 0.01}
    out = tiny.run("reward_model", **flags)
    scores = plain_scores(out.folder, rows)
    loss = torch.log1p((scores[:, 1] - scores[:, 0]).exp()).mean().item()
    expected = {"eval/accuracy": 0.75, "eval/accuracy_stderr": 0.2165, "eval/longer_wins": 0.75, "eval/loss": loss}
    assert {name: out.metrics[-1][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert [sample["chosen_score"] for sample in out.samples] == pytest.approx(scores[:, 0].tolist(), abs=1e-4)


def test_a_classifier_with_several_labels_becomes_a_reward_model_that_reloads():
    start = tiny.model("bert", "encoder", 3, problem_type="single_label_classification")
    assert tiny.load(tiny.run("reward_model", model_name_or_path=start).folder, classifier=True).config.num_labels == 1


@naive.both_ways
def test_a_small_spread_is_scaled_up_to_1():
    rows = [{"prompt": "a", "chosen": "x" * 30 + letter + "y" * 30, "rejected": "z"} for letter in "bcde"]
    folder = tiny.run("reward_model", rows, normalize_std=True).folder
    assert transformers.AutoConfig.from_pretrained(folder).score_std < 0.5
    assert plain_scores(folder, rows)[:, 0].std(correction=0) == pytest.approx(1, abs=1e-2)


@naive.both_ways
def test_a_pad_token_that_also_ends_a_turn_is_replaced_by_a_new_one():
    folder = tiny.run("reward_model", model_name_or_path=tiny.model(kind="pad_ends_turns")).folder
    assert transformers.AutoConfig.from_pretrained(folder).pad_token_id == len(tiny.tokenizer())


@naive.both_ways
def test_a_new_head_has_the_papers_spread_and_follows_the_seed():
    flags = {"model_name_or_path": tiny.model(hidden_size=256, num_hidden_layers=1), "learning_rate": 0, "max_steps": 1}
    a, b, c = (tiny.run("reward_model", seed=seed, **flags).weights["score.weight"] for seed in (0, 0, 1))
    assert a.std().item() == pytest.approx(257**-0.5, rel=0.15) and a.equal(b) and not a.equal(c)


@naive.both_ways
def test_the_mean_score_is_of_the_chosen_texts_that_were_trained_on():
    rows = [{"prompt": "a", "chosen": "b" * n, "rejected": "c"} for n in range(1, 7)]
    out = tiny.run("reward_model", rows, batch_size=1, max_steps=2)
    trained = [rows[int(logged["train/tokens"]) - 6] for logged in out.metrics]  # a row is known by its length
    assert plain_scores(out.folder, trained)[:, 0].mean() == pytest.approx(0, abs=1e-5)


@naive.both_ways
def test_one_text_has_no_spread_and_is_only_shifted():
    rows = tiny.ROWS["reward_model"][:1]
    folder = tiny.run("reward_model", rows, normalize_std=True).folder
    assert transformers.AutoConfig.from_pretrained(folder).score_std == 1


def test_each_exported_model_has_its_own_mean():
    folder = tiny.run("reward_model", batch_size=8, max_steps=2, export_steps=1, learning_rate=0.02).folder
    for step in (1, 2):
        scores = plain_scores(folder / f"step-{step}", tiny.ROWS["reward_model"])
        assert scores[:, 0].mean() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("use_peft", [False, True], ids=["whole", "LoRA"])
def test_a_saved_model_gives_the_scores_of_its_run_when_it_is_only_evaluated(use_peft):
    rows, flags = tiny.ROWS["reward_model"], {"dataset_eval_split": "train", "eval_samples": 8, "normalize_std": True}
    out = tiny.run("reward_model", use_peft=use_peft, learning_rate=0.02, **flags)
    again = evaluated("reward_model", rows, model_name_or_path=str(out.folder), seed=1).samples
    for samples, count in [(out.samples, 4), (again, 8)]:
        scores = tensor([[x["chosen_score"], x["rejected_score"]] for x in samples])
        torch.testing.assert_close(scores, plain_scores(out.folder, rows[:count]), atol=1e-3, rtol=0)


def test_a_model_without_a_trained_head_is_not_evaluated():
    with tiny.refused(tiny.model()):
        evaluated("reward_model", tiny.ROWS["reward_model"])


def test_the_length_baseline_is_of_the_texts_before_they_were_cut():
    flags = {"model_name_or_path": tiny.model(labels=1), "max_length": 3, "overlong": "keep_start"}
    (logged,) = evaluated("reward_model", [{"chosen": "abcdef", "rejected": "bcde"}], **flags).metrics
    assert logged["eval/longer_wins"] == 1


def test_ready_ids_are_taken_as_they_are_without_their_padding():
    a, b = [5, 6, 7], [5, 8]
    rows = [{"input_ids_chosen": a, "input_ids_rejected": b}]
    rows.append(rows[-1] | {"input_ids_rejected": [*b, 0, 0], "attention_mask_rejected": [1, 1, 0, 0]})
    rows.append(rows[-1] | {"input_ids_chosen": [0, *a], "attention_mask_chosen": [0, 1, 1, 1]})
    kept = tiny.start_up("reward_model", rows).rows
    assert [[list(text.ids) for text in row.texts] for row in kept] == [[a, b]] * 3


def test_the_evaluated_loss_has_the_margin_and_the_centring_term():
    flags = {"model_name_or_path": tiny.model(labels=1), "dataset_eval_split": "train", "eval_samples": 1}
    rows = [{"chosen": "a", "rejected": "b", "margin": 0.5}]
    out = tiny.run("reward_model", rows, max_steps=0, center_rewards_coefficient=3, **flags)
    chosen, rejected = out.samples[0]["chosen_score"], out.samples[0]["rejected_score"]
    expected = torch.tensor(rejected + 0.5 - chosen).exp().log1p().item() + 3 * (chosen + rejected) ** 2
    assert out.metrics[0]["eval/loss"] == pytest.approx(expected, abs=1e-4)
