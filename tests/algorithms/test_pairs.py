"""How the reward model and DPO read a pair, and which pairs they hold out."""

import hashlib
import random

import pytest
from probes import each

import tiny
from templates import turns

pytestmark = each(*tiny.PAIRS)


def texts(rows):
    return [[tiny.tokenizer().decode(list(text.ids)) for text in row.texts] for row in rows]


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_beside_the_responses_inside_them_or_both_is_used_once(script, chat):
    prompt, yes, no = "Q: ok?", " yes", " no"
    if chat:
        prompt, yes, no = turns(prompt), turns(prompt, yes)[1:], turns(prompt, no)[1:]
    inside = {"chosen": prompt + yes, "rejected": prompt + no}
    rows = [{"prompt": prompt, "chosen": yes, "rejected": no}, inside, inside | {"prompt": prompt}]
    rows += [inside | {"prompt": "Q: ok?"}, rows[0] | {"prompt": "Q: ok?"}]
    rows.append({"prompt": prompt, "chosen": " yes", "rejected": " no"})
    text = "<s>user\nQ: ok?<end>\n<s>assistant\n{}<end>" if chat else "Q: ok?{}<eos>"
    kept = tiny.start_up(script, rows, model_name_or_path=tiny.model(kind="chat")).rows
    assert texts(kept) == [[text.format(" yes"), text.format(" no")]] * 6


def test_a_prompt_that_only_one_response_repeats_stays_in_that_response(script):
    start = tiny.start_up(script, [{"prompt": "Hi", "chosen": "Hi there", "rejected": "Go away"}])
    assert "Hi⟦Hi there<eos>⟧ over ⟦Go away<eos>⟧" in start.text


def test_conversations_that_differ_before_their_last_turn_suit_only_the_reward_model(script):
    rows = [{"chosen": turns(question, "b"), "rejected": turns("a", "c")} for question in ("a", "other")]
    assert len(tiny.start_up(script, rows).rows) == {"reward_model": 2, "dpo": 1}[script]


def test_long_and_equal_pairs_are_dropped_and_counted(script):
    good = {"prompt": "a", "chosen": "bcd", "rejected": "e"}
    rows = [good | {"rejected": "four"}] * 6 + [good | {"chosen": "four"}] * 7 + [good | {"rejected": "bcd"}] * 17
    start = tiny.start_up(script, [*rows, good], max_length=5)
    assert texts(start.rows) == [["abcd<eos>", "ae<eos>"]] and start.numbers >= {13, 17}


@pytest.mark.parametrize("form", ["beside", "inside", "conversation"])
def test_no_held_out_prompt_is_trained_on(script, form):
    """Each prompt has three pairs, whose responses may begin alike by chance."""
    rng, rows = random.Random(0), []
    for i in range(120):
        prompt = f"Question {i % 40}:"
        sides = {side: " " + "".join(rng.choices("ab", k=3)) + side[0] for side in ("chosen", "rejected")}
        forms = {"beside": sides | {"prompt": prompt}, "inside": {side: prompt + x for side, x in sides.items()}}
        forms["conversation"] = {side: turns(prompt, x, system="s") for side, x in sides.items()}
        rows.append(forms[form])
    start = tiny.start_up(script, rows, eval_samples=999)
    trained, held_out = (
        {chosen.split("Question")[1].split(":")[0] for chosen, _ in texts(part)}
        for part in (start.rows, start.held_out)
    )
    digests = {f" {i}": hashlib.sha256(ascii(f"Question {i}:").encode()).hexdigest() for i in range(40)}
    if form != "conversation":  # a chat's digest covers its system turn too
        assert held_out == {name for name, x in digests.items() if int(x, 16) < 2**256 / 10}
    assert held_out and trained == digests.keys() - held_out and len(start.held_out) == 3 * len(held_out)


def test_evaluation_pairs_whose_prompt_is_trained_on_are_counted(script):
    rows = [{"prompt": prompt, "chosen": " x", "rejected": " y"} for prompt in ["why?"] * 13 + ["new"] * 2]
    assert 13 in tiny.start_up(script, eval_dataset_name=tiny.write_rows(rows), eval_samples=99).numbers


def test_repeating_the_pairs_of_each_prompt_leaves_the_standard_error_as_it_is(script):
    own = {"ref_model_path": tiny.model(seed=1)} if script == "dpo" else {"model_name_or_path": tiny.model(labels=1)}
    rows = [{"prompt": text, "chosen": text[-1], "rejected": " x"} for text in tiny.TEXTS]
    flags = {"max_steps": 0, "dataset_eval_split": "train", "eval_samples": 99} | own
    (once,), (thrice,) = (tiny.run(script, rows * copies, **flags).metrics for copies in (1, 3))
    p = once["eval/accuracy"]
    assert 0 < p < 1
    assert [once["eval/accuracy_stderr"], thrice["eval/accuracy_stderr"]] == pytest.approx(
        [(p * (1 - p) / 8) ** 0.5] * 2
    )
