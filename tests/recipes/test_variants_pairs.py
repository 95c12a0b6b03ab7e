"""The variants of dpo.py and reward_model.py compute what their papers say."""

import pytest
import torch
from patching import assert_gradient, in_float64, in_runner, patched, watched

import tiny

FLAGS = {"batch_size": 8, "max_steps": 2, "learning_rate": 1e-2, "micro_batch_tokens": 60}


def logprobs(lm, row, side):
    encode = tiny.tokenizer().encode
    return tiny.response_logprobs(lm, encode(row["prompt"]), encode(row[side] + "<eos>"), 1)


def assert_trains_on(pair_loss, name, **flags):
    rows = tiny.ROWS["dpo"]
    out = watched("dpo", patched(name), rows, held_out=rows, **FLAGS | flags)
    for weights, grads, metrics in zip(out.weights, out.grads, out.metrics, strict=True):
        lm = in_float64(tiny.model(), weights)
        loss = sum(pair_loss(lm, row) for row in rows) / 8
        assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert_gradient(grads, lm, loss)
    loss = sum(pair_loss(in_float64(out.folder), row) for row in rows) / 8
    assert out.metrics[-1]["eval/loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_ipo_is_a_squared_error_around_its_target_gap():
    reference = in_float64(tiny.model())

    def loss(lm, row):
        chosen, rejected = ((logprobs(lm, row, x) - logprobs(reference, row, x)).sum() for x in ("chosen", "rejected"))
        return (chosen - rejected - 1 / (2 * 0.3)) ** 2

    assert_trains_on(loss, "ipo", beta=0.3)


def test_simpo_compares_mean_logprobs_of_the_responses_alone():
    def loss(lm, row):
        gap = logprobs(lm, row, "chosen").mean() - logprobs(lm, row, "rejected").mean()
        return -(2.5 * gap - 0.7).sigmoid().log()

    assert_trains_on(loss, "simpo", beta=2.5, gamma=0.7)


@pytest.mark.parametrize("way", [patched, in_runner])
@pytest.mark.parametrize("family", ["gpt2", "bloom"])  # with the first, the runner computes a shared prompt once
def test_best_of_four_is_the_cross_entropy_of_four_scores(family, way):
    sides = {"chosen": " good", "rejected": " gold", "rejected_2": " go", "rejected_3": "!"}
    rows = [sides | {"prompt": text, "margin": i / 4} for i, text in enumerate(tiny.TEXTS)]
    flags = {"model_name_or_path": tiny.model(family), "center_rewards_coefficient": 0.1}
    flags |= {"held_out": rows} if way is patched else {"eval_dataset_name": tiny.write_rows(rows), "eval_samples": 8}
    out = watched("reward_model", way("best_of_four"), rows, **FLAGS | flags)
    texts = [tiny.tokenizer().encode(row["prompt"] + side + "<eos>") for row in rows for side in sides.values()]
    for weights, grads, metrics in zip(out.weights, out.grads, out.metrics, strict=True):
        model = in_float64(out.folder, weights, classifier=True)
        scores = torch.cat([model(torch.tensor([ids])).logits for ids in texts]).view(8, 4)
        chosen = (scores[:, 0] - torch.arange(8) / 4).exp()
        losses = -(chosen / (chosen + scores[:, 1:].exp().sum(1))).log() + 0.1 * scores.sum(1) ** 2
        assert metrics["train/accuracy"] == (scores.argmax(1) == 0).double().mean()
        assert_gradient(grads, model, losses.mean())
    if way is in_runner:
        assert [{f"{side}_score" for side in sides} <= sample.keys() for sample in out.samples] == [True] * 4
