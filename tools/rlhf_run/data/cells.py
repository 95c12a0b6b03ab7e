"""A row's cells, as text or as a list of turns."""

import json
import math
import re
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from ..messages import explained, require

ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "model": "assistant", "chatbot": "assistant"}
ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
REASONING = {"reasoning_content", "reasoning", "thinking"}
TURN_FIELDS = {"role", "content", "from", "value", "weight", "name", "tool_calls", "tool_call_id", *REASONING}
CHAT_COLUMNS = {"tools", "chat_template_kwargs"}


class Layout(NamedTuple):
    """The columns that a script reads."""

    forms: list[tuple[str, ...]]  # a row needs all columns of one of these, and the first that it has wins
    optional: set[str]

    @property
    def columns(self) -> set[str]:
        return {*chain(*self.forms), *self.optional, *CHAT_COLUMNS}


class Cells(dict):
    """A row as the file has it."""

    form: tuple[str, ...]  # the first of the layout's forms for which it has all columns
    used: set[str]  # the columns that something reads
    notes: set[str]  # what the user should know about it. Each note is counted over the rows


def content(row: Cells, name: str) -> Any:
    """A cell as a string, or as a list of turns."""
    if isinstance(row[name], list) and row[name]:
        with explained(f"a list in {name} that is not made of turns", TypeError, AttributeError):
            turns = [{key: x for key, x in turn.items() if x not in (None, [])} for turn in row[name]]
        strange = set(chain(*turns)) - TURN_FIELDS
        row.notes.update(f"with {key!r} in a turn, which only the chat template sees" for key in strange)
        return [plain_turn(turn) for turn in turns]
    text = plain_text(row[name])
    require(text.strip(), f"empty {name}")
    is_chat = name == "messages" or re.match(r"""(?s)\[\s*\{[^}]*['"](role|from)['"]\s*:\s*['"]""", text)
    require(not is_chat, "a conversation written as one string (parse it with --preprocess)")
    if re.fullmatch(r"""(?s)\s*\[\s*(["'{]|null).*\]\s*""", text):
        row.notes.add(f"with a JSON list in {name}, which is read as text (parse turns with --preprocess)")
    return text


def plain_turn(turn: dict) -> dict:
    """A turn with a standard role, string content and parsed tool arguments. ShareGPT has `from` and `value`."""
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    text = turn.get("content", turn.get("value"))
    require(role in ROLES, f"the unknown role {role!r}")
    if calls := parsed(turn.pop("tool_calls", None)):
        turn["tool_calls"], text = calls, text or ""
    with explained("tool calls that are not a list of JSON objects", TypeError, AttributeError):
        for call in tool_calls([turn]):
            call["arguments"] = parsed(call.get("arguments", {}))
    return turn | {"role": ROLES[role], "content": plain_text(text)}


def plain_text(value: Any) -> str:
    """From a string, a number, or a list of parts like {"type": "text", "text": ...}."""
    if isinstance(value, list):
        for part in value:  # a record that merely has a `text` would lose its other fields
            keys = sorted(part) if isinstance(part, dict) else []
            is_text = keys == ["text"] or ("text" in keys and str(part.get("type")).endswith("text"))
            require(is_text, f"a list that is not made of text parts (it has {keys or type(part).__name__})")
        return "".join(plain_text(part["text"]) for part in value)
    is_number = type(value) in (int, float) and math.isfinite(value)
    require(is_number or isinstance(value, str), f"content that is not text but {type(value).__name__}")
    return str(value)


def tool_calls(turns: list[dict]) -> list[dict]:
    return [call.get("function", call) for turn in turns for call in turn.get("tool_calls", [])]


def parsed(value: Any) -> Any:
    """Tools and their arguments are often stored as strings of JSON."""
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def ready_ids(ids: Any, mask: Any) -> list[int]:
    require(isinstance(ids, list) and all(type(x) is int for x in ids), "input_ids that are not a list of integers")
    if mask is not None:
        require(isinstance(mask, list) and len(mask) == len(ids), "an attention_mask that does not fit its input_ids")
        ids = [token for token, is_real in zip(ids, mask) if is_real]
    require(ids, "no input_ids")
    return ids


def alike(prompt: Any, response: Any) -> tuple[Any, Any]:
    """Both as text, or both as conversations, in which a string is one turn."""
    if type(prompt) is type(response):
        return prompt, response
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}], response
    return prompt, [{"role": "assistant", "content": response}]
