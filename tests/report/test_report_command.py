"""The command: its page, its files and its messages, on real runs, unfinished ones and bad input."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from folders import Page, cells, folder, numbers, scored, table, write_rows

import tiny
from rlhf_report import draw, read_groups, read_run
from rlhf_report.command import Args, main

MARKUP = '<script>alert(1)</script><img src="x"> &amp; {{ 7 * 7 }} $a_b_c$'


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(*folders, output="report.html", **options):
    main(Args(tuple(map(Path, folders)), Path(output), **options))
    return Path(output).read_bytes()


@contextlib.contextmanager
def refused(*names):
    with pytest.raises(SystemExit) as refusal:
        yield
    message = refusal.value.code  # a text gives the exit status 1
    assert "\n" not in message and all(str(name) in message for name in names), message


def test_each_scripts_run_ends_at_the_figure_that_it_logged():
    runs = [tiny.run(script, eval_samples=8, dataset_eval_split="train") for script in tiny.SCRIPTS]
    for run, goal in zip(runs, ["loss", "accuracy", "scores", "accuracy", "scores"], strict=True):
        final = numbers(cells(table(run.folder)[0])[goal]["final"])[0]
        assert final == pytest.approx(run.metrics[-1][f"eval/{goal}"], abs=1e-3)
    page = Page(*(run.folder for run in runs))
    assert "hello there" in page.text and "before training" in page.text


def test_runs_of_earlier_releases_are_read_without_torch():
    runs = sorted(path.parent for path in tiny.ROOT.glob("tests/released/*/metrics.jsonl"))
    code = "import sys; from rlhf_report.command import cli; cli(); sys.exit('torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(tiny.ROOT / "tools"), "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", code, *runs], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(runs) >= 9 and all(f"{run.name} (" in done.stdout for run in runs)
    assert "1.767   1.403   -0.364" in done.stdout and "b d d" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("kind", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("PDF", b"%PDF")])
def test_a_figure_is_written_and_nothing_is_overwritten(kind, start):
    written = report(folder("a"), output=f"a.{kind}")
    with refused("--output"):
        report("a", output=f"a.{kind}", y=("step",))
    assert written.startswith(start) and Path(f"a.{kind}").read_bytes() == written


def test_a_second_report_replaces_the_first_page(capsys):
    report(scored("first", [[1]]))
    page = report(scored("second", [[2]]))
    assert b"second" in page and b"<h4>first" not in page and "2.000" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "<!doctype html>\n<h1>Report</h1>\nMy own notes"])
def test_another_page_is_kept_and_the_table_is_still_printed(text, capsys):
    Path("report.html").write_text(text)
    with refused("--output"):
        report(scored("a", [[2]]))
    assert Path("report.html").read_text() == text and "2.000" in capsys.readouterr().out


def test_files_and_folders_that_are_no_runs_are_named_and_left_out(capsys):
    scored("runs/a", [[2]])
    Path("runs/notes.txt").write_text("")
    Path("runs/data").mkdir()
    report(*Path("runs").iterdir(), labels=("mine",))
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("notes.txt", "data", "mine", "2.000"))


def test_names_are_not_broken_within_a_word():
    name = "objective/reward_fn/the_answer_is_in_a_box_at_the_end"
    run = folder("a", [{"step": 1, name: 1}])
    assert draw(read_groups([run])).axes[0].get_ylabel().replace("/\n", "/") == name
    style = next(text for text in Page(run).texts if "font:" in text)
    assert not re.search("anywhere|break-all", style)  # either lets a table's column shrink to one letter
    assert re.search(r"th:first-child \{[^}]*white-space: pre;", style)


def test_dpos_responses_are_shown_beside_its_pairs_and_change_no_figure():
    rows = [{"step": 1, "initial/accuracy": 0.5}, {"step": 2, "eval/accuracy": 0.75, "eval/margin": 1}]
    without = table(folder("a", rows))[0]
    samples = [{"step": step, "prompt": "why?", "response": f"because {step}"} for step in (0, 2) for _ in range(6)]
    pair = {"step": 2, "chosen": "good", "chosen_score": 1, "rejected": "bad", "rejected_score": 0}
    write_rows("a/samples.jsonl", [*samples, pair])
    assert (table("a")[0].rows, table("a")[0].about) == (without.rows, without.about)
    assert {"why?", "because 0", "because 2", "good", "bad"} <= set(Page("a").texts)


def test_users_text_stays_text_in_the_page_and_the_terminal(capsys):
    text = MARKUP + "\x1b[2J\u202e\ud800"
    sample = {"step": 2, "prompt": text, "response": text, "score": 1, f"extra/{text}": text, "row": {text: text}}
    for name, note in {"a": "", "b": text}.items():
        run = folder(name, [{"step": 2, "eval/scores": 1, f"eval/extra/{text}": 1}], note=note)
        write_rows(run / "samples.jsonl", [sample])
    Path("b/script.py").write_text(MARKUP)
    page = Page("a", "b", labels=("a", text))
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "link")] == ["img"]
    assert all(x.get("src", "data:").startswith("data:") and x.get("href", "#")[0] == "#" for _, x in page.tags)
    assert MARKUP + r"\x1b[2J\u202e\ud800" in page.texts and f"+{MARKUP}" in page.texts
    printed = capsys.readouterr().out
    assert MARKUP in printed and printed.replace("\n", "").isprintable()


def test_users_text_stays_text_in_the_figure():
    svg = report(folder("_$a_b_c$", [{"step": 1, "$x_y_z$": 1}]), output="a.svg").decode()
    assert "_$a_b_c$" in svg and "$x_y_z$" in svg  # as mathematics, two subscripts would be refused


def test_the_page_shows_the_flags_and_code_that_differ():
    folder("a", files={"script.py": "same\nold\n", "reward_fn.py": "one\n", "modeling_x.py": "x\n"}, beta=1, lam=7)
    files = {"script.py": "same\nnew\n", "reward_fn.py": "two\n", "reward_fn_after_0000012.py": "three\n"}
    folder("b", files=files | {"modeling_x.py": "y\n"}, beta=2, lam=7)
    texts = Page("a", "b").texts
    changes = [text for text in texts if text[0] in "+-"]
    assert changes == ["-one", "+two", "-one", "+three", "-old", "+new"]
    assert texts[texts.index("beta") :][:3] == ["beta", "1", "2"] and "lam" not in texts


def test_a_training_group_is_consecutive_lines_of_the_last_step():
    run = folder("a", [{"step": 1}, {"step": 2}], group_size=2)
    facts = {"prompt": "same", "score": None, "reward_fn/right": 0.25, "extra/why": "timed out"}
    rows = [{"step": step, "response": f"r{step}{i}"} | facts for step in (1, 2, 3) for i in range(4)]
    write_rows(run / "train_samples.jsonl", rows)
    texts = Page(run).texts
    shown = [text for text in texts if text == "same" or text in {row["response"] for row in rows}]
    assert shown == ["same", "r20", "r21", "same", "r22", "r23"] and {"none", "0.25", "timed out"} <= set(texts)


def test_the_page_shows_a_bounded_number_of_samples_with_both_ends_of_a_long_one():
    run = folder("a", [{"step": 1, "eval/scores": 0}], group_size=50)
    rows = [{"step": 1, "prompt": i // 50, "response": f"BEGIN{'x' * 10_000}END", "score": 0} for i in range(500)]
    write_rows(run / "samples.jsonl", rows)
    write_rows(run / "train_samples.jsonl", rows)
    text = Page(run).text
    assert 0 < text.count("BEGIN") == text.count("END") < 100 and len(text) < 250_000


def test_an_evaluation_that_is_still_being_written_is_passed_over():
    run = scored("a", [[2], [4]], [[0], [0]], total_episodes=40, batch_size=4, eval_steps=2)
    with open(run / "metrics.jsonl", "a") as metrics, open(run / "samples.jsonl", "a") as samples:
        metrics.write('{"step": 3}\n{"step": 4, "eval/sco')
        samples.write('{"step": 4, "prompt": "p0", "score": 9}\n{"step": 4, "pro')
    (section,) = table(run)
    assert cells(section)["scores"] == {"start": "0.000 ± 0.000"} and "3 of 10 steps" in section.notes[0]
    assert "at step 2" in Page(run).texts


def test_a_seed_that_has_only_begun_is_named(capsys):
    Page(scored("a", [[2], [4]]), folder("b", [], seed=1), y=())
    printed = capsys.readouterr().out
    assert "b has not finished" in printed and "3.000 ± 1.000 (1 of 2 runs)" in printed


@pytest.mark.parametrize("end", ["", "\n", "\n\n", '\n{"step": 3, "y'])
def test_blank_lines_and_a_half_written_last_line_are_passed_over(end):
    Path("metrics.jsonl").write_bytes(('\n{"step": 1}\r\n \r\n{"step": 2}' + end).encode())
    assert read_run(".").metrics == [{"step": 1}, {"step": 2}]


def test_a_key_that_one_run_lacks_is_named(capsys):
    report(folder("has"), folder("lacks", [{"step": 1, "y": None}]), y=("y",))
    assert "lacks did not log y" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metrics.jsonl", '{"step"\n{"step": 2}\n'),
        ("metrics.jsonl", "[1]\n"),
        ("metrics.jsonl", '{"step": "1"}\n'),
        ("metrics.jsonl", '{"step": 1}\r{"step": 2}\r'),
        ("samples.jsonl", '{"step": 2, "a\n'),
        ("args.yaml", "a: [1"),
        ("args.yaml", "- a"),
    ],
)
def test_a_broken_file_is_named(name, text):
    (scored("a", [[1]]) / name).write_text(text)
    with refused(Path("a", name)):
        report("a")


@pytest.mark.parametrize(
    ("run", "options", "names"),
    [
        ("runs", {}, ["metrics.jsonl", "runs/a"]),
        ("absent", {}, ["absent"]),
        ("begun", {}, ["step"]),
        ("runs/a", {"y": ("z",)}, ["z", "--y"]),
        ("runs/a", {"x": "z"}, ["z", "--x"]),
        ("runs/a", {"y": ("pass@k",)}, ["--eval_group_size"]),
        ("runs/a", {"smooth": 0}, ["--smooth"]),
        ("runs/a", {"output": "report.txt"}, ["--output"]),
        ("runs/a", {"output": "absent/report.html"}, ["--output"]),
    ],
)
def test_bad_input_is_refused_and_leaves_no_file(run, options, names):
    folder("runs/a")
    folder("begun", [])
    with refused(*names):
        report(run, **options)
    assert not list(Path().glob("report.*"))
