"""Only finished runs of one script are compared, and the report says what it could not compare."""

import os
import shutil
from pathlib import Path

import pytest
from folders import Page, cells, folder, scored, table, write_rows

import tiny
from rlhf_report import draw, read_groups, table_text


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def has_final(run):
    return any(row.get("final") for section in table(run) if section.rows for row in cells(section).values())


def script(name):
    return {"script.py": f'"""A method."""\n\nSCRIPT = "{name}"\n'}


@pytest.mark.parametrize("name", ["sft", "grpo"])
@pytest.mark.parametrize("eval_steps", [0, 1])
def test_a_run_is_not_compared_with_an_unfinished_copy_of_itself(name, eval_steps):
    run = tiny.run(name, eval_samples=8, dataset_eval_split="train", eval_steps=eval_steps)
    shutil.copytree(run.folder, "cut", ignore=shutil.ignore_patterns("model*"))
    write_rows("cut/metrics.jsonl", run.metrics[:-1])
    whole, cut = table(run.folder, "cut", labels=("whole", "cut"))
    assert not has_final("cut") and cut.verdict == [] and "not finished" in cut.notes[0]
    assert has_final(run.folder) and whole.notes == []
    assert table("cut", run.folder, labels=("cut", "whole"))[1].verdict == []


@pytest.mark.parametrize(
    ("flags", "evaluated", "model", "is_finished"),
    [
        ({"max_steps": 4, "eval_steps": 2}, [2, 4], None, True),  # the model was not copied with the logs
        ({"max_steps": 4, "eval_steps": 2}, [2], None, False),  # the last evaluation failed
        ({"max_steps": 9, "eval_steps": 2}, [2, 4], None, False),
        ({"max_steps": 9, "eval_steps": 2}, [2, 4], "step-4", False),
        ({"max_steps": 9, "eval_steps": 2}, [2, 4], "new", True),  # the loop ended early
        ({"max_steps": 9, "eval_steps": 2}, [2, 4], "old", False),  # a finished run was resumed for more steps
        ({"num_train_epochs": 1, "eval_steps": 3}, [3, 4], None, True),
        ({"num_train_epochs": 1, "eval_steps": 2}, [2, 4], None, False),
        ({"num_train_epochs": 1, "eval_steps": 0}, [], None, False),
        ({"num_train_epochs": 1, "eval_steps": 0}, [], "new", True),
    ],
)
def test_only_a_run_that_has_ended_has_a_final_figure(flags, evaluated, model, is_finished):
    rows = [{"step": i, "train/loss": 1} | ({"eval/loss": 1} if i in evaluated else {}) for i in (1, 2, 3, 4)]
    run = folder("a", rows, **flags)
    if model:
        path = run / (model if model == "step-4" else "") / "model.safetensors"
        path.parent.mkdir(exist_ok=True)
        path.touch()
        if model == "old":
            os.utime(path, (0, 0))
    assert has_final(run) == is_finished


def test_an_unfinished_seed_does_not_count_in_its_group():
    plan = {"total_episodes": 8, "batch_size": 4, "eval_steps": 0}
    runs = [scored(f"a{seed}", [[1, 1], [1, 1]], [[0, 0], [0, 0]], seed=seed, **plan) for seed in (0, 1)]
    write_rows("a1/metrics.jsonl", [{"step": 1, "initial/scores": 0}])
    assert cells(table(*runs)[0])["scores"]["final"] == "1.000 ± 0.000 (1 of 2 runs)"
    before, after = draw(read_groups(runs), ["pass@k"]).axes[0].lines
    assert (list(before.get_ydata()), list(after.get_ydata())) == ([0, 0], [1, 1])


@pytest.mark.parametrize("hook", ["reward_fn", "own_hook"])
def test_hooks_are_compared_where_the_baseline_has_none(hook):
    runs = [scored("a", [[1]], **{hook: None})]
    runs += [scored(name, [[1]], files={f"{hook}.py": f"{name}\n"}, **{hook: "task.py:f"}) for name in "bc"]
    assert {"-b", "+c"} <= set(Page(*runs).texts)


@pytest.mark.parametrize("file", ["args.yaml", "script.py", "reward_fn.py"])
def test_a_missing_file_is_named_as_not_compared(file):
    runs = [scored(name, [[1]], files={"reward_fn.py": "same"}, reward_fn="task.py:f") for name in "ab"]
    Path("b", file).unlink()
    sentence = f"not compared: {Path('b', file)}"
    text = Page(*runs).text
    assert sentence in text and "is the same" not in text
    assert sentence in table(*runs, labels=("a", "b"))[1].notes[0]


def test_the_page_says_that_imported_files_are_not_compared():
    runs = [scored(name, [[1]], files={"reward_fn.py": "from grader import f"}) for name in "ab"]
    assert "import or read are not compared" in Page(*runs).text


def test_a_data_flag_that_only_the_runner_has_gets_a_warning():
    plain = scored("plain", [[1], [2]], dataset_name="x")
    same = scored("same", [[1], [2]], dataset_name="x", eval_dataset_name=None, columns=[], use_peft=False)
    other = scored("other", [[1], [2]], dataset_name="x", eval_dataset_name="y", columns=[], use_peft=False)
    _, same, other = table(plain, same, other)
    assert same.verdict and same.notes == [] and "--eval_dataset_name" in other.notes[0]


@pytest.mark.parametrize("keeps_script", [True, False])
def test_each_script_has_its_own_baseline_and_panels(keeps_script):
    logs = {"reward_model": {"eval/accuracy": 0.5}, "dpo": {"eval/accuracy": 0.9, "eval/margin": 1}}
    logs["grpo"] = {"eval/scores": 3}
    for loss, (name, row) in enumerate(logs.items()):
        flags = {"group_size": 2} if name == "grpo" else {"learning_rate": loss}
        folder(f"run{loss}", [{"step": 1, "train/loss": loss} | row], script(name) if keeps_script else {}, **flags)
    runs = ["run0", "run1", "run2"]
    assert all(section.verdict == [] for section in table(*runs))
    groups = read_groups(runs)
    assert [group.label for group in groups] == runs
    assert [line for line in table_text(groups).splitlines() if line.startswith("==")] == [f"== {x} ==" for x in logs]
    losses = [panel for panel in draw(groups).axes if panel.get_ylabel() == "train/loss"]
    drawn = {panel.get_title(): [(line.get_color(), *line.get_ydata()) for line in panel.lines] for panel in losses}
    assert drawn == {"reward_model": [("C0", 0)], "dpo": [("C1", 1)]}
    assert set(logs) <= set(Page(*runs).texts)


def test_ppo_and_grpo_are_compared_on_their_score():
    runs = [scored(name, [[x], [x]], files=script(name)) for name, x in {"ppo": 1, "grpo": 2}.items()]
    assert cells(table(*runs)[1])["scores"]["against the baseline"] == "+1.000 ± 0.000"
    assert table_text(read_groups(runs)).startswith("== ppo and grpo ==")
