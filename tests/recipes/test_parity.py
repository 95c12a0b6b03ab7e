"""recipes/parity and its experiments, on a few rows. The full runs take minutes, and are no tests."""

import shutil

import pytest
import yaml

import high_entropy
import parity
import parity_methods
import tiny
from recipes.parity import run, task
from rlhf_report import read_groups, read_run


def ones(prompt):
    return prompt.split().count("1")


def is_png(path):
    return path.read_bytes().startswith(b"\x89PNG")


def test_demonstrations_are_right_and_no_prompt_is_there_twice(tmp_path):
    task.make_data(tmp_path, 0.2, seed=0)
    demonstrations, prompts, unseen = (tiny.read_rows(tmp_path / f"{name}.jsonl") for name in task.SIZES)
    assert len({row["prompt"] for row in demonstrations + prompts + unseen}) == sum(task.SIZES.values())
    assert all(row["answer"] == ["even", "odd"][ones(row["prompt"]) % 2] for row in prompts + unseen)
    worked = 0
    for row in demonstrations[:4000]:
        *working, answer = row["completion"].split()
        assert answer == ["even", "odd"][ones(row["prompt"]) % 2]
        assert working in ([], ["EO"[ones(row["prompt"][: 2 * n]) % 2] for n in range(1, 21)])
        worked += bool(working)
    assert worked / 4000 == pytest.approx(0.2, abs=0.02)


def test_only_the_last_word_is_rewarded():
    assert task.reward([" odd", " O E odd", " odd even", " O", ""], ["odd"] * 5) == [1, 1, 0, 0, 0]


@pytest.fixture(scope="module")
def folder():
    """What the experiment with the controls writes, for one seed."""
    folder, recipe = tiny.new_folder(), tiny.new_folder()
    shutil.copytree(run.HERE, recipe, dirs_exist_ok=True)
    small = {"batch_size": 16, "total_episodes": 32, "eval_steps": 1}
    (recipe / "grpo.yaml").write_text(yaml.safe_dump(yaml.safe_load((recipe / "grpo.yaml").read_text()) | small))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(run, "HERE", recipe)
        monkeypatch.setattr(task, "SIZES", {"demonstrations": 512, "prompts": 16, "unseen": 32})
        parity.main(parity.Args(folder, seeds=(0,)))
        yield folder


def test_the_curve_has_the_accuracy_and_length_that_grpo_logs(folder):
    first, last = tiny.result(folder / "seed-0/grpo").metrics
    logged = [(first, "initial"), (first, "eval"), (last, "eval")]
    expected = [(16 * i, row[f"{x}/scores"], row[f"{x}/response_length"]) for i, (row, x) in enumerate(logged)]
    assert run.read_curve(folder / "seed-0/grpo") == expected and last["eval/scores"] > 0
    assert is_png(folder / "controls.png")


def test_each_control_lacks_one_thing(folder):
    assert {row["completion"] for row in tiny.read_rows(folder / "seed-0-no-working/demonstrations.jsonl")} == {
        " even",
        " odd",
    }
    usual, control = (folder / "seed-0" / name for name in ("grpo", "random-rewards"))
    assert run.read_curve(control)[0] == run.read_curve(usual)[0]
    assert any(x["score"] != task.is_right(x["response"], x["row"]["answer"]) for x in tiny.result(control).samples)
    logged = [row["eval/extra/right"] for row in read_run(control).evaluations]
    assert logged == [x.accuracy for x in run.read_curve(control)]


@pytest.mark.parametrize(("file", "name"), [("idea.py", "idea"), ("grpo.py", "copy")])
def test_a_copy_trains_beside_the_original_and_is_not_confused_with_its_next_edit(file, name, folder, tmp_path, capsys):
    original, copy, script = folder / "seed-0/grpo", folder / "seed-0" / name, tmp_path / file
    script.write_text((tiny.ROOT / "grpo.py").read_text().replace("optimizer.step()", "pass"))
    written = (original / "metrics.jsonl").stat().st_mtime_ns
    run.main(run.Args(folder, script=script))
    assert f"rlhf-report {original} {copy}" in capsys.readouterr().out and is_png(folder / "parity.png")
    assert len(read_groups([original, copy])) == 2 and (original / "metrics.jsonl").stat().st_mtime_ns == written
    assert {(x.accuracy, x.length) for x in run.read_curve(copy)} == {run.read_curve(original)[0][1:]}

    script.write_text(script.read_text() + "# another idea\n")
    with pytest.raises(SystemExit, match=f"{name} .*--output_dir"):
        run.main(run.Args(folder, script=script))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"worked_share": 0.5}, "--output_dir"),
        ({"script": tiny.ROOT / "absent.py"}, "--script"),
        ({"script": tiny.ROOT / "recipes/parity/task.py"}, "--script"),
        ({"seed": (0, 0)}, "--seed"),
    ],
)
def test_a_bad_flag_or_a_folder_of_other_settings_is_refused(flags, message, folder):
    with pytest.raises(SystemExit, match=message):
        run.main(run.Args(folder, **flags))


def test_the_two_entropy_runs_share_out_the_tokens_of_one_batch(folder):
    high_entropy.main(high_entropy.Args(folder, seeds=(0,)))
    firsts = [tiny.result(folder / f"seed-0/{name}-entropy").metrics[0] for name in ("high", "low")]
    high, low = (row["objective/kept_tokens"] for row in firsts)
    assert high < low and high + low == pytest.approx(1) and is_png(folder / "high_entropy.png")


@pytest.mark.parametrize("method", parity_methods.METHODS)
def test_a_method_runs_until_the_target_or_its_last_episode(method, folder):
    def needed(target):
        return parity_methods.episodes_needed(method, 1e-2, 0, parity_methods.Args(folder, (0,), (), target, 48))

    out = folder / f"seed-0/{method}-0.01"
    assert needed(1.0) == float("inf")
    curve = run.read_curve(out)
    assert [x.episodes for x in curve] == [0, 16, 32, 48]
    best = max(curve, key=lambda x: x.accuracy)
    shutil.rmtree(out)
    assert needed(best.accuracy) == best.episodes and run.read_curve(out)[-1] == best
