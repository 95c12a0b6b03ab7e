"""No prompt that is held out is trained on, and the user is told where that cannot be kept up."""

import hashlib
import re

import pytest

import tiny
from templates import turns

CHAT = {"model_name_or_path": tiny.model(kind="chat")}


def rows_of(script, rooms):
    """A row for each number, which only its prompt holds. Rows of one prompt differ in their responses."""
    rows = []
    for i, room in enumerate(rooms):
        response = " yes" + "s" * (i % 7)
        own = {"chosen": response, "rejected": " no"} if script in tiny.PAIRS else {"completion": response}
        rows.append({"prompt": f"Is room {room} free?"} | own)
    return rows


def split(script, rows=None, **flags):
    """The numbers in the rows that are trained on and in those that are held out, and what was printed."""
    start = tiny.start_up(script, rows, **{"eval_samples": 99} | flags)

    def room(row):
        ids = row.texts[0].ids if script in tiny.PAIRS else row.ids
        return int(re.search(r"\d+", tiny.tokenizer().decode(list(ids)))[0])

    return [*map(room, start.rows)], [*map(room, start.held_out)], start.text


def lowest_tenth(rooms):
    """In the order of their digests."""
    digests = {room: hashlib.sha256(f"'Is room {room} free?'".encode()).digest() for room in rooms}
    order = sorted(digests, key=digests.get)
    return [room for room in order if int.from_bytes(digests[room]) < 2**256 / 10] or order[:1]


@pytest.mark.parametrize("most", [99, 2])
def test_the_lowest_tenth_of_all_digests_is_held_out_and_the_lowest_are_evaluated(script, most):
    trained, held_out, text = split(script, rows_of(script, range(90)), eval_samples=most, seed=7)
    lowest = lowest_tenth(range(90))
    assert held_out == sorted(lowest[:most]) and trained == [room for room in range(90) if room not in lowest]
    (line,) = (line for line in text.splitlines() if "--eval_samples 0" in line)
    assert len(lowest) > 2 and len(lowest) in tiny.numbers(line)


def test_a_measurement_with_more_samples_and_another_length_limit_sees_no_trained_prompt(script):
    rows = [row | {"prompt": row["prompt"] + " " * (i % 9)} for i, row in enumerate(rows_of(script, range(300)))]
    limit = {"max_prompt_length": 20} if script in tiny.RL else {"max_length": 30}
    trained, _, _ = split(script, rows, eval_samples=3)
    _, measured, _ = split(script, rows, eval_samples=1000, **limit)
    assert len(measured) > 3 and not set(trained) & set(measured)


def test_where_no_prompt_is_in_the_lowest_tenth_the_lowest_is_held_out(script):
    rooms = [room for room in range(12) if room not in lowest_tenth(range(90))]
    assert split(script, rows_of(script, rooms))[1] == lowest_tenth(rooms)


def test_the_rows_of_a_repeated_prompt_are_held_out_together(script):
    trained, held_out, _ = split(script, rows_of(script, [*range(20)] * 3))
    assert held_out == sorted(lowest_tenth(range(20))) * 3 and len(trained) + len(held_out) == 60
    assert not set(trained) & set(held_out)


def test_a_prompt_with_more_rows_than_are_evaluated_is_still_not_trained_on(script):
    trained, held_out, _ = split(script, rows_of(script, [*range(12)] * 5), eval_samples=2)
    assert (len(trained), len(held_out)) == (60 - 5 * len(lowest_tenth(range(12))), 2) and not set(trained) & set(
        held_out
    )


@pytest.mark.parametrize("script", tiny.PAIRS)
def test_pairs_with_the_prompt_inside_their_conversations_are_held_out_together(script):
    sides = [(f"Is room {room} free?", no) for room in range(10) for no in ("No.", "Go.", "Eh?")]
    rows = [{"chosen": turns(question, "Yes."), "rejected": turns(question, no)} for question, no in sides]
    trained, held_out, _ = split(script, rows, **CHAT)
    assert held_out and len(trained) + len(held_out) == 30 and not set(trained) & set(held_out)


@pytest.mark.parametrize("script", tiny.PAIRS)
@pytest.mark.parametrize("mark", "?。？！।؟۔")
def test_pairs_with_the_prompt_inside_their_texts_are_held_out_together_in_any_writing_system(script, mark):
    starts = [f"Is room {room} free{mark}{word} " for room in range(10) for word in ("well", "hm", "so")]
    trained, held_out, _ = split(script, [{"chosen": x + "yes", "rejected": x + "no"} for x in starts])
    assert held_out and len(trained) + len(held_out) == 30 and not set(trained) & set(held_out)


def test_a_conversation_is_held_out_with_those_that_continue_it():
    exchanges = [(f"Is room {room} free?", "Yes.", "Sure?", "Quite.") for room in range(20)]
    rows = [{"messages": turns(*texts[:length])} for texts in exchanges for length in (2, 4)]
    trained, held_out, _ = split("sft", rows, **CHAT)
    assert sorted(held_out) == sorted(lowest_tenth(range(20)) * 2) and not set(trained) & set(held_out)


def test_with_one_prompt_all_rows_are_trained_on_and_the_output_says_so(script):
    rooms = [1] * 20
    trained, held_out, text = split(script, rows_of(script, rooms))
    assert trained == rooms and not held_out and "--eval_dataset_name" in text


@pytest.mark.parametrize("script", tiny.PAIRS)
def test_a_run_trains_if_the_pairs_of_only_one_prompt_fit(script):
    rows = rows_of(script, [1] * 12 + ["2" * 200])
    assert [row["step"] for row in tiny.run(script, rows, eval_samples=99).metrics] == [1, 2, 3]


def test_how_many_rows_a_prompt_has_does_not_decide_whether_it_is_held_out(script):
    for often in range(3):
        assert {*split(script, rows_of(script, [often] * 38 + [0, 1, 2]))[1]} == {*lowest_tenth(range(3))}


@pytest.mark.parametrize(("name", "expected"), [(None, [50, 51]), ("validation", [*range(13), 50, 51])])
def test_training_prompts_leave_the_validation_split_unless_it_is_asked_for(script, name, expected, tmp_path):
    tiny.write_rows(rows_of(script, range(20)), tmp_path / "train.jsonl")
    tiny.write_rows(rows_of(script, [*range(13), 50, 51]), tmp_path / "validation.jsonl")
    trained, held_out, text = split(script, dataset_name=str(tmp_path), dataset_eval_split=name)
    assert trained == [*range(20)] and held_out == expected and 13 in tiny.numbers(text)


def test_every_seed_evaluates_on_the_same_rows_of_a_separate_file(script):
    rows = [tiny.ROWS[script][0] | {"prompt": f"room {i}"} for i in range(20)]
    flags = {"eval_dataset_name": tiny.write_rows(rows), "eval_samples": 3}
    first, second = (tiny.start_up(script, seed=seed, **flags).held_out for seed in (0, 1))
    assert len(first) == 3 and first == second
