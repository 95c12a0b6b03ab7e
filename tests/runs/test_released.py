"""Runs that earlier releases began go on here.

`released/` has their checkpoints and flags after two steps, with their models and rows. Version 0.1 made `sft`,
`sft_on_folder`, `reward_model` and `ppo`. Version 0.2 made `reward_model_bart`, and gave its head LoRA where later ones
train it whole. Version 0.5 made the runs of DPO and GRPO, those with its number in their name, and
`sft_late_in_its_epoch`. Version 0.3 made the rest, and its short scripts wrote `minimal_flags/`.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from torch.optim.optimizer import register_optimizer_step_pre_hook

import tiny

RUNS = {
    "sft": ["sft", "sft_on_folder", "sft_lora", "sft_0.5"],
    "reward_model": ["reward_model", "reward_model_lora", "reward_model_bart", "reward_model_0.5"],
    "ppo": ["ppo", "ppo_critic", "ppo_critic_lora", "ppo_0.5"],
    "dpo": ["dpo", "dpo_lora"],
    "grpo": ["grpo"],
}
each_run = pytest.mark.parametrize(("script", "run"), [(script, run) for script in RUNS for run in RUNS[script]])


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests/released", tmp_path / "released"))


def resume(script, run, steps):
    module = tiny.SCRIPTS[script]
    module.main(module.Args(config=f"{run}/args.yaml", resume=True, **tiny.length(script, steps)))
    return tiny.result(run)


def checkpoint(run):
    path = Path(run, "checkpoint.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        return safetensors.torch.load(path.read_bytes()), json.loads(file.metadata()["state"])


@each_run
def test_training_goes_on_from_the_stored_weights_moments_and_step(script, run, seen, capsys):
    (stored, state), logged, loaded = checkpoint(run), tiny.read_rows(f"{run}/metrics.jsonl"), {}

    def before_the_first_update(optimizer, *_):
        for name, p in seen.runs[0].weights.items():
            for key, x in {"weight": p, **optimizer.state[p]}.items():
                loaded.setdefault(f"{name}/{key}", x.detach().cpu().clone())

    with register_optimizer_step_pre_hook(before_the_first_update):
        out = resume(script, run, 3)
    torch.testing.assert_close(loaded, stored, atol=0, rtol=0)
    assert out.metrics[:2] == logged and [row["step"] for row in out.metrics] == [1, 2, 3]
    assert out.metrics[2].get("objective/kl_coef") == state.get("kl_coef")
    assert "held-out" in capsys.readouterr().out

    assert [row["step"] for row in resume(script, run, 4).metrics] == [1, 2, 3, 4]  # from a checkpoint written here
    later, _ = checkpoint(run)
    assert later.keys() == stored.keys()
    assert all(later[name] == 2 * x for name, x in stored.items() if name.endswith("/step"))
    assert any(not later[name].equal(x) for name, x in stored.items() if name.endswith("/weight"))
    tiny.load(run, classifier=script == "reward_model")


def test_a_run_that_is_past_the_end_of_its_shorter_epoch_finishes_with_its_stored_weights(capsys):
    """It was stopped after step 6 of 7, with one of eight rows held out. Four are held out now."""
    run, sft = "sft_late_in_its_epoch", tiny.SCRIPTS["sft"]
    stored, _ = checkpoint(run)
    for _ in range(2):  # a finished run can be resumed again, as a job that is restarted would do
        sft.main(sft.Args(config=f"{run}/args.yaml", resume=True))
        out = tiny.result(run)
        assert [row["step"] for row in out.metrics] == [1, 2, 3, 4, 5, 6] and "eval/loss" in out.metrics[-1]
        assert all(x.equal(stored[f"lm.{name}/weight"]) for name, x in out.weights.items())
    assert "4 rows to train on" in capsys.readouterr().out


def test_a_run_of_this_release_gets_no_warning_about_held_out_rows(capsys):
    folder = tiny.run("sft", lr_scheduler_type="constant", eval_samples=1).folder
    resume("sft", folder, 3)
    assert "warning" not in capsys.readouterr().out


def test_the_flags_of_a_short_script_are_a_config(script):
    module, path = tiny.SCRIPTS[script], Path(f"minimal_flags/{script}.yaml")
    args = module.parse(["--config", str(path)])
    assert asdict(args).items() >= yaml.safe_load(path.read_text()).items()
    module.main(args)
    (folder,) = Path("runs").iterdir()
    assert tiny.result(folder).weights


@pytest.mark.parametrize("script", tiny.RL)
def test_a_stored_null_still_means_no_rule_for_responses_that_never_stop(script):
    module, changed = tiny.SCRIPTS[script], {}
    for name, flags in {"stored": [], "auto": ["--missing_eos_penalty", "auto"]}.items():
        only_evaluate = ["--total_episodes", "0", "--dataset_eval_split", "train", "--output_dir", name]
        module.main(module.parse(["--config", f"minimal_flags/{script}.yaml", *only_evaluate, *flags]))
        cut_off = [x for x in tiny.result(name).samples if not x["stopped"]]
        changed[name] = {x["score"] != x["reward_model_score"] for x in cut_off}
    assert changed == {"stored": {False}, "auto": {True}}


def test_a_run_of_an_earlier_release_keeps_the_defaults_that_it_began_with():
    flags = yaml.safe_load(Path("ppo_critic_lora/args.yaml").read_text())
    del flags["missing_eos_penalty"]
    ppo = tiny.SCRIPTS["ppo"]
    ppo.main(ppo.Args(**flags | {"resume": True, "total_episodes": 16, "eval_steps": 1}))
    cut_off = [x for x in tiny.read_rows("ppo_critic_lora/train_samples.jsonl") if not x["stopped"]]
    assert cut_off and all(x["score"] == x["reward_model_score"] for x in cut_off)
