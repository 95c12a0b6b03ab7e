"""What a run shows while it goes and when it ends, and what its samples record."""

import contextlib
import io
import re
import time
from itertools import count

import pytest
import torch
import tqdm.std

import tiny

DURATION = r"\b\d\d:\d\d\b"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def slow_clock(monkeypatch):
    """Each time that a progress bar looks at its clock, ten seconds have passed."""
    ticks = count(0, 10)
    monkeypatch.setattr(tqdm.std, "time", lambda: next(ticks))


def test_a_log_file_gets_a_plain_line_with_the_time_left_for_each_step(script, monkeypatch, capsys):
    steps = []
    monkeypatch.setattr(time, "perf_counter", lambda: 60.0 * len(steps))
    with tiny.register_optimizer_step_pre_hook(lambda *_: steps.append(1)):
        tiny.run(script, **tiny.length(script, 3), **({"num_ppo_epochs": 1} if script in tiny.RL else {}))
    out, err = capsys.readouterr()
    lines = [line for line in out.splitlines() if re.search(r" [123]/3\b", line)]
    assert [re.search(DURATION, line)[0] for line in lines] == ["02:00", "01:00", "00:00"] and "\r" not in out + err


@pytest.mark.parametrize("stream", [Terminal, io.StringIO], ids=["terminal", "log file"])
def test_only_a_terminal_gets_a_bar_for_tokenising(stream, slow_clock):
    with contextlib.redirect_stderr(stream()) as screen:
        tiny.start_up("sft")
    assert bool(re.search(f"\r.*{DURATION}", screen.getvalue())) == (stream is Terminal)


@pytest.mark.parametrize(("script", "reward"), [("ppo", "objective/rlhf_reward"), ("grpo", "objective/scores")])
def test_each_step_shows_the_reward_and_the_stop_rate(script, reward, capsys):
    metrics = tiny.run(script, model_name_or_path=tiny.model(kind="words"), learning_rate=0.1).metrics
    shown = capsys.readouterr().out
    for name in (reward, "objective/stop_rate"):
        values = re.findall(rf"{name} (-?[\d.e-]+)", shown)[:2]
        assert [*map(float, values)] == pytest.approx([row[name] for row in metrics], rel=1e-3)


@pytest.mark.parametrize(
    ("script", "before", "after"),
    [
        ("sft", "initial/loss", "eval/loss"),
        ("reward_model", "train/loss", "train/loss"),
        ("ppo", "initial/kl", "eval/kl"),
        ("dpo", "initial/loss", "eval/loss"),
        ("grpo", "initial/scores", "eval/scores"),
    ],
)
def test_a_run_ends_with_its_measures_before_and_after_even_if_it_was_resumed(script, before, after, capsys):
    flags = tiny.flags(script, eval_samples=1, lr_scheduler_type="constant", learning_rate=0.05)
    tiny.run(script, **flags | tiny.length(script, 1))
    out = tiny.run(script, **flags | tiny.length(script, 3), resume=True)
    *summary, last = capsys.readouterr().out.splitlines()
    line = [line for line in summary if after in line][-1]
    numbers = [float(x) for x in re.findall(r"-?\d[\d.e-]*", line)]
    assert numbers == pytest.approx([out.metrics[0][before], out.metrics[-1][after]], rel=1e-3)
    assert str(out.folder) in last


@pytest.mark.parametrize("script", tiny.RL)
def test_samples_have_each_responses_kl_length_and_whether_it_stopped(script, seen):
    policy, reference = tiny.model(kind="words"), tiny.model(kind="words", seed=1)
    flags = {"total_episodes": 0, "dataset_eval_split": "train", "eval_samples": 8, "response_length": 4}
    samples = tiny.run(script, model_name_or_path=policy, ref_model_path=reference, **flags).samples
    models, (rollout,) = [tiny.load(policy), tiny.load(reference)], seen.rollouts
    for sample, (ids, start) in zip(samples, rollout.texts, strict=True):
        prompt, response = ids[:start], ids[start:]
        with torch.no_grad():
            own, other = (tiny.response_logprobs(model, prompt, response, 0.7).sum().item() for model in models)
        assert sample["kl"] == pytest.approx(own - other, abs=2e-4) and sample["length"] == len(response)
        assert sample["stopped"] is (response[-1] == tiny.tokenizer("words").eos_token_id)
    assert {sample["stopped"] for sample in samples} == {True, False}


@pytest.mark.parametrize("stream", [Terminal, io.StringIO], ids=["terminal", "log file"])
def test_a_long_step_shows_its_progress_only_on_a_terminal(stream, slow_clock):
    with contextlib.redirect_stderr(stream()) as screen:
        tiny.run("grpo")
    assert [phase in screen.getvalue() for phase in ("Sampling", "Training")] == [stream is Terminal] * 2
