"""Files as people bring them give the texts of the clean file, or a message that names the cause.

The five scripts read files with the same code (test_layout.py), so most of this asks only the reward model, which
can write out every pair that it has read.
"""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
from functools import partial

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from rlhf_run.data import tokenizer

CELLS = ["NA", "null", "007", "2024-01-01", "1e3", 'say "hi", then; go', "two\nlines", "Grüße 你好 🙂", " =1+1 "]
ROWS = [{"prompt": x, "chosen": "0.50", "rejected": "False"} for x in CELLS]


def pairs(*prompts):
    return [{"prompt": prompt, "chosen": "0.50", "rejected": "False"} for prompt in prompts]


def evaluated(path, **flags):
    """The prompts of the pairs that the reward model evaluates on."""
    flags = {"model_name_or_path": tiny.model(labels=1), "max_steps": 0, "eval_samples": 99} | flags
    samples = tiny.run("reward_model", dataset_name=str(path), **flags).samples
    assert all(sample["rejected"].endswith("False<eos>") for sample in samples)
    return [sample["chosen"].removesuffix("0.50<eos>") for sample in samples]


def read(path, **flags):
    return evaluated(path, **{"dataset_eval_split": "train"} | flags)


def table(rows, delimiter=",", header=str, **options):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, **{"lineterminator": "\n"} | options)
    writer.writerows([map(header, rows[0]), *(row.values() for row in rows)])
    return out.getvalue()


def lines(rows, end="\n", header=str):
    return "".join(json.dumps({header(k): x for k, x in row.items()}, ensure_ascii=False) + end for row in rows)


FORMS = {
    "clean.jsonl": lines,
    "crlf.jsonl": lambda rows: lines(rows, "\r\n"),
    "blank lines.jsonl": lambda rows: "\n" + lines(rows, "\n \n"),
    "no last newline.jsonl": lambda rows: lines(rows).strip(),
    "headers.jsonl": lambda rows: lines(rows, header=lambda name: f" {name.title()} "),
    "array.jsonl": json.dumps,
    "indented.json": partial(json.dumps, indent=2),
    "commas first.json": lambda rows: "[" + "\n,".join(map(json.dumps, rows)) + "\n]",
    "lines.json": lines,
    "nested first.json": lambda rows: "".join('{"about": {}\n,' + json.dumps(row)[1:] + "\n" for row in rows),
    "my data [v2].CSV": table,
    "windows.csv": lambda rows: table(rows).replace("\n", "\r\n"),
    "old mac.csv": partial(table, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": partial(table, delimiter=";"),
    "tabs.csv": partial(table, delimiter="\t"),
    "tabs.tsv": partial(table, delimiter="\t"),
    "headers.csv": partial(table, header=lambda name: f" {name.upper()} "),
    "blank rows.csv": lambda rows: "\n" + table(rows) + ",,\n\n",
    "spare column.csv": partial(table, lineterminator=",\n", quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_files_texts(name, tmp_path):
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-32"]:
        (tmp_path / name).write_bytes(FORMS[name](ROWS).encode(encoding))
        assert read(tmp_path / name) == CELLS


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1, max_size=20).filter(str.strip)


@settings(derandomize=True, database=None, max_examples=20, deadline=None)
@given(st.lists(cells, min_size=1, max_size=5), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-16"]))
def test_any_table_reads_back_as_written(prompts, delimiter, encoding):
    (path := tiny.new_folder() / "a.csv").write_bytes(table(pairs(*prompts), delimiter).encode(encoding))
    assert read(path) == prompts


def test_json_rows_and_their_line_numbers_survive_a_file_of_megabytes(tmp_path):
    rows = [row | {"unread": "x" * 700_000} for row in ROWS]
    (tmp_path / "a.jsonl").write_text(lines(rows), encoding="utf-8")
    assert read(tmp_path / "a.jsonl") == CELLS
    (tmp_path / "a.jsonl").write_text(lines(rows) + "{", encoding="utf-8")
    with tiny.refused("a.jsonl", 10):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "compress"),
    [("a.jsonl.gz", gzip.compress), ("a.csv.bz2", bz2.compress), ("a.jsonl.zst", partial(pa.compress, codec="zstd"))],
)
def test_compressed_files(name, compress, tmp_path):
    (tmp_path / name).write_bytes(compress((table if "csv" in name else lines)(ROWS).encode()))
    assert read(tmp_path / name) == CELLS


def test_parquet_and_saved_data_sets(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a [1].parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a [1].parquet") == read(tmp_path / "saved") == CELLS


@pytest.mark.parametrize("subfolder", ["", "data"])
def test_shards_and_downloaded_folders_are_read_as_lone_files_are(subfolder, tmp_path):
    (tmp_path / subfolder).mkdir(exist_ok=True)
    (tmp_path / "dataset_infos.json").write_text("{}")
    for i, prompt in enumerate(["2024-01-05", "007"]):
        tiny.write_rows(pairs(prompt), tmp_path / subfolder / f"train-0000{i}-of-00002.jsonl")
    assert read(tmp_path) == ["2024-01-05", "007"]
    with tiny.refused("train-00001-of-00002", "--dataset_eval_split"):
        evaluated(tmp_path, dataset_eval_split="train-00001-of-00002")
    assert evaluated(tmp_path, eval_dataset_name=str(tmp_path / subfolder / "train-00001-of-00002.jsonl")) == ["007"]


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (["my_train.jsonl.gz"], "val.jsonl.gz"),
        (["data/train.jsonl", "data/train_2.jsonl"], "data/dev.jsonl"),
        (["data/train/a.jsonl", "data/train/b.jsonl"], "data/validation/a.jsonl"),
    ],
)
def test_a_downloaded_folder_has_the_splits_that_datasets_gives_it(trained, held_out, tmp_path):
    for day, name in enumerate([held_out, *trained], 1):
        data = lines(pairs(f"2024-01-0{day}")).encode()
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert evaluated(tmp_path) == ["2024-01-01"]
    assert read(tmp_path) == ["2024-01-02", "2024-01-03"][: len(trained)]


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "train.jsonl.gz"],
        ["train.jsonl", "train-00000-of-00001.jsonl"],
        ["train-00000-of-00001.jsonl", "train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"],
    ],
    ids=["packed too", "whole and in shards", "two sets of shards"],
)
def test_a_split_that_is_there_twice_is_refused_until_one_file_is_named(names, tmp_path):
    for name in names:
        data = lines(pairs("a")).encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    with tiny.refused(*names):
        read(tmp_path)
    assert read(tmp_path / names[0]) == ["a"]


