"""The variants of ppo.py add the gradient of their term to PPO's own."""

import pytest
import torch
from patching import assert_gradient, in_float64, patched, watched

import ppo
import tiny

FLAGS = {"total_episodes": 4, "num_ppo_epochs": 1, "micro_batch_tokens": 20}
TEXTS = ["hello there", "ab", "x" * 200]  # the last is longer than the context


def entropy(lm, texts):
    logits = torch.cat([lm(torch.tensor([ids])).logits[0, start - 1 : -1] for ids, start in texts]) / 0.7
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def pretraining_loss(lm):
    texts = [tiny.tokenizer().encode(text + "<eos>")[:128] for text in TEXTS]
    return -torch.cat([tiny.response_logprobs(lm, ids[:1], ids[1:], 1) for ids in texts]).mean()


def assert_adds(term, module, **flags):
    plain, out, lm = watched("ppo", ppo, **FLAGS), watched("ppo", module, **FLAGS | flags), in_float64(tiny.model())
    added = {name: x - plain.grads[0][name] for name, x in out.grads[0].items()}
    assert_gradient(added, lm, term(lm, out.rollouts[0].texts))
    return out


def test_the_entropy_bonus_is_a_mean_over_tokens_at_the_sampling_temperature():
    assert_adds(lambda lm, texts: -0.5 * entropy(lm, texts), patched("entropy_bonus"), entropy_coef=0.5)


def test_the_pretraining_mix_is_a_mean_over_tokens_at_temperature_1(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    flags = {"ptx_dataset_name": str(tmp_path / "texts.txt"), "ptx_coef": 2.0, "ptx_batch_size": 3}
    out = assert_adds(lambda lm, _: 2 * pretraining_loss(lm), patched("pretraining_mix"), **flags)
    assert out.metrics[0]["loss/pretraining_avg"] == pytest.approx(pretraining_loss(in_float64(tiny.model())).item())


def test_the_pretraining_mix_reads_the_text_column_of_a_data_set(tmp_path):
    tiny.write_rows([{"text": text} for text in [*TEXTS, " "]], tmp_path / "train.jsonl")
    flags = {"ptx_dataset_name": str(tmp_path), "ptx_batch_size": 3}
    assert_adds(lambda lm, _: pretraining_loss(lm), patched("pretraining_mix"), **flags)


def test_the_two_apply_together():
    flags = {"ptx_dataset_name": tiny.write_rows([{"text": text} for text in TEXTS]), "ptx_batch_size": 3}
    module = patched("pretraining_mix", steps=2)
    assert_adds(lambda lm, texts: pretraining_loss(lm) - 0.5 * entropy(lm, texts), module, entropy_coef=0.5, **flags)
