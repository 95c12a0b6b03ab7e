"""Conversations. A response is trained and scored as it would be sampled: after its prompt, up to its stop token."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from typing import Any

from ..messages import InputError, explained, require
from ..pretrained import is_encoder
from ..values import common_length, digest
from .cells import CHAT_COLUMNS, REASONING, parsed, tool_calls
from .tokenizer import MARK, Tokenizer, render, text_ids, tokenize

TAG = re.compile(r"(?i)</?\w+>|[/\[]\w*think")  # what templates look for inside a turn
BLANK = "\ue001"  # it marks the place of a turn's text


def by_shape(work: Callable, tokenizer: Tokenizer, turns: list[dict], row: dict, *options: Any) -> list[str]:
    """The pieces of text that `work` makes of a chat. That takes many renders, so plain chats share the work.

    It is done once on a chat of the same roles with blanks for texts. That result holds for each chat whose texts the
    template only copies into those blanks, which one render shows.
    """
    texts = [turn["content"] for turn in turns]
    has_marks = any(TAG.search(x) or tokenizer.control_tokens.search(x) or not x or x != x.strip() for x in texts)
    if not has_marks and all(len(turn) == 2 for turn in turns) and not row.keys() & CHAT_COLUMNS:
        with suppress(InputError):  # the chat itself then gets the message that is its own
            forms = with_blanks(work, tokenizer, tuple(turn["role"] for turn in turns), *options)
            filled = ["".join(texts[int(x)] if i % 2 else x for i, x in enumerate(form)) for form in forms]
            if filled and filled[0] == render(tokenizer, turns, row, ask=turns[-1]["role"] != "assistant"):
                return filled[1:]
    return work(tokenizer, turns, row, *options)


@lru_cache(maxsize=256)
def with_blanks(work: Callable, tokenizer: Tokenizer, roles: tuple[str, ...], *options: Any) -> list[list[str]]:
    """The whole chat and then each piece, split at its blanks. Every second part is the number of a turn."""
    turns = [{"role": role, "content": f"{BLANK}{i}{BLANK}"} for i, role in enumerate(roles)]
    pieces, whole = work(tokenizer, turns, {}, *options), render(tokenizer, turns, {}, ask=roles[-1] != "assistant")
    has_response = roles[-1] == "assistant" and len(roles) > 1
    if has_response and not whole.startswith(render(tokenizer, turns[:-1], {}, ask=True)):
        return []  # where the generation prompt ends would depend on the response's text
    return [text.split(BLANK) for text in (whole, *pieces)]


def check_turns(tokenizer: Tokenizer, turns: list[dict], row: dict) -> list[str]:
    """Text must stay text, and none may be lost. Templates skip what they do not know, so mark each part and look."""
    control = tokenizer.control_tokens.search(json.dumps([turns, row.get("tools")], ensure_ascii=False, default=str))
    require(not control, f"the control token {control and control[0]} inside a turn")
    marks = [f"{MARK}{i}." if turn["content"] else "" for i, turn in enumerate(turns)]
    marked = [deepcopy(turn) | {"content": turn["content"] + mark} for turn, mark in zip(turns, marks)]
    with explained("tools or calls that have no name", TypeError, AttributeError, KeyError):
        names = [str(tool.get("function", tool)["name"]) for tool in parsed(row.get("tools")) or []]
        for i, call in enumerate(tool_calls(marked)):
            call["name"] = digest([i, call["name"]])
            names.append(call["name"])
    text = prompt = render(tokenizer, marked, row)
    if len(turns) > 1 and turns[-1]["role"] == "assistant":  # split_last_turn sees to the response's own text
        prompt = render(tokenizer, marked[:-1], row, ask=True) + marks[-1]
    skipped = sorted({turn["role"] for turn, mark in zip(turns, marks) if mark not in prompt})
    require(not skipped, f"the chat template skips the text of a turn of {skipped}")
    require(all(name in text for name in names), "the chat template skips tools or their calls")
    require(all(has_text(text, turns[-1].get(x, "")) for x in REASONING), "the chat template skips a reasoning field")
    return []  # it has no pieces for `by_shape`


def split_last_turn(tokenizer: Tokenizer, turns: list[dict], row: dict, stops: Sequence[str] = ()) -> tuple[str, str]:
    """A conversation as a prompt, and its last turn as the response to that."""
    require(len(turns) > 1 and turns[-1]["role"] == "assistant", "no assistant turn at the end, after another turn")
    marked, answer = [*turns[:-2], turns[-2] | {"content": turns[-2]["content"] + MARK}], turns[-1]
    asked = render(tokenizer, marked, row, ask=True).split(MARK)[-1]
    answered = render(tokenizer, [*marked, answer], row).split(MARK)[-1]
    # Both begin with the turn's header. The generation prompt may go on with a prefill, such as <think>.
    pieces = [re.findall("(?s)<[^<>]+>|.", text) for text in (asked, answered)]  # whole tags, or characters
    header = "".join(pieces[0][: common_length(*pieces)])
    prefill, response = asked.removeprefix(header).strip(), answered.removeprefix(header)
    require(not prefill or prefill not in response, "reasoning that the prompt rules out (see chat_template_kwargs)")
    is_doubled = (asked + response).count("</think>") > answer["content"].count("</think>") > 0
    require(not is_doubled, "reasoning in the content, which this chat template wants in reasoning_content")
    if not has_text(asked + response, answer["content"]):  # the template cut the reasoning out
        require("tool_calls" not in answer, "the chat template skips the text beside a tool call")
        response = answer["content"].lstrip().removeprefix(prefill).lstrip()
    response = ended(response.removesuffix(tokenizer.after_turn), tokenizer.end_of_turn, *stops)
    return render(tokenizer, turns[:-1], row, ask=True), response


def has_text(text: str, part: Any) -> bool:
    return "".join(str(part).split()) in "".join(text.split())


def ended(text: str, *stops: str) -> str:
    return text.rstrip() if text.rstrip().endswith(stops) else text + stops[0]


@lru_cache(maxsize=1)
def end_of_call(tokenizer: Tokenizer) -> str:
    """Some templates close a tool call with another stop token than text."""
    call = {"type": "function", "id": "a" * 9, "function": {"name": MARK, "arguments": {}}}
    turns: list[dict] = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    tail = ""
    with suppress(InputError):
        tail = render(tokenizer, turns, {}).split(MARK)[-1].removesuffix(tokenizer.after_turn).rstrip()
    return next(filter(tail.endswith, tokenizer.control_tokens.findall(tail)), tokenizer.end_of_turn)


def turn_markers(tokenizer: Tokenizer) -> set[str]:
    """The tokens that open or end a turn. But gpt-oss writes the opening ones inside a response too."""
    turns, find = [{"role": role, "content": "a"} for role in ("user", "assistant")], tokenizer.control_tokens.findall
    asked, answered = render(tokenizer, turns[:1], {}, ask=True), render(tokenizer, turns, {})
    has_parts = len(find(answered.removesuffix(tokenizer.after_turn))) > len(find(asked)) + 1
    return {tokenizer.hf.eos_token, tokenizer.end_of_turn, *([] if has_parts else find(answered))}


def scored_ids(tokenizer: Tokenizer, whole: Any, row: dict, config: Any) -> list[int]:
    """A text or a conversation, as reward_model.py trains on it, and as ppo.py and grpo.py score it."""
    eos = tokenizer.hf.eos_token or ""
    if isinstance(whole, str):
        prompt, response = "", ended(whole, eos)
    else:
        stops = (end_of_call(tokenizer),) if "tool_calls" in whole[-1] else ()
        prompt, response = by_shape(split_last_turn, tokenizer, whole, row, stops)
    if is_encoder(config):  # the tokenizer frames the text itself, as in [CLS] text [SEP]
        return tokenizer.hf.encode((prompt + response).removeprefix(tokenizer.hf.bos_token or "").removesuffix(eos))
    if isinstance(whole, str):
        return text_ids(tokenizer, response)
    return tokenize(tokenizer, prompt) + tokenize(tokenizer, response, after=prompt)