def test_a_card_picks_the_files_and_leaves_their_cells_as_text(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.csv").write_text(table(pairs("raw")))
    (tmp_path / "data/train-0.csv").write_text(table(pairs("007")))
    features = [{"name": name, "dtype": "float64"} for name in ROWS[0]]
    config = {"config_name": "default", "default": True, "data_files": [{"split": "train", "path": "data/train-*"}]}
    card = {"dataset_info": {"features": features}, "configs": [config]}
    (tmp_path / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    assert read(tmp_path) == read(tmp_path, dataset_config="default") == ["007"]


def test_a_downloaded_folder_is_read_as_its_card_says(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.json").write_text(json.dumps({"rows": pairs("a", "b")}))
    card = "---\nconfigs:\n- config_name: default\n  data_files: data/train.json\n  field: rows\n---\n"
    (tmp_path / "README.md").write_text(card)
    assert read(tmp_path) == ["a", "b"]


@pytest.mark.parametrize("name", ["$HOME", "a [1]*"])
def test_the_output_folder_name_is_no_pattern(name, tmp_path):
    assert read(tiny.write_rows(ROWS), output_dir=str(tmp_path / name)) == CELLS
    assert tiny.run("sft", output_dir=str(tmp_path / "trained" / name)).weights


def test_json_as_a_completion_is_text():
    assert tiny.first_row("sft", [{"prompt": "a", "completion": '[{"from": 1}]'}]) == 'a⟦[{"from": 1}]<eos>⟧'


def test_files_that_are_passed_over_are_named(tmp_path):
    for name in ("train", "train_part2", "val", "validation"):
        tiny.write_rows(pairs(name), tmp_path / f"{name}.jsonl")
    assert evaluated(tmp_path) == ["validation"]
    shown = tiny.start_up("reward_model", dataset_name=str(tmp_path), eval_samples=1).text
    (line,) = (line for line in shown.splitlines() if "train_part2" in line)
    assert "val" in line.replace("validation", "")
    (tmp_path / "train.csv").write_text(table(ROWS), encoding="utf-8")
    with tiny.refused("train"):
        evaluated(tmp_path)


def test_a_hub_data_set_is_asked_for_by_name_and_config(monkeypatch):
    hub = {("me/data", "v2"): {name: datasets.Dataset.from_list(pairs(name)) for name in ("train", "test")}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *key: hub[key])
    assert evaluated("me/data", dataset_config="v2", dataset_eval_split="test") == ["test"]


@pytest.mark.parametrize(("script", "expected"), [("sft", "0⟦07 <eos>⟧"), ("ppo", "007 "), ("grpo", "007 ")])
def test_a_text_file_has_a_row_per_line(script, expected, tmp_path):
    (tmp_path / "a.txt").write_bytes("007 \r\n\r\nb, c\r\n".encode("utf-16"))
    assert tiny.first_row(script, dataset_name=str(tmp_path / "a.txt")) == expected
    assert len(tiny.start_up(script, dataset_name=str(tmp_path / "a.txt")).rows) == 2


BROKEN = {  # each file, and the line, columns or words of a library that its refusal names
    "broken line.jsonl": (b'{"prompt": "a"}\n\n{"prompt": "b}\n', 3),
    "no object.jsonl": (b'{"prompt": "a"}\n"b"\n', 2),
    "other columns.jsonl": (b'{"question": "a"}', "chosen", "rejected", "question", "--columns"),
    "blank.jsonl": (b"\n", "no rows"),
    "header only.csv": (b"prompt,chosen,rejected\n", "no rows"),
    "unclosed.json": (json.dumps(ROWS).encode()[:-1] + b",\n",),
    "cut off.jsonl.gz": (gzip.compress(lines(ROWS).encode())[:-20], "Truncated"),
    "title.csv": (b"Export of 2024\nprompt,id\na,1\n", 2, "Export of 2024"),
    "windows.csv": (table(pairs("café")).encode("cp1252"), "utf-8"),
    "extra cell.csv": (b"prompt,id\na, b,1\n", 2, "prompt", "id"),
    "open quote.csv": (b'prompt,id\nz,0\n"a,1\nb,2\n', "quote", 2),
    "twice.csv": (b"prompt,Prompt,chosen,rejected\na,b,0.50,False\n",),
    "huge.csv": (b"prompt\n" + b"a" * 3_000_000, "a million characters"),
    "a.parquet": (b"PAR1",),
    "a.xlsx": (b"PK", ".jsonl"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_what_cannot_be_read_names_its_cause(name, tmp_path):
    data, *named = BROKEN[name]
    (tmp_path / name).write_bytes(data)
    with tiny.refused(name, *named):
        read(tmp_path / name)


def test_dropped_and_cut_rows_are_counted_by_reason_in_one_line():
    texts = (
        ["fine"] * 2
        + [None] * 3
        + ["", " "] * 2
        + [float("nan"), float("inf")] * 3
        + [True]
        + ["x" * 50] * 7
        + ["\ud83d"] * 8
    )
    start = tiny.start_up("sft", [{"text": x} for x in texts], max_length=40)
    (line,) = (line for line in start.text.splitlines() if "--max_length" in line)
    assert len(start.rows) == 9 and tiny.numbers(line) >= {9, len(texts), 3, 4, 6, 7, 8}


@pytest.mark.parametrize("number", [4, 0, 2.5])
def test_numbers_are_text(number):
    assert tiny.first_row("sft", [{"prompt": "x=", "completion": number}]) == f"x=⟦{number}<eos>⟧"


EXCHANGE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    ("script", "row", "unused", "flags"),
    [
        ("reward_model", {"chosen": "b", "rejected": "c"}, {"question": "a"}, {}),
        ("sft", {"prompt": "a", "completion": "b"}, {"tools": [{"name": "f"}]}, {}),
        ("sft", {"messages": EXCHANGE}, {"label": False}, {}),
        ("sft", {"messages": EXCHANGE}, {"system": "a", "prompt": "b"}, {}),
        ("sft", {"asked_": "a", "said_": "c"}, {"input": "b"}, {"columns": ("prompt=asked_", "completion=said_")}),
        ("ppo", {"prompt": "a"}, {"bonus": 1}, {"reward_fn": None, "reward_model_path": tiny.model(labels=1)}),
    ],
)
def test_columns_that_are_not_used_are_named(script, row, unused, flags):
    clean, shown = (tiny.start_up(script, [x], **flags).text for x in (row, row | unused))
    assert all(shown.count(name) > clean.count(name) for name in unused)


def test_columns_that_are_used_are_not_named():
    assert "bonus" not in tiny.start_up("ppo", [{"prompt": "a", "bonus": 1}]).text  # the reward function gets it
    shown = tiny.start_up("sft", [{"asked": "a", "completion": "b", "spare": 1}], columns=("prompt=asked",)).text
    (line,) = (line for line in shown.splitlines() if "spare" in line)
    assert "asked" not in line and "completion" not in line


def test_columns_rename_nested_fields_before_the_hook_runs(tmp_path):
    (hook := tmp_path / "hook.py").write_text(
        "f = lambda row: row | {'prompt': row['x'] * 2} if row['x'] != 'b' else None"
    )
    path = tiny.write_rows(pairs(*({"Text": x} for x in "abc")))
    assert read(path, columns=("prompt=prompt.text",)) == ["a", "b", "c"]
    assert read(path, columns=("x=prompt.text",), preprocess=f"{hook}:f") == ["aa", "cc"]


def test_changed_rows_and_hooks_take_effect(tmp_path):
    path, hook = tmp_path / "rows.jsonl", tmp_path / "hook.py"
    for prompt, times in [("a", 1), ("b", 1), ("b", 2)]:
        hook.write_text(f"f = lambda row: row | {{'prompt': row['prompt'] * {times}}}")
        assert read(tiny.write_rows(pairs(prompt), path), preprocess=f"{hook}:f") == [prompt * times]


def test_several_tokenising_processes_keep_the_rows_in_order():
    start = tiny.start_up("sft", [{"text": str(i) if i % 10 else ""} for i in range(900)], dataset_num_proc=2)
    texts = [tiny.tokenizer().decode(list(row.ids)) for row in start.rows]
    assert texts == [f"{i}<eos>" for i in range(900) if i % 10]
    assert 90 in start.numbers


def test_evaluation_rows_come_from_a_source_a_split_or_are_held_out(tmp_path):
    tiny.write_rows(pairs(*map(str, range(30))), tmp_path / "train.jsonl")
    start = tiny.start_up("reward_model", dataset_name=str(tmp_path), eval_samples=99)
    assert 2 < len(evaluated(tmp_path)) == 30 - len(start.rows) < 8 and len(start.rows) in start.numbers
    assert len(evaluated(tmp_path, eval_samples=2)) == len(read(tmp_path, eval_samples=2)) == 2
    assert evaluated(tmp_path, eval_samples=2, seed=1) == evaluated(tmp_path, eval_samples=2, seed=2)
    (tmp_path / "validation.csv").write_text(table(pairs("v")))
    assert evaluated(tmp_path) == ["v"]
    assert evaluated(tmp_path, eval_dataset_name=tiny.write_rows(pairs("e"))) == ["e"]


@pytest.mark.parametrize(
    ("row", "columns", "named"),
    [
        ({"text": "a", "prompt": "b", "answer": "c"}, ("completion=anser",), ["answer", "completion", "--columns"]),
        ({"text": str([{"role": "user", "content": "a"}])}, (), ["--preprocess"]),
        ({"text": b"a"}, (), ["text"]),
    ],
)
def test_what_would_be_misread_is_not_trained_on(row, columns, named, tmp_path):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    with tiny.refused("a.parquet", *named):
        tiny.run("sft", dataset_name=str(tmp_path / "a.parquet"), columns=columns)


def test_dates_and_decimals_in_parquet_are_text(tmp_path):
    for cell, text in [(datetime.date(2024, 1, 5), "2024-01-05"), (decimal.Decimal("1.50"), "1.50")]:
        pq.write_table(pa.Table.from_pylist(pairs(cell)), tmp_path / "a.parquet")
        assert read(tmp_path / "a.parquet") == [text]


def test_a_missing_file_is_named(tmp_path):
    with tiny.refused("nowhere.jsonl"):
        read(tmp_path / "nowhere.jsonl")


def test_a_row_of_10_mb_is_dropped_before_it_is_tokenised(script, monkeypatch):
    lengths, encode = [], tokenizer.bare_ids

    def measured(words, text):
        lengths.append(len(text))
        return encode(words, text)

    monkeypatch.setattr(tokenizer, "bare_ids", measured)
    start = tiny.start_up(script, [tiny.ROWS[script][0] | {"prompt": "word " * 2_000_000}, *tiny.ROWS[script]])
    assert len(start.rows) == 8 and "million characters" in start.text and max(lengths) < 1000
