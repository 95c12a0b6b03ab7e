"""The score of a response that never stops."""

import math

import pytest
import torch
import yaml
from probes import each, evaluated, with_logits

import naive
import tiny

OURS = tiny.model("llama", "words", 1, score_mean=0.2, score_std=0.5)  # reward_model.py saves these two numbers
FLAGS = {"model_name_or_path": naive.WORDS, "reward_model_path": OURS, "reward_fn": None, "response_length": 4}
FUNCTION = {"reward_fn": f"{tiny.HOOKS}:constant"}  # it gives 1


def cut_off(score):
    return -math.log1p(math.exp(-score)) - 1


def assert_rule(samples, rule):
    """`rule` takes the scores of the model and of the function. A response that stops gets their sum."""
    assert not all(x["stopped"] for x in samples)
    for x in samples:
        parts = x.get("reward_model_score", 0), x.get("reward_fn_score", 0)
        assert x["score"] == pytest.approx(sum(parts) if x["stopped"] else rule(*parts), abs=1e-5)


CASES = {
    "our reward model": ({}, lambda model, _: cut_off(model)),
    "another stop token": ({"stop_token": "c"}, lambda model, _: cut_off(model)),
    "only the model's part": (FUNCTION, lambda model, function: cut_off(model) + function),
    "not a function": (FUNCTION | {"reward_model_path": None}, lambda _, function: function),
    "not an outside classifier": ({"reward_model_path": tiny.model(labels=1)}, lambda model, _: model),
    "not without a stop token": ({"stop_token": "none"}, lambda model, _: model),
    "not if turned off": ({"missing_eos_penalty": None}, lambda model, _: model),
    "a penalty of 0": ({"missing_eos_penalty": 0}, lambda model, _: model),
    "a penalty instead": (FUNCTION | {"missing_eos_penalty": 2}, lambda model, function: model + function - 2),
    "a score instead": (FUNCTION | {"missing_eos_score": -3}, lambda *_: -3),
    "a score of 0": (FUNCTION | {"missing_eos_score": 0}, lambda *_: 0),
}


@pytest.mark.parametrize("case", CASES)
@each(*tiny.RL)
def test_which_rule_applies(script, case):
    flags, rule = CASES[case]
    samples = evaluated(script, naive.PROMPTS * 6, **FLAGS | flags).samples
    assert any(x["stopped"] for x in samples) == (flags.get("stop_token") != "none")
    assert_rule(samples, rule)


@each(*tiny.RL)
def test_a_model_from_reward_model_py_gets_the_rule_in_training(script):
    judge = tiny.run("reward_model", model_name_or_path=naive.WORDS, normalize_on="none").folder
    out = tiny.run(script, naive.PROMPTS, batch_size=8, **FLAGS | {"reward_model_path": str(judge)})
    samples = tiny.read_rows(out.folder / "train_samples.jsonl")
    assert_rule(samples, lambda model, _: cut_off(model))
    assert out.metrics[0]["objective/scores"] == pytest.approx(sum(x["score"] for x in samples) / 8)


@each(*tiny.RL)
def test_a_stored_null_means_no_rule(script, tmp_path):
    module, values = tiny.SCRIPTS[script], tiny.flags(script, naive.PROMPTS, batch_size=8, **FLAGS)
    (tmp_path / "flags.yaml").write_text(yaml.safe_dump(values | {"missing_eos_penalty": None}))
    module.main(module.parse(["--config", str(tmp_path / "flags.yaml")]))
    assert_rule(tiny.read_rows(f"{values['output_dir']}/train_samples.jsonl"), lambda model, _: model)


@each(*tiny.RL)
def test_a_run_that_began_without_a_rule_resumes_without_one(script):
    flags = FLAGS | {"batch_size": 8, "lr_scheduler_type": "constant"}
    values = tiny.flags(script, naive.PROMPTS, **flags)
    tiny.run(script, **values, missing_eos_penalty=None)
    module, out = tiny.SCRIPTS[script], tiny.result(values["output_dir"])
    module.main(module.Args(config=f"{out.folder}/args.yaml", resume=True, total_episodes=16))
    samples = tiny.read_rows(out.folder / "train_samples.jsonl")
    assert_rule([x for x in samples if x["step"] == 2], lambda model, _: model)


@each(*tiny.RL)
def test_when_nothing_stops_the_scores_keep_their_order_and_the_user_is_told(script, capsys):
    flags = FLAGS | {"model_name_or_path": with_logits(-50, 0, 0, 0), "batch_size": 8}
    out = tiny.run(script, naive.PROMPTS, **flags)
    samples = sorted(tiny.read_rows(out.folder / "train_samples.jsonl"), key=lambda x: x["reward_model_score"])
    assert [x["score"] for x in samples] == sorted(x["score"] for x in samples)
    assert out.metrics[0]["objective/stop_rate"] == 0 and out.metrics[0]["objective/score_std"] > 0.01
    assert "warning" in capsys.readouterr().out
    assert "warning" not in tiny.printed(script, **flags | {"model_name_or_path": with_logits(0, 0)})


@each(*tiny.RL)
def test_the_default_is_below_both_the_score_and_minus_1_and_always_rises(script):
    scores = torch.linspace(-10, 10, 41)
    lowered = tiny.PLAIN[script].cut_off_score(scores)
    assert (lowered < scores).all() and (lowered < -1).all() and (lowered.diff() > 0).all()


@pytest.mark.parametrize("flags", [{"missing_eos_score": -1}, {"stop_token": "none"}], ids=["both", "no stop token"])
@each(*tiny.RL)
def test_rules_that_contradict_each_other_are_refused(script, flags):
    with tiny.refused("--missing_eos", *(f"--{name}" for name in flags)):
        tiny.run(script, missing_eos_penalty=1, **flags)


def test_a_response_that_is_cut_at_a_random_length_on_purpose_keeps_its_score():
    assert_rule(evaluated("ppo", naive.PROMPTS * 6, min_response_length=2, **FLAGS).samples, lambda model, _: model)
