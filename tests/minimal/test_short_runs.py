"""What all five short scripts do with files, mistakes and Ctrl-C, and what they leave and show."""

import json
import os
import re
from pathlib import Path

import datasets
import peft
import pytest
import safetensors.torch
import short
import torch
import transformers
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import tiny

pytestmark = short.each()


def lines_of(script):
    return [json.dumps(row | {"prompt": row["prompt"] + "é\u2028"}, ensure_ascii=False) for row in short.ROWS[script]]


def test_a_file_as_people_save_it_gives_the_clean_result(script, tmp_path):
    lines, path, runs = lines_of(script), tmp_path / "rows.jsonl", []
    for separator, encoding in [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\n \n", "utf-16")]:
        path.write_bytes((separator.join(lines) + separator).encode(encoding))
        runs.append(short.run(script, dataset_name=str(path)))
    assert [short.gap(runs[0], run) for run in runs[1:]] == [0, 0]


@pytest.mark.parametrize("line", ['{"prompt": "cut off', "[1, 2]", "prompt,completion"])
def test_a_broken_line_is_named(script, line, tmp_path):
    (path := tmp_path / "rows.txt").write_text("\n".join([lines_of(script)[0], "", line]), encoding="utf-8")
    short.assert_refused(script, ["rows.txt", "line 3"], dataset_name=str(path))


def test_a_missing_file_or_column_is_named(script, capsys):
    short.assert_refused(script, ["nowhere.jsonl"], dataset_name="nowhere.jsonl")
    *_, column = short.ROWS[script][0]
    short.assert_refused(
        script, [column], [{key.replace(column, "found"): x for key, x in short.ROWS[script][0].items()}]
    )
    assert "found" in capsys.readouterr().out


def test_empty_cells_are_dropped_and_counted_and_other_columns_are_named(script):
    rows = short.ROWS[script]
    empty = [rows[0] | {key: x, "tools": []} for key in rows[0] for x in (None, "", " ")]
    out = short.run(script, empty + rows)
    assert short.gap(out, short.run(script)) == 0 and {8, 8 + len(empty)} <= tiny.numbers(out.printed)
    assert "tools" in out.printed


def test_a_number_in_place_of_text_is_refused(script):
    *_, column = short.ROWS[script][0]
    short.assert_refused(script, ["str"], [short.ROWS[script][0] | {column: 4}])


def test_a_hub_data_set_gives_its_train_split(script, monkeypatch):
    hub = {("someone/rows", "train"): datasets.Dataset.from_list(short.ROWS[script])}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: hub[name, split])
    assert short.gap(short.run(script, dataset_name="someone/rows"), short.run(script)) == 0


def test_a_run_leaves_its_flags_and_is_never_overwritten(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags, module = short.flags(script, output_dir=""), short.SCRIPTS[script]
    module.main(module.Args(**flags))
    files = {path: path.read_bytes() for path in Path("runs", script).iterdir()}
    assert module.Args(**yaml.safe_load(files[Path("runs", script, "args.yaml")])) == module.Args(**flags)
    short.assert_refused(script, ["--output_dir"], output_dir=f"runs/{script}")
    assert files == {path: path.read_bytes() for path in Path("runs", script).iterdir()}


def test_ctrl_c_saves_the_model_so_far(script, tmp_path):
    def interrupt(*_):
        if (tmp_path / "metrics.jsonl").exists():
            raise KeyboardInterrupt

    with register_optimizer_step_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        short.run(script, output_dir=str(tmp_path))
    one_step = short.run(script, **{"total_episodes": 4} if script in short.SAMPLING else {"num_train_epochs": 0.3})
    assert short.gap(tiny.result(tmp_path), one_step) == 0
    assert hasattr(transformers.AutoConfig.from_pretrained(tmp_path), "score_mean") == (script == "reward_model")


def test_a_gradient_that_is_not_finite_stops_the_run_before_it_spoils_the_weights(script, tmp_path):
    def poison(optimizer, *_):
        optimizer.param_groups[0]["params"][0].register_hook(lambda grad: grad * torch.nan)

    with register_optimizer_step_post_hook(poison), pytest.raises(RuntimeError, match="finite"):
        short.run(script, output_dir=str(tmp_path))
    assert all(
        weight.isfinite().all() for weight in safetensors.torch.load_file(tmp_path / "model.safetensors").values()
    )


def test_the_gradient_is_clipped_and_the_learning_rate_follows_its_schedule(script):
    seen = []

    def watch(optimizer, *_):
        (group,) = optimizer.param_groups
        seen.append((torch.nn.utils.get_total_norm([p.grad for p in group["params"]]).item(), group["lr"]))

    flags = {"total_episodes": 20, "num_ppo_epochs": 1} if script in short.SAMPLING else {"num_train_epochs": 2.2}
    with register_optimizer_step_pre_hook(watch):
        out = short.run(script, max_grad_norm=1e-3, warmup_steps=2, **flags)
    norms, rates = zip(*seen)
    decay = [2 / 3, 1 / 3] if script in short.SAMPLING else [0.75, 0.25]
    assert rates == pytest.approx([1e-3 * x for x in [0.5, 1, 1, *decay]]) == [x["learning_rate"] for x in out.metrics]
    assert max(norms) == pytest.approx(1e-3, rel=1e-3) and max(x["train/grad_norm"] for x in out.metrics) > 0.01


def test_the_seed_changes_the_run_and_bf16_only_rounds_it(script):
    plain, other, rounded = short.run(script), short.run(script, seed=1), short.run(script, dtype="bfloat16")
    assert short.gap(plain, other) > 1e-4 and short.gap(plain, rounded) > 0
    assert {weight.dtype for weight in rounded.weights.values()} == {torch.float32}


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_has_the_time_left_on_one_line_of_a_terminal_or_on_plain_lines(script, is_terminal, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: is_terminal)
    printed = short.run(script).printed
    assert re.search(r"1/2[^\r\n]*\d\d:\d\d[^\r\n]*([\r\n])", printed)[1] == ("\r" if is_terminal else "\n")
    assert is_terminal or "\r" not in printed


def test_a_rows_text_cannot_steer_the_terminal(script):
    rows = [row | {"prompt": "\x1b[2J{x}" + row["prompt"]} for row in short.ROWS[script]]
    printed = short.run(script, rows, eval_samples=1).printed
    assert "\x1b" not in printed and "[2J{x}" in printed


def test_models_that_need_a_full_script_are_refused(script, tmp_path):
    if script != "reward_model":
        short.assert_refused(script, ["logits"], model_name_or_path=tiny.model("granite"))
    adapted = peft.get_peft_model(tiny.load(tiny.model("llama")), peft.LoraConfig(target_modules=["v_proj"]))
    adapted.save_pretrained(tmp_path), tiny.tokenizer().save_pretrained(tmp_path)
    short.assert_refused(script, [], model_name_or_path=str(tmp_path))
