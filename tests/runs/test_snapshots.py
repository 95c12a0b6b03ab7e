"""Snapshots, evaluation without training, and a reference of one's own."""

import os

import pytest
import torch
import transformers

import tiny
from tiny import response_logprobs

WITH_REFERENCE = ("dpo", *tiny.RL)
MODES = {
    "full": {"model_name_or_path": tiny.model("llama", tie_word_embeddings=False, max_position_embeddings=40)},
    "tied head": {},
    "lora": {"use_peft": True},
    "shared layers": {"num_shared_layers": 1},
    "fsdp": {"fsdp": True},
    "fsdp lora": {"fsdp": True, "use_peft": True},
}


def evaluations(metrics):
    return {name: x for name, x in metrics.items() if name.startswith("eval/")}


@pytest.mark.parametrize(
    ("script", "mode"),
    [(script, mode) for script in tiny.SCRIPTS for mode in ("full", "lora")]
    + [("ppo", "shared layers"), ("dpo", "tied head"), ("sft", "fsdp"), ("reward_model", "fsdp lora")],
)
def test_snapshots_and_the_saved_model_give_what_the_run_logged(script, mode):
    """Each is loaded by plain transformers, and measured by a run that only evaluates."""
    rows = tiny.write_rows(tiny.ROWS[script][:4])
    flags = tiny.flags(script, eval_dataset_name=rows, eval_samples=4, eval_steps=2, export_steps=2, learning_rate=0.02)
    flags |= {"model_name_or_path": tiny.model(max_position_embeddings=40)}  # SFT's samples fill the context
    flags |= MODES[mode] | tiny.length(script, 3)
    if "fsdp" not in mode:
        tiny.run(script, **flags)
    elif torch.cuda.device_count() == 1:
        pytest.skip("two processes need two GPUs, or none")
    else:
        assert tiny.exit_codes(tiny.start(script, flags, processes=2)) == [0, 0]
    out = tiny.result(flags["output_dir"])
    assert [path.name for path in out.folder.glob("step-*")] == ["step-2"]
    assert evaluations(out.metrics[1]) != pytest.approx(evaluations(out.metrics[2]), abs=1e-3)
    for step, folder in [(2, out.folder / "step-2"), (3, out.folder)]:
        tiny.load(folder, classifier=script == "reward_model")
        again = {"model_name_or_path": str(folder), "eval_dataset_name": rows, "eval_samples": 4}
        again |= {"ref_model_path": flags["model_name_or_path"]} if script in WITH_REFERENCE else {}
        measured = tiny.run(script, **again, **tiny.length(script, 0))
        assert evaluations(measured.metrics[0]) == pytest.approx(evaluations(out.metrics[step - 1]), rel=1e-3, abs=1e-4)
        for a, b in zip(measured.samples, [x for x in out.samples if x["step"] == step], strict=True):
            assert a | {"step": step, "row": None} == pytest.approx(b | {"row": None}, abs=1e-3)


def test_export_steps_may_change_on_resume():
    flags = tiny.flags("reward_model", lr_scheduler_type="constant")
    tiny.run("reward_model", **flags | tiny.length("reward_model", 2), export_steps=2)
    out = tiny.run("reward_model", **flags | tiny.length("reward_model", 4), export_steps=3, resume=True)
    assert sorted(path.name for path in out.folder.glob("step-*")) == ["step-2", "step-3"]


def test_no_steps_evaluate_and_save_no_model(script, seen):
    model = tiny.model(labels=1 if script == "reward_model" else 0)
    out = tiny.run(script, model_name_or_path=model, eval_samples=1, **tiny.length(script, 0))
    assert [row["step"] for row in out.metrics] == [0] and evaluations(out.metrics[0]) and not seen.weights
    hidden = {".lock", ".tokens.pickle"}
    code = {"script.py", "reward_fn.py"} if script in tiny.RL else {"script.py"}
    assert set(os.listdir(out.folder)) - hidden == {"args.yaml", "metrics.jsonl", "samples.jsonl", *code}
    with tiny.refused("--eval_samples"):
        tiny.run(script, model_name_or_path=model, **tiny.length(script, 0))


def test_a_reward_model_scores_every_pair_with_its_own_normalisation():
    folder, rows = tiny.model(labels=1, score_mean=0.5, score_std=2.0), tiny.ROWS["reward_model"]
    out = tiny.run("reward_model", model_name_or_path=folder, max_steps=0, dataset_eval_split="train", eval_samples=99)
    model, words = tiny.load(folder, classifier=True), transformers.AutoTokenizer.from_pretrained(folder)
    logits = [model(**words(x["prompt"] + x["rejected"] + "<eos>", return_tensors="pt")).logits.item() for x in rows]
    assert [x["rejected_score"] for x in out.samples] == pytest.approx([(x - 0.5) / 2 for x in logits], abs=1e-5)
    with tiny.refused(tiny.model()):
        tiny.run("reward_model", max_steps=0, eval_samples=1)


def test_eval_steps_sets_when_to_evaluate_and_leaves_the_training_alone(script):
    often, rarely = (tiny.run(script, eval_samples=1, eval_steps=n, **tiny.length(script, 3)) for n in (2, 0))
    assert [[row["step"] for row in out.metrics if evaluations(row)] for out in (often, rarely)] == [[2, 3], [3]]
    torch.testing.assert_close(often.weights, rarely.weights, atol=0, rtol=0)


def log_ratio(text, temperature):
    """Of the first policy to the other reference, by plain transformers."""
    prompt, response = list(text.ids[: text.start]), list(text.ids[text.start :])
    own, other = (response_logprobs(tiny.load(tiny.model(seed=i)), prompt, response, temperature) for i in (0, 1))
    return (own - other).sum().item()


@pytest.mark.parametrize(
    ("script", "mode"),
    [(s, {"use_peft": on}) for s in tiny.RL for on in (False, True)] + [("ppo", MODES["shared layers"])],
)
def test_kl_is_measured_against_ref_model_path(script, mode, seen):
    out = tiny.run(script, ref_model_path=tiny.model(seed=1), total_episodes=4, **mode)
    kls = [log_ratio(text, 0.7) for text in seen.rollouts[0].texts]
    assert out.metrics[0]["objective/kl"] == pytest.approx(sum(kls) / 4, abs=1e-4)


@pytest.mark.parametrize("use_peft", [False, True])
def test_dpos_reward_is_measured_against_ref_model_path(use_peft, seen):
    out = tiny.run("dpo", tiny.ROWS["dpo"][:4], ref_model_path=tiny.model(seed=1), beta=0.5, use_peft=use_peft)
    for side, name in enumerate(["train/chosen_reward", "train/rejected_reward"]):
        rewards = [0.5 * log_ratio(row.texts[side], 1.0) for row in seen.data[0].rows]
        assert out.metrics[0][name] == pytest.approx(sum(rewards) / 4, abs=1e-4)


@pytest.mark.parametrize("script", tiny.RL)
def test_each_scorer_logs_its_own_mean(script):
    flags = {"reward_model_path": tiny.model(labels=1), "reward_fn": f"{tiny.HOOKS}:constant", "eval_samples": 1}
    metrics = tiny.run(script, **flags, total_episodes=4).metrics[0]
    for prefix in ("initial", "objective", "eval"):
        assert metrics[f"{prefix}/reward_fn_score"] == 1
        assert metrics[f"{prefix}/reward_model_score"] == pytest.approx(metrics[f"{prefix}/scores"] - 1, abs=1e-6)
