"""None from a reward function: a part that does not apply, or a response that has no score."""

from collections import Counter
from statistics import pstdev

import pytest
import safetensors
import torch
from probes import chant, each, evaluated, function, logit, mean

import naive
import tiny

ONE_PROMPT = [{"prompt": "a"}]


def returning(*results):
    """--reward_fn for a function that gives these results, one at each call."""
    return function(f"nan = float('nan')\nresults = iter({results!r})\nf = lambda: next(results)")


def one_group(script, steps=1):
    flags = {"model_name_or_path": naive.WORDS, "total_episodes": 4 * steps}
    return flags | ({"group_size": 4} if script == "grpo" else {})


def trained_samples(out):
    return tiny.read_rows(out.folder / "train_samples.jsonl")


def test_a_failure_in_a_group_that_otherwise_scores_alike_gives_no_gradient(seen):
    tiny.run("grpo", ONE_PROMPT, reward_fn=returning([8, 8, None, 8]), kl_coef=0, **one_group("grpo"))
    assert seen.rollouts[0].scores.tolist() == [8] * 4
    assert seen.grads and not any(x.any() for grads in seen.grads for x in grads.values())


@each(*tiny.RL)
@pytest.mark.parametrize(("given", "filled"), [([8, 8, None, 8], [8] * 4), ([1, None, 4, 7], [1, 4, 4, 7])])
def test_an_unscored_response_is_trained_on_as_an_average_one(script, given, filled):
    own, expected = (tiny.run(script, ONE_PROMPT, reward_fn=returning(x), **one_group(script)) for x in (given, filled))
    torch.testing.assert_close(own.weights, expected.weights, atol=1e-6, rtol=0)
    assert (own.metrics[0]["objective/unscored"], expected.metrics[0]["objective/unscored"]) == (0.25, 0)


MARKS = {"a": [1, None, 5, 9], "b": [None, None, 2, 4], "c": [None] * 4}  # in GRPO, two groups for each prompt
BY_PROMPT = f"""
def f(prompts):
    marks = {MARKS}
    return [marks[prompt].pop(0) for prompt in prompts]
"""


def in_order(table, samples):
    """For each sample, the next entry of its prompt's list."""
    counts, entries = Counter(), []
    for sample in samples:
        entries.append(table[sample["prompt"]][counts[sample["prompt"]]])
        counts[sample["prompt"]] += 1
    return entries


def run_with_marks(script):
    rows = [{"prompt": prompt} for prompt in MARKS]
    return tiny.run(script, rows, reward_fn=function(BY_PROMPT), batch_size=12, total_episodes=12)


@each(*tiny.RL)
def test_a_gap_is_filled_from_its_group_or_else_its_prompt_or_else_the_batch(script, seen):
    run_with_marks(script)
    filled = {"a": [1, 1 if script == "grpo" else 5, 5, 9], "b": [3, 3, 2, 4], "c": [4.2] * 4}
    (rollout,) = seen.rollouts
    assert rollout.scores.tolist() == pytest.approx(in_order(filled, rollout.samples))


