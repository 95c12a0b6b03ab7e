"""A start renders a plain chat once, a resume tokenises nothing, and neither changes a token."""

import json
import pickle
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import transformers

import templates
import tiny
from resuming import extendable, resume
from rlhf_run.data import chats, rows
from templates import turns


@pytest.fixture
def encoded():
    with mock.patch.object(rows, "encode_or_drop", side_effect=rows.encode_or_drop) as spy:
        yield spy


def test_a_resume_tokenises_no_row_again_also_after_its_folder_has_moved(script, encoded):
    folder = tiny.run(script, **extendable(script, eval_samples=2)).folder
    assert encoded.call_count == 8
    moved = folder.rename(folder.with_name("moved"))
    assert len(resume(script, moved, micro_batch_tokens=64, **tiny.length(script, 3)).metrics) == 3
    assert encoded.call_count == 8


def change_the_file(folder):
    tiny.write_rows([{"text": "another text"}], folder / "rows.jsonl")


def change_what_the_hook_imports(folder):
    (folder / "ending.txt").write_text("?")


def change_the_tokenizer(folder):
    rules = json.loads((folder / "model/tokenizer.json").read_text())
    rules["model"]["merges"] = []
    (folder / "model/tokenizer.json").write_text(json.dumps(rules))


def change_a_flag(_):
    return {"max_length": 3}


@pytest.mark.parametrize("change", [change_the_file, change_what_the_hook_imports, change_the_tokenizer, change_a_flag])
def test_kept_tokens_are_never_stale(change, tmp_path):
    shutil.copytree(tiny.model(), tmp_path / "model")
    (tmp_path / "ending.txt").write_text("!")
    (tmp_path / "hook.py").write_text(f"f = lambda row: {{'text': row['text'] + open('{tmp_path}/ending.txt').read()}}")
    flags = {"model_name_or_path": str(tmp_path / "model"), "preprocess": f"{tmp_path}/hook.py:f"}
    flags["dataset_name"] = tiny.write_rows([{"text": "hello there"}], tmp_path / "rows.jsonl")
    before = tiny.start_up("sft", output_dir=str(tmp_path / "out"), **flags).rows
    assert (tmp_path / "out/.tokens.pickle").exists()
    flags |= change(tmp_path) or {}
    after = tiny.start_up("sft", output_dir=str(tmp_path / "out"), **flags).rows
    assert before != after == tiny.start_up("sft", **flags).rows


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda _: pickle.dumps(Trap())], ids=["cut", "code"])
def test_a_damaged_file_of_tokens_is_made_anew_and_runs_no_code(damage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = tiny.start_up("dpo", output_dir="out").rows
    Path("out/.tokens.pickle").write_bytes(damage(Path("out/.tokens.pickle").read_bytes()))
    assert tiny.start_up("dpo", output_dir="out").rows == first and not Path("sprung").exists()


def test_several_processes_give_the_rows_and_counts_of_one(script, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK", 2)
    data = [*tiny.ROWS[script], {"prompt": ""}] * 9
    one, two = (tiny.start_up(script, data, dataset_num_proc=n) for n in (1, 2))
    assert one.rows == two.rows and len(one.rows) == 72 and {72, 81, 9} <= two.numbers


def random_chats(script, count):
    rng, words = random.Random(0), ["hello", "lo", "a b", " ", "\n", '"q"', "<t>", "</t>", "/no_think", "é", "(quick)"]
    for _ in range(count):
        texts = ["".join(rng.choices(words, k=rng.randint(1, 2))) for _ in range(rng.choice([2, 4, 6]))]
        chat = turns(*texts, system=rng.choice([None, "Be brief."]))
        other = [*chat[:-1], {"role": "assistant", "content": "no"}]
        yield {"chosen": chat, "rejected": other} if script in tiny.PAIRS else {"messages": chat}


@pytest.mark.parametrize("habit", sorted(templates.HABITS))
@pytest.mark.parametrize("script", ["sft", "dpo", "grpo"])
def test_chats_that_share_their_checks_get_the_tokens_of_those_checked_alone(script, habit):
    def read():
        try:
            return tiny.start_up(script, [*random_chats(script, 60)], model_name_or_path=templates.model(habit)).rows
        except tiny.rlhf_run.InputError as error:
            return str(error).partition("kept")[2]

    shared = read()
    with mock.patch.object(chats, "with_blanks", return_value=[]):
        assert read() == shared


@pytest.mark.parametrize("script", ["sft", "ppo"])
def test_a_plain_chat_is_rendered_once(script):
    kind, data = transformers.PreTrainedTokenizerBase, [{"messages": turns(f"Q{i}", "A", "B", "C")} for i in range(100)]
    with mock.patch.object(kind, "apply_chat_template", autospec=True, side_effect=kind.apply_chat_template) as render:
        tiny.start_up(script, data, model_name_or_path=tiny.model(kind="chat"))
    assert 100 <= render.call_count < 120
