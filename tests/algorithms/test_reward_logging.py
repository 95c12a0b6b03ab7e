"""A reward function may ask how far the run is, and log values that are not rewarded."""

import json

import pytest
import torch
from probes import each, evaluated, function, mean

import naive
import tiny

pytestmark = each(*tiny.RL)
ALL_THREE = {"trainer_state", "log_extra", "log_metric"}
WITH_EVALUATION = {"model_name_or_path": naive.WORDS, "dataset_eval_split": "train", "eval_samples": 4}


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("responses, trainer_state, log_extra, log_metric, **kwargs", ALL_THREE),
        ("completions, **kwargs", ALL_THREE),
        ("prompts, **kwargs", ALL_THREE),
        ("**kwargs", ALL_THREE),
        ("responses, log_extra", {"log_extra"}),
        ("log_metric=None", {"log_metric"}),
        ("prompts, responses, **kwargs", set()),
    ],
)
def test_a_function_gets_them_if_it_names_them_or_has_stars_and_no_responses(script, parameters, expected, tmp_path):
    source = f"""
import json, pathlib
def f({parameters}):
    given = locals() | locals().get("kwargs", {{}})
    pathlib.Path({str(tmp_path / "names")!r}).write_text(json.dumps([name for name in given if given[name]]))
    return [0]
"""
    evaluated(script, [{"prompt": "a"}], reward_fn=function(source))
    assert ALL_THREE.intersection(json.loads((tmp_path / "names").read_text())) == expected


PROGRESS = "f = lambda responses, trainer_state: {name: [getattr(trainer_state, name)] * len(responses) for name in %r}"


def test_the_trainers_state_counts_finished_steps_also_after_a_resume(script, tmp_path):
    flags = WITH_EVALUATION | {"reward_fn": function(PROGRESS % ["global_step", "max_steps"]), "eval_steps": 1}
    flags |= {"dataset_name": tiny.write_rows(naive.PROMPTS), "output_dir": str(tmp_path)}
    tiny.run(script, lr_scheduler_type="constant", total_episodes=8, **flags)
    rows = tiny.run(script, lr_scheduler_type="constant", total_episodes=12, resume=True, **flags).metrics
    assert rows[0]["initial/reward_fn/global_step"] == 0
    assert [row["objective/reward_fn/global_step"] for row in rows] == [0, 1, 2]
    assert [row["eval/reward_fn/global_step"] for row in rows] == [1, 2, 3]
    assert [row["objective/reward_fn/max_steps"] for row in rows] == [2, 2, 3]


SILENT = "f = lambda responses: [y.count('a') for y in responses]"
LOGGING = """
def f(responses, log_extra, log_metric):
    log_extra("rationale", [f"It says {y}." for y in responses])
    log_extra("score", [100 + len(y) for y in responses])
    log_extra("sometimes", [None, 1, None, 4])
    log_metric("longest", max(map(len, responses)))
    return [y.count("a") for y in responses]
"""


@pytest.mark.parametrize("kind", ["", "async "], ids=["plain", "async"])
def test_logged_values_go_to_the_samples_and_numbers_also_to_curves(script, kind):
    spec = function(kind + LOGGING.lstrip())
    out = tiny.run(script, naive.PROMPTS, reward_fn=spec, total_episodes=4, **WITH_EVALUATION)
    trained, (logged,) = tiny.read_rows(out.folder / "train_samples.jsonl"), out.metrics
    for prefix, samples in [("initial", out.samples[:4]), ("objective", trained), ("eval", out.samples[4:])]:
        responses = [x["response"] for x in samples]
        sizes = [len(y) for y in responses]
        assert [x["extra/rationale"] for x in samples] == [f"It says {y}." for y in responses]
        assert [x["extra/score"] for x in samples] == [100 + size for size in sizes]
        assert [x["extra/sometimes"] for x in samples] == [None, 1, None, 4]
        assert [x["extra/longest"] for x in samples] == [max(sizes)] * 4
        assert [x["score"] for x in samples] == [y.count("a") for y in responses]
        curves = {name.split("/")[-1]: x for name, x in logged.items() if name.startswith(f"{prefix}/extra/")}
        assert curves == pytest.approx({"score": 100 + mean(sizes), "sometimes": 2.5, "longest": max(sizes)})


def assert_same_but_for_extras(logging, silent):
    torch.testing.assert_close(logging.weights, silent.weights, atol=0, rtol=0)
    own = ("/extra/", "/unscored/reward_fn")  # a function that only watches gives no score
    a, b = (
        [{k: x for k, x in row.items() if not any(y in k for y in own)} for row in run.metrics]
        for run in (logging, silent)
    )
    assert tiny.repeatable(a) == tiny.repeatable(b)


def test_logging_changes_neither_the_weights_nor_any_other_curve(script):
    runs = (tiny.run(script, naive.PROMPTS, reward_fn=function(x), **WITH_EVALUATION) for x in (LOGGING, SILENT))
    assert_same_but_for_extras(*runs)


WATCHING = """
def f(responses, log_extra):
    log_extra("true_score", [len(y) for y in responses])
    return [None] * len(responses)
"""


def test_a_true_score_can_be_watched_beside_a_reward_models(script):
    flags = WITH_EVALUATION | {"reward_model_path": tiny.model(labels=1)}
    watched, alone = (tiny.run(script, naive.PROMPTS, reward_fn=x, **flags) for x in (function(WATCHING), None))
    assert_same_but_for_extras(watched, alone)
    sizes = [len(x["response"]) for x in watched.samples[4:]]
    assert watched.metrics[-1]["eval/extra/true_score"] == pytest.approx(mean(sizes))


ONLY_AT_FIRST = """
def f(responses, trainer_state, log_extra, log_metric):
    is_first = trainer_state.global_step == 0
    log_extra("failure", [1 if is_first else None] * len(responses))
    if is_first:
        log_metric("calls", 7)
    return [0] * len(responses)
"""


def test_a_logged_value_does_not_outlast_its_call(script):
    out = tiny.run(script, reward_fn=function(ONLY_AT_FIRST))
    curves = [{name: x for name, x in row.items() if "/extra/" in name} for row in out.metrics]
    assert curves == [{"objective/extra/failure": 1, "objective/extra/calls": 7}, {}]
    assert all(x.get("extra/calls") is None for x in tiny.read_rows(out.folder / "train_samples.jsonl"))
