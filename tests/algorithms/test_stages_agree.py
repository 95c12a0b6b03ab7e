"""Each stage's folder is the next stage's input, and all five read a text alike."""

import pytest
import torch
import transformers
from probes import episodes, evaluated

import tiny
from rlhf_run.devices import tensor
from rlhf_run.models.sampling import Sampler
from templates import turns


@pytest.mark.parametrize("kind", ["chat", "pad_is_eos", "bos"])
@pytest.mark.parametrize("prompt", [turns("a?", "b", "c?"), "Say it:"], ids=["conversation", "plain"])
def test_one_text_has_the_same_ids_and_score_in_every_stage(kind, prompt, seen, monkeypatch):
    sft = tiny.run("sft", [{"prompt": prompt, "completion": " yes"}], model_name_or_path=tiny.model(kind=kind))
    pairs, tuned = [{"prompt": prompt, "chosen": " yes", "rejected": " not at all"}], str(sft.folder)
    flags = {"eval_samples": 1, "dataset_eval_split": "train", "normalize_std": True, "normalize_on": "all"}
    judge = tiny.run("reward_model", pairs, model_name_or_path=tuned, **flags)
    ids = list(seen.data[0].rows[0].ids)
    chosen = tiny.start_up("dpo", pairs, model_name_or_path=tuned).rows[0].texts[0]
    assert list(seen.data[1].rows[0].texts[0].ids) == list(chosen.ids) == ids and chosen.start == len(ids) - 5

    model = tiny.load(judge.folder, classifier=True)
    padded = transformers.AutoTokenizer.from_pretrained(judge.folder).pad({"input_ids": [ids, ids * 2, ids[:-1]]})
    logits = model(**padded.convert_to_tensors("pt")).logits[:, 0]
    plain, _, before_the_end = ((logits - model.config.score_mean) / model.config.score_std).tolist()
    assert judge.samples[0]["chosen_score"] == pytest.approx(plain, abs=1e-4)
    assert abs(plain) == pytest.approx(1, abs=1e-4)  # one of two calibration texts

    def say_yes(policy, batch, stop_ids):
        tokens = tensor([ids[-5:]] * len(batch))
        return [tokens, torch.zeros_like(tokens).float(), torch.ones_like(tokens)]

    def note_the_value(run, models, *_):
        values = models.measure(models.policy.values, seen.rollouts[0].texts, seen.rollouts[0].mask)
        seen.value = values[0, 4].item()

    flags = {"model_name_or_path": tuned, "reward_model_path": str(judge.folder), "reward_fn": None}
    for script in tiny.RL:
        monkeypatch.setattr(Sampler, "sample", say_yes)
        (sample,) = evaluated(script, [{"prompt": prompt}], **flags).samples
        assert episodes(seen.rollouts[-1]) == [(ids[:-5], ids[-5:])] and sample["stopped"]
        assert sample["score"] == pytest.approx(plain, abs=1e-4)

    ppo = tiny.SCRIPTS["ppo"]
    monkeypatch.setattr(ppo.module, "train", note_the_value)
    ppo.main(ppo.Args(**tiny.flags("ppo", value_model_path=str(judge.folder), **flags)))
    assert seen.value == pytest.approx(before_the_end, abs=1e-4)
