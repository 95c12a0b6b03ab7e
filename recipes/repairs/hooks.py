"""Row hooks for data that the scripts drop rather than guess at. Copy the file, and edit its constants to fit.

    rlhf-run sft.py ... --preprocess recipes/repairs/hooks.py:map_roles

To make two repairs, add a function such as `lambda row: map_roles(parse_strings(row))`.
"""

import ast
import json
import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import transformers

CONVERSATIONS = ("messages", "prompt", "completion", "chosen", "rejected")
ROLES = {"bot": "assistant", "function_call": "assistant", "function": "tool", "observation": "tool"}
CONTROL_TOKENS = re.compile(r"<\|\w+\|>|</?s>|<(bos|eos|start_of_turn|end_of_turn)>")


def each_turn(row: dict, repair: Callable[[dict], dict]) -> dict:
    """ShareGPT's `from` and `value` are renamed first, so that a repair always finds `role` and `content`."""
    names = {"from": "role", "value": "content"}
    cells = {name: row[name] for name in CONVERSATIONS if isinstance(row.get(name), list)}
    for name, turns in cells.items():
        row = row | {name: [repair({names.get(key, key): x for key, x in turn.items()} | turn) for turn in turns]}
    return row


def map_roles(row: dict) -> dict:
    return each_turn(row, lambda turn: turn | {"role": ROLES.get(turn["role"], turn["role"])})


def binary_weights(row: dict) -> dict:
    """A turn is trained in full, unless its weight is 0."""
    return each_turn(row, lambda turn: turn | {"weight": int(turn.get("weight") != 0)})


def remove_control_tokens(row: dict) -> dict:
    return each_turn(row, lambda turn: turn | {"content": CONTROL_TOKENS.sub("", turn.get("content") or "")})


def fold_reasoning(row: dict) -> dict:
    """For a chat template that has no place for a reasoning field."""

    def fold(turn: dict) -> dict:
        thought = "".join(turn.pop(field, None) or "" for field in ("reasoning_content", "reasoning", "thinking"))
        return turn | {"content": f"<think>{thought}</think>{turn.get('content') or ''}"} if thought else turn

    return each_turn(row, fold)


def fold_calls(row: dict) -> dict:
    """For a chat template that skips tool calls, or the words beside them. Each call becomes a line of JSON."""

    def fold(turn: dict) -> dict:
        calls = [json.dumps(call.get("function", call)) for call in turn.pop("tool_calls", None) or []]
        return turn | {"content": "\n".join(filter(None, [turn.get("content"), *calls]))} if calls else turn

    return each_turn(row, fold)


def parse_strings(row: dict) -> dict:
    """For conversations that were saved as strings: of JSON, or of Python, as pandas writes them."""
    for name in CONVERSATIONS:
        if isinstance(text := row.get(name), str) and re.match(r"\[\s*\{", text):
            is_json = re.match(r'\[\s*\{\s*"', text)
            row = row | {name: json.loads(text) if is_json else ast.literal_eval(text)}
    return row


def lone_turn_as_text(row: dict) -> dict:
    """An assistant's turn that answers nothing is trained as plain text."""
    return {"text": row["messages"][0]["content"]} if len(row["messages"]) == 1 else row


def decimal_comma(row: dict) -> dict:
    """A margin of 1,234 means 1.234."""
    return row | {"margin": str(row["margin"]).replace(",", ".")}


def prefill_as_text(row: dict) -> dict:
    """The policy continues the prompt's last turn. Set the environment variable TOKENIZER to its Hub id or folder."""
    *turns, prefill = row["prompt"]
    if prefill["role"] != "assistant":
        return row
    asked = tokenizer().apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return row | {"prompt": asked + prefill["content"]}


@cache
def tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(os.environ["TOKENIZER"])
