"""A constant that is added to every score changes only the scores that PPO logs."""

import pytest
import torch
from probes import function, mean, with_logits

import tiny
from resuming import extendable, resume, undisturbed

CRITICS = {
    "value head": lambda: {},
    "value head, whitened rewards": lambda: {"whiten_rewards": True},
    "loaded critic": lambda: {"value_model_path": tiny.model(kind="words", labels=1)},
    "critic with a new head": lambda: {"value_model_path": tiny.model(kind="words")},
}


def more_words(offset):
    return function(f"def f(responses, **_):\n    return [len(x.split()) / 8 + {offset} for x in responses]")


def flags(**changes):
    """The responses differ in length. With a large epsilon, Adam does not magnify rounding."""
    values = {"model_name_or_path": tiny.model(kind="words"), "batch_size": 8, "total_episodes": 24}
    return extendable("ppo", adam_epsilon=1e-3, **values | changes)


def assert_same_but_for_the_scores(out, plain, offset):
    torch.testing.assert_close(out.weights, plain.weights, atol=2e-5, rtol=0)
    for row, expected in zip(out.metrics, plain.metrics, strict=True):
        assert row["objective/scores"] == pytest.approx(expected["objective/scores"] + offset, abs=1e-4)
        assert row["loss/value_avg"] == pytest.approx(expected["loss/value_avg"], abs=1e-4)


@pytest.mark.parametrize("critic", CRITICS)
def test_an_offset_in_a_reward_function_leaves_the_weights_as_they_are(critic):
    runs = {
        offset: tiny.run("ppo", **flags(reward_fn=more_words(offset), **CRITICS[critic]())) for offset in (0, 5, 100)
    }
    for offset in (5, 100):
        assert_same_but_for_the_scores(runs[offset], runs[0], offset)


def test_the_zero_of_our_own_reward_model_leaves_the_weights_as_they_are():
    def trained(score_mean):
        judge = tiny.model(kind="words", labels=1, score_mean=score_mean, score_std=1.0)
        return tiny.run("ppo", **flags(reward_model_path=judge, reward_fn=None, missing_eos_penalty=None))

    assert_same_but_for_the_scores(trained(2.5), trained(0.0), -2.5)


@pytest.mark.parametrize("critic", CRITICS)
@pytest.mark.parametrize("step", [1, 2])
def test_a_constant_in_the_scores_of_one_step_changes_no_weight(critic, step):
    def trained(offset):
        offsets = f"offsets = iter({[offset * (i == step) for i in (1, 2, 3)]})\n"
        reward = "def f(responses):\n    x = next(offsets)\n    return [len(y.split()) / 8 + x for y in responses]"
        return tiny.run("ppo", **flags(reward_fn=function(offsets + reward), **CRITICS[critic]()))

    plain, lifted = trained(0), trained(7)
    torch.testing.assert_close(lifted.weights, plain.weights, atol=2e-5, rtol=0)
    shifts = [a["objective/score_shift"] - b["objective/score_shift"] for a, b in zip(lifted.metrics, plain.metrics)]
    assert shifts == pytest.approx([7 * (i == step) for i in (1, 2, 3)], abs=1e-4)


def test_the_shift_is_taken_relative_to_a_critic_that_was_loaded():
    def trained(level):
        critic = tiny.model(kind="words", labels=1, score_mean=-level, score_std=1.0)
        return tiny.run("ppo", **flags(reward_fn=more_words(0), value_model_path=critic))

    low, high = trained(0.0), trained(3.0)
    assert_same_but_for_the_scores(high, low, 0)
    shifts = [run.metrics[0]["objective/score_shift"] for run in (high, low)]
    assert shifts[0] == pytest.approx(shifts[1] - 3, abs=1e-4)


def test_a_resumed_run_shifts_as_an_undisturbed_one():
    values = flags(reward_fn=more_words(5), total_episodes=16)
    first = tiny.run("ppo", **values)
    tiny.assert_same_run(resume("ppo", first.folder, total_episodes=32), undisturbed("ppo", values, total_episodes=32))


@pytest.mark.parametrize(("offset", "cut_off"), [(5, -1), (0, -5)])
def test_a_first_batch_that_is_mostly_cut_off_does_not_teach_the_policy_to_say_nothing(offset, cut_off):
    """At first a quarter of the responses stop in time. Longer ones score higher."""
    values = {"model_name_or_path": with_logits(-2.4, 0, 0, 0, 0, 0), "temperature": 1, "response_length": 16}
    values |= {"batch_size": 64, "total_episodes": 64 * 40, "learning_rate": 3e-3, "micro_batch_tokens": 4096}
    values |= {"num_ppo_epochs": 1, "lr_scheduler_type": "constant"}
    out = tiny.run("ppo", reward_fn=more_words(offset), missing_eos_score=cut_off, **values)
    assert out.metrics[0]["objective/stop_rate"] < 0.4 < out.metrics[-1]["objective/stop_rate"]
    assert mean(row["objective/response_length"] for row in out.metrics[-8:]) > 4
