"""The tokens that are trained are those that the tokenizer's file, the template and the row's own prompt give."""

import json
import shutil
from unittest import mock

import pytest
import tokenizers
import transformers

import templates
import tiny
from templates import template, turns

both_ways = pytest.mark.parametrize("is_plain", [True, False], ids=["python", "rlhf-run"])


def with_tokenizer_files(config, change_rules=lambda _: None):
    folder = shutil.copytree(tiny.model(), tiny.new_folder() / "model")
    settings, rules = (json.loads((folder / name).read_text()) for name in ("tokenizer_config.json", "tokenizer.json"))
    change_rules(rules)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | config))
    (folder / "tokenizer.json").write_text(json.dumps(rules))
    return str(folder)


@both_ways
def test_text_is_cut_as_the_tokenizers_file_says_and_saved_so(is_plain, seen):
    """GPT2Tokenizer builds a pre-tokenizer of its own, which lacks this file's rule."""

    def part_before_l(rules):
        rule = {"type": "Split", "pattern": {"String": "l"}, "behavior": "Isolated", "invert": False}
        rules["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [rule, rules["pre_tokenizer"]]}

    named = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<eos>", "unk_token": "<eos>"}
    folder = with_tokenizer_files(named, part_before_l)
    expected = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode("hello<eos>").ids
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("hello<eos>") != expected
    with tiny.as_scripts(is_plain):
        out = tiny.run("sft", [{"text": "hello"}], model_name_or_path=folder)
    assert list(seen.data[0].rows[0].ids) == expected
    assert transformers.AutoTokenizer.from_pretrained(out.folder).encode("hello<eos>") == expected


def test_a_tokenizer_saved_to_split_special_tokens_still_ends_a_text_in_eos():
    folder = with_tokenizer_files({"split_special_tokens": True})
    (row,) = tiny.start_up("sft", [{"text": "ab"}], model_name_or_path=folder).rows
    assert list(row.ids) == [*tiny.tokenizer().encode("ab"), tiny.tokenizer().eos_token_id]


@both_ways
@pytest.mark.parametrize("script", tiny.RL)
def test_a_prompt_that_is_a_chat_wins_over_a_leftover_column_of_messages(script, is_plain, seen):
    row = {"prompt": turns("Why?", system="Be brief."), "messages": turns("Why?", "So.")}
    with tiny.as_scripts(is_plain):
        tiny.run(script, [row], model_name_or_path=tiny.model(kind="chat"), **tiny.length(script, 1))
    assert tiny.tokenizer("chat").decode(list(seen.data[0].rows[0].ids)).startswith("<s>system\nBe brief.")


def test_a_string_beside_messages_loses_and_is_named():
    row = {"prompt": "A summary", "messages": turns("Why?", "So.")}
    start = tiny.start_up("grpo", [row], model_name_or_path=tiny.model(kind="chat"))
    assert start.rows[0].prompt == turns("Why?") and "column prompt" in start.text


def test_an_earlier_turn_without_the_empty_thought_that_sampling_gives_is_only_context():
    habit = template("{{ '<think></think>' if loop.last }}{{ m.content }}<end>")  # as in Qwen3
    with mock.patch.dict(templates.HABITS, {"empty last thought": habit}):
        flags = {"model_name_or_path": templates.model("empty last thought")}
    rows = [{"messages": turns("3+4?", "7", "Doubled?", "14")}] * 3
    assert tiny.first_row("sft", rows, **flags).partition("⟦")[2] == "<think></think>14<end>⟧"
    assert "3 with earlier responses that are only context" in tiny.start_up("sft", rows, **flags).text
    with tiny.as_scripts(), tiny.refused("rewritten"):
        tiny.run("sft", rows, **flags)


@both_ways
def test_a_run_that_would_lose_most_of_its_rows_stops_and_names_the_cause(script, is_plain):
    rows = tiny.ROWS[script][:2] + [tiny.ROWS[script][0] | {"prompt": "x" * 200}] * 7
    with tiny.as_scripts(is_plain), tiny.refused(2, 7, 9, 122 if script in tiny.RL else 128):
        tiny.run(script, rows)


def test_rows_that_the_users_own_limit_or_hook_drops_do_not_stop_the_run(script, tmp_path):
    rows = tiny.ROWS[script][:2] + [tiny.ROWS[script][0] | {"prompt": "x" * 200}] * 7
    (tmp_path / "hook.py").write_text("f = lambda row: row if len(row['prompt']) < 99 else None")
    limit = {"max_prompt_length" if script in tiny.RL else "max_length": 99}
    for flags in (limit, {"preprocess": f"{tmp_path}/hook.py:f"}):
        assert tiny.run(script, rows, **flags).weights
