"""A prompt's text alone decides whether it is held out: not its place, its form, the script or the tokenizer."""

import random
import re

import pytest
import yaml

import tiny
from templates import turns


def texts(script, rows, kind="chat"):
    return [tiny.tokenizer(kind).decode(list(row.texts[0].ids if script in tiny.PAIRS else row.ids)) for row in rows]


def split(script, rows=None, kind="chat", **flags):
    """The rooms that are trained on, and those that are held out. No room is in both."""
    model = tiny.model(kind=kind, max_position_embeddings=512)
    start = tiny.start_up(script, rows, model_name_or_path=model, **{"eval_samples": 99} | flags)
    trained, held_out = (
        {int(re.search(r"room (\d+)", text)[1]) for text in texts(script, part, kind)}
        for part in (start.rows, start.held_out)
    )
    assert not trained & held_out
    return trained, held_out


def question(room):
    return f"Is room {room} free?"


def row(script, prompt, response=" Yes."):
    if script in tiny.PAIRS:
        return {"prompt": prompt, "chosen": response, "rejected": " No."}
    return {"prompt": prompt, "completion": response} if script == "sft" else {"prompt": prompt}


def chat_row(script, prompt):
    """SFT and the pairs get the prompt inside their conversations."""
    yes, no = ([*prompt, {"role": "assistant", "content": text}] for text in ("Yes.", "No."))
    if script in tiny.PAIRS:
        return {"chosen": yes, "rejected": no}
    return {"messages": yes} if script == "sft" else {"prompt": prompt}


def shuffled(rooms, seed):
    return random.Random(seed).sample(rooms, len(rooms))


def test_adding_dropping_or_reordering_rows_moves_no_other_prompt(script):
    def held_out(rooms):
        return split(script, [row(script, question(room)) for room in rooms])[1]

    rooms = [*range(105)]
    first = held_out(rooms)
    assert 3 < len(first) <= 15 and held_out(shuffled(rooms, 0)) == first
    assert held_out([500, *rooms]) - {500} == first and held_out(rooms[50:]) == first - {*rooms[:50]}


def test_a_tenth_of_the_distinct_prompts_is_held_out_and_eval_samples_takes_the_first_of_them(script):
    rooms = [*range(100)]
    few = split(script, [row(script, question(room)) for room in rooms], eval_samples=2)[1]
    rows = [row(script, question(room), " Yes" + "!" * i) for room in rooms for i in range(1 + room % 4)]
    trained, held_out = split(script, rows)
    assert 3 < len(held_out) == 100 - len(trained) <= 15 and len(few) == 2 and few < held_out


def test_every_script_and_tokenizer_holds_out_the_same_prompts_as_strings_and_as_chats():
    found = {}
    for seed, (script, kind) in enumerate(zip(tiny.SCRIPTS, ["bytes", "chat", "bos", "encoder", "pad_ends_turns"])):
        rooms = shuffled([*range(40)] * (1 + seed % 2), seed)
        found[script, "strings"] = split(script, [row(script, question(room)) for room in rooms], kind)[1]
        found[script, "chats"] = split(script, [chat_row(script, turns(question(room))) for room in rooms])[1]
    assert 1 < len(found["sft", "strings"]) < 9 and found == dict.fromkeys(found, found["sft", "strings"])


def test_the_stages_of_the_tiny_recipe_hold_out_the_same_prompts():
    found, model = {}, tiny.model(kind="chat", max_position_embeddings=512)
    for script in ("sft", "reward_model", "ppo"):
        file = yaml.safe_load((tiny.ROOT / f"recipes/tiny/{script}.yaml").read_text())["dataset_name"]
        start = tiny.start_up(script, model_name_or_path=model, dataset_name=str(tiny.ROOT / file), eval_samples=128)
        found[script] = {text.partition("Agent:")[0] for text in texts(script, start.held_out)}
    assert found["sft"] == found["reward_model"] == found["ppo"] != set()


def test_a_chat_is_held_out_by_its_first_user_turn_in_every_script():
    found = {}
    for script in tiny.SCRIPTS:
        chats = [
            turns(question(room), *later) for room in range(40) for later in [(), ("Yes.", "Sure?"), ("No.", "Why?")]
        ]
        found[script] = split(script, [chat_row(script, chat) for chat in chats])[1]
    assert 1 < len(found["sft"]) < 9 and found == dict.fromkeys(found, found["sft"])


@pytest.mark.parametrize("others", [[], [turns(question(40))]], ids=["all chats", "nearly all chats"])
def test_the_whole_prompt_counts_where_the_chats_open_with_one_worked_example(others):
    chats = [turns("Is the hall free?", "No.", question(room)) for room in range(40)] + others
    found = {script: split(script, [chat_row(script, chat) for chat in chats])[1] for script in tiny.SCRIPTS}
    assert 1 < len(found["sft"]) < 9 and found == dict.fromkeys(found, found["sft"])


def greeted(rooms):
    opening = [{"role": "system", "content": "Be kind."}, {"role": "assistant", "content": "How can I help?"}]
    return [chat_row("sft", opening + turns(question(room))) for room in rooms]


def test_chats_that_open_with_the_assistants_greeting_are_as_many_prompts():
    trained, held_out = split("sft", greeted(range(40)))
    assert 1 < len(held_out) == 40 - len(trained) < 9


def test_a_validation_split_loses_no_chat_to_a_shared_greeting(tmp_path):
    tiny.write_rows(greeted(range(20)), tmp_path / "train.jsonl")
    tiny.write_rows(greeted([19, 50, 51]), tmp_path / "validation.jsonl")
    assert split("sft", dataset_name=str(tmp_path)) == ({*range(20)}, {50, 51})


FRAMES = {
    "a bare question": "Is room {} free?",
    "under an instruction": "Answer the guest.\nIs room {} free?\n",
    "a transcript": "\n\nHuman: Is room {} free?\n\nAssistant:",
}
ANSWERS = [
    (" Of course. Come in.", " Of course. Go away."),
    (" Of course. Let me look. It is.", " Of course. Let me look. Maybe."),
    (" Well, no. Sorry.", " Well, no. Leave."),
    (" Yes.", " Never."),
]


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("script", tiny.PAIRS)
def test_the_pairs_of_a_question_stay_together_where_their_responses_open_alike(script, frame):
    asked = [FRAMES[frame].format(room) for room in range(40)]
    trained, held_out = split(script, [{"chosen": x + a, "rejected": x + b} for x in asked for a, b in ANSWERS])
    assert held_out and len(trained) >= 30


@pytest.mark.parametrize("script", tiny.PAIRS)
def test_an_instruction_that_opens_many_pairs_is_not_taken_for_their_prompt(script):
    asked = [f"Answer in style {room % 12}: is room {room} free?" for room in range(240)]
    _, held_out = split(script, [{"chosen": x + " Yes.", "rejected": x + " No."} for x in asked])
    assert 12 < len(held_out) < 36 and len({room % 12 for room in held_out}) > 6