@each(*tiny.RL)
def test_the_logs_leave_unscored_responses_out_and_give_their_share(script):
    out = run_with_marks(script)
    samples, (logged,) = trained_samples(out), out.metrics
    assert [x["score"] for x in samples] == in_order(MARKS, samples)
    expected = {"scores": 4.2, "reward_fn_score": 4.2, "score_std": pstdev([1, 5, 9, 2, 4]), "unscored": 7 / 12}
    expected |= {"rlhf_reward": 4.2} if script == "ppo" else {}  # the KL is 0 at the first step
    assert {name: logged[f"objective/{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)


@each(*tiny.RL)
def test_an_evaluation_leaves_unscored_responses_out_and_gives_their_share(script):
    spec = returning([None, 2, None, 4], [1, 2, 3, 4], [1, None, 2, 6])
    out = tiny.run(script, naive.PROMPTS, reward_fn=spec, total_episodes=4, dataset_eval_split="train", eval_samples=4)
    assert [x["score"] for x in out.samples] == [None, 2, None, 4, 1, None, 2, 6]
    for prefix, expected in {"initial": [3, 0.5], "objective": [2.5, 0], "eval": [3, 0.25]}.items():
        assert [out.metrics[0][f"{prefix}/{name}"] for name in ("scores", "unscored")] == expected


TASKS = [{"prompt": "a", "task": "math", "mark": 1}, {"prompt": "b", "task": "math", "mark": 0}]
TASKS += [{"prompt": "c", "task": "chat", "mark": 8}]
BY_TASK = """
def f(task, mark):
    parts = {name: [x if own == name else None for own, x in zip(task, mark)] for name in ("math", "chat")}
    return parts | {"form": [0.25] * len(task)}
"""


@each(*tiny.RL)
def test_a_score_sums_the_parts_that_apply_and_a_parts_curve_is_its_mean_where_it_applies(script):
    flags = {"batch_size": 6, "total_episodes": 6, "dataset_eval_split": "train", "eval_samples": 3}
    out = tiny.run(script, TASKS, reward_fn=function(BY_TASK), **flags)
    fields = ("prompt", "reward_fn/math", "reward_fn/chat", "score")
    found = {tuple(x[name] for name in fields) for x in out.samples + trained_samples(out)}
    assert found == {("a", 1, None, 1.25), ("b", 0, None, 0.25), ("c", None, 8, 8.25)}
    expected = {"reward_fn/math": 0.5, "reward_fn/chat": 8, "reward_fn/form": 0.25, "scores": 3.25, "unscored": 0}
    for prefix in ("initial", "objective", "eval"):
        assert {name: out.metrics[0][f"{prefix}/{name}"] for name in expected} == pytest.approx(expected)


@each(*tiny.RL)
def test_a_response_to_which_no_part_applies_is_unscored(script, seen):
    spec = returning({"math": [1, None, None, 0], "chat": [None, None, 6, 2]})
    out = tiny.run(script, ONE_PROMPT, reward_fn=spec, **one_group(script))
    assert [x["score"] for x in trained_samples(out)] == [1, None, 6, 2]
    assert seen.rollouts[0].scores.tolist() == [5, 4.5, 6.5, 2] and out.metrics[0]["objective/unscored"] == 0.25


@pytest.mark.parametrize("beside", ["a second part", "a reward model"])
def test_a_judge_that_fails_beside_another_score_teaches_nothing_and_its_failures_are_logged(beside, seen):
    judge, flags = [9, None, 9, None], one_group("grpo") | {"kl_coef": 0}
    if beside == "a second part":
        out = tiny.run("grpo", ONE_PROMPT, reward_fn=returning({"judge": judge, "format": [1] * 4}), **flags)
        others, name = [1] * 4, "objective/unscored/reward_fn/judge"
    else:
        flags["reward_model_path"] = tiny.model(kind="words", labels=1)
        out = tiny.run("grpo", ONE_PROMPT, reward_fn=returning(judge), **flags)
        others, name = [x["reward_model_score"] for x in trained_samples(out)], "objective/unscored/reward_fn_score"
    assert seen.rollouts[0].scores.tolist() == pytest.approx([9 + x for x in others])
    assert out.metrics[0][name] == 0.5 and out.metrics[0]["objective/scores"] == pytest.approx(4.5 + mean(others))


@each(*tiny.RL)
def test_a_curve_is_absent_from_a_step_in_which_its_part_applies_nowhere(script):
    spec = returning(*({"math": [x] * 4, "chat": [2] * 4} for x in (None, 1, None)))
    out = tiny.run(script, reward_fn=spec, total_episodes=12)
    assert [row.get("objective/reward_fn/math", "absent") for row in out.metrics] == ["absent", 1, "absent"]
    assert [row["objective/scores"] for row in out.metrics] == [2, 3, 2]


@each(*tiny.RL)
def test_the_penalty_for_not_stopping_gives_no_score_to_an_unscored_response(script, seen):
    flags = one_group(script) | {"model_name_or_path": chant(tiny.tokenizer(), ["o", "k"]), "missing_eos_penalty": 0.5}
    out = tiny.run(script, ONE_PROMPT, reward_fn=returning([1, None, 4, 7]), **flags)
    assert [x["score"] for x in trained_samples(out)] == [0.5, None, 3.5, 6.5]
    assert seen.rollouts[0].scores.tolist() == [0.5, 3.5, 3.5, 6.5]


@each(*tiny.RL)
@pytest.mark.parametrize("given", [[2, None], [None, None]], ids=["some", "all"])
def test_none_beside_a_reward_model_leaves_the_models_score(script, given):
    judge, words = tiny.model(labels=1), tiny.tokenizer()
    flags = {"model_name_or_path": chant(words, ["o", "k", "<eos>"]), "reward_model_path": judge}
    out = evaluated(script, [{"prompt": "a"}, {"prompt": "b"}], reward_fn=returning(given), **flags)
    expected = [logit(judge, words.encode(x["prompt"] + "ok<eos>")) + (y or 0) for x, y in zip(out.samples, given)]
    assert [x["score"] for x in out.samples] == pytest.approx(expected, abs=1e-5)
    assert out.metrics[0]["eval/scores"] == pytest.approx(mean(expected), abs=1e-5)
    assert out.metrics[0]["eval/unscored"] == 0


FAILURES = {
    "no score": [None] * 4,
    "no part": {"math": [None] * 4, "chat": [None] * 4},
    "nan": [1, None, float("nan"), 2],
    "nan in a part": {"math": [1, None, float("nan"), 2], "chat": [1] * 4},
}


@each(*tiny.RL)
@pytest.mark.parametrize("failure", FAILURES)
def test_a_batch_with_no_score_or_with_nan_ends_the_run_and_saves_the_last_whole_step(script, failure, tmp_path):
    spec = returning([1, None, 3, 4], FAILURES[failure])
    with tiny.refused(spec):
        tiny.run(script, reward_fn=spec, output_dir=str(tmp_path))
    with safetensors.safe_open(tmp_path / "checkpoint.safetensors", "pt") as file:
        assert file.metadata()["step"] == "1" and not (tmp_path / "model.safetensors").exists()
