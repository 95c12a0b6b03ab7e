"""A run that cannot learn as it is set up, or that measures less than it was given, says so."""

import sys

import pytest

import tiny
from resuming import hook
from rlhf_run import command


def lines_with(word, text):
    return [line for line in text.splitlines() if word in line]


def test_pure_bf16_at_a_learning_rate_that_it_rounds_away_is_pointed_out(script):
    flags = {"learning_rate": tiny.SCRIPTS[script].Args.learning_rate}
    assert lines_with("--dtype", tiny.printed(script, dtype="bfloat16-pure", **flags))
    assert not lines_with("--dtype", tiny.printed(script, dtype="float32", **flags))


@pytest.mark.parametrize("script", tiny.RL)
def test_a_reward_that_is_the_same_for_every_response_is_pointed_out_once(script):
    varied = hook("def f(responses, **_):\n    return [*map(grade, responses)]")
    for reward_fn, count in [(f"{tiny.HOOKS}:constant", 1), (varied, 0)]:
        text = tiny.printed(script, reward_fn=reward_fn, **tiny.length(script, 5))
        assert len(lines_with("same score", text)) == count


@pytest.mark.parametrize("script", tiny.RL)
def test_responses_that_are_nearly_all_cut_off_are_pointed_out_under_a_reward_function(script, seen):
    text = tiny.printed(script, **tiny.length(script, 2))
    assert not any(sample["stopped"] for sample in seen.rollouts[0].samples)
    assert len(lines_with("--response_length", text)) == 1
    assert not lines_with("--response_length", tiny.printed(script, stop_token="none"))


def test_one_line_says_how_much_of_a_separate_file_is_evaluated(script):
    rows = [tiny.ROWS[script][0] | {"prompt": f"room {i}"} for i in range(23)]
    start = tiny.start_up(script, eval_dataset_name=tiny.write_rows(rows), eval_samples=5)
    assert len(start.held_out) == 5
    assert [{5, 23} <= tiny.numbers(line) for line in lines_with("--eval_samples", start.text)] == [True]


def test_the_help_says_that_eval_samples_limits_a_separate_file(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["grpo.py", "--help"])
    with pytest.raises(SystemExit):
        command.grpo()
    entries = [entry for entry in capsys.readouterr().out.split("(default:") if "--eval_dataset_name" in entry]
    assert entries and any("--eval_samples" in entry for entry in entries)


def test_the_docs_say_that_eval_samples_limits_a_separate_file():
    paragraphs = (tiny.ROOT / "docs/more_data.md").read_text(encoding="utf-8").split("\n\n")
    assert any("--eval_dataset_name" in text and "--eval_samples" in text for text in paragraphs)
