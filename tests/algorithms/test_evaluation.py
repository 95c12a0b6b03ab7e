"""What a run shows of its progress: the evaluation before the first step, the later ones, and the samples."""

import pytest
from probes import each, episodes, evaluated, mean

import naive
import tiny


def under(prefix, logged):
    return {name.removeprefix(prefix): x for name, x in logged.items() if name.startswith(prefix)}


def test_the_first_steps_row_has_the_evaluation_of_the_untrained_model(script):
    flags = {"model_name_or_path": tiny.model(labels=int(script == "reward_model"))}
    flags |= {"ref_model_path": tiny.model(seed=1)} if script == "dpo" else {}
    (untrained,) = evaluated(script, tiny.ROWS[script], **flags).metrics
    first, last = tiny.run(script, dataset_eval_split="train", eval_samples=8, learning_rate=0.02, **flags).metrics
    assert first["step"] == 1 and under("initial/", first) == pytest.approx(under("eval/", untrained), abs=1e-5)
    assert under("eval/", last).keys() == under("initial/", first).keys()
    assert under("eval/", last) != under("initial/", first) and not under("initial/", last) | under("eval/", first)


@each(*tiny.RL)
def test_training_draws_afresh_at_each_step_and_evaluation_draws_the_same(script, seen):
    tiny.run(script, [{"prompt": "a"}], learning_rate=0, dataset_eval_split="train", eval_samples=1)
    before, first, second, after = ([tuple(y) for _, y in episodes(rollout)] for rollout in seen.rollouts)
    assert before == after and len(set(before + first + second)) == 1 + 4 + 4


@each(*tiny.RL)
def test_held_out_prompts_are_shown_and_never_trained_on(script, capsys):
    rows = [{"prompt": f"Q{i % 20}?"} for i in range(40)]
    out = naive.run_recorded(script, "[0] * len(prompts)", rows, eval_samples=9, batch_size=80, num_ppo_epochs=1)
    before, trained, after = (set(batch["prompts"]) for batch in out.batches)
    assert before == after and len(before) == 3 and len(trained) == 17 and not trained & before
    assert out.samples[0]["prompt"] in capsys.readouterr().out


@each(*tiny.RL)
def test_samples_have_each_responses_kl_and_row_and_the_curves_their_means(script):
    rows = [row | {"answer": [row["prompt"]]} for row in naive.PROMPTS]
    flags = {"model_name_or_path": naive.WORDS, "eval_samples": 4, "dataset_eval_split": "train", "eval_steps": 2}
    out = naive.run_recorded(script, naive.SCORE, rows, learning_rate=0.01, total_episodes=12, **flags)
    trained = tiny.read_rows(out.folder / "train_samples.jsonl")
    assert [x["step"] for x in out.samples] == [0] * 4 + [2] * 4 + [3] * 4
    assert [x["step"] for x in trained] == [2] * 4 + [3] * 4
    assert all(x["row"] == {"answer": [x["prompt"]]} for x in out.samples + trained)
    assert [x["response"] for x in trained[4:]] == out.batches[-2]["responses"]
    models = [tiny.load(folder) for folder in (out.folder, naive.WORDS)]
    for x in out.samples[8:]:
        episode = naive.word_ids(x["prompt"]), naive.word_ids(x["response"]) + [0] * x["stopped"]
        own, theirs = (tiny.response_logprobs(lm, *episode, 0.7).sum().item() for lm in models)
        assert x["kl"] == pytest.approx(own - theirs, abs=2e-4)
    curves = {"scores": "score", "kl": "kl", "response_length": "length", "stop_rate": "stopped"}
    for prefix, step, samples in [
        ("initial", 1, out.samples[:4]),
        ("objective", 3, trained[4:]),
        ("eval", 3, out.samples[8:]),
    ]:
        for curve, field in curves.items():
            assert out.metrics[step - 1][f"{prefix}/{curve}"] == pytest.approx(
                mean(x[field] for x in samples), abs=2e-4
            )


def test_grpo_writes_a_few_whole_training_groups():
    out = tiny.run("grpo", batch_size=24, group_size=3, num_ppo_epochs=1)
    prompts = [x["prompt"] for x in tiny.read_rows(out.folder / "train_samples.jsonl")]
    assert 3 < len(prompts) < 24 and prompts == [prompt for prompt in dict.fromkeys(prompts) for _ in range(3)]


def test_dpo_shows_greedy_responses_from_before_and_after_training():
    rows = tiny.write_rows(tiny.ROWS["dpo"][:2])
    out = tiny.run("dpo", eval_dataset_name=rows, eval_samples=2, learning_rate=0.05)
    for step, folder in [(0, tiny.model()), (2, out.folder)]:
        shown = [x for x in out.samples if x["step"] == step and "response" in x]
        assert [x["prompt"] for x in shown] == tiny.TEXTS[:2]
        for x in shown:
            ids = tiny.tokenizer()(x["prompt"], return_tensors="pt").input_ids
            written = tiny.load(folder).generate(ids, do_sample=False, max_new_tokens=48)
            assert x["prompt"] + x["response"] == tiny.tokenizer().decode(written[0])
