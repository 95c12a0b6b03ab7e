"""Users' files are never overwritten, and their text stays text."""

import pytest

import tiny


@pytest.mark.parametrize(("resume", "named"), [(False, ["--resume", "--output_dir"]), (True, [])])
def test_a_folder_that_holds_something_is_left_alone(resume, named, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with tiny.refused(tmp_path, *named):
        tiny.run("sft", output_dir=str(tmp_path), resume=resume)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_finished_model_without_a_checkpoint_is_not_trained_over():
    flags = tiny.flags("sft", save_steps=0)
    tiny.run("sft", **flags)
    with tiny.refused(flags["output_dir"], "--output_dir"):
        tiny.run("sft", **flags, resume=True)


def test_each_run_gets_a_new_folder_by_default(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        tiny.SCRIPTS[script].main(tiny.SCRIPTS[script].Args(**tiny.flags(script, output_dir="")))
    shown = capsys.readouterr().out
    assert [f"runs/{path.name}" in shown for path in tmp_path.glob(f"runs/{script}-*")] == [True, True]


def test_escapes_markup_and_braces_are_shown_and_logged_as_text(script, capsys):
    text = "\x1b[2J [/bold] {x} :smile: \u202e"
    rows = [tiny.ROWS[script][0] | {"prompt": text + end} for end in "ab"]
    out = tiny.run(script, rows, eval_samples=1)
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and "\u202e" not in shown
    assert all(part in shown for part in (r"\x1b[2J", "[/bold]", "{x}", ":smile:"))
    assert out.samples and all(x.get("chosen", x.get("prompt")).startswith(text) for x in out.samples)


def test_a_message_spells_out_escapes_too():
    with tiny.refused(r"\x1b[2J.csv") as refusal:
        tiny.run("sft", dataset_name="\x1b[2J.csv")
    assert "\x1b" not in str(refusal.value)
