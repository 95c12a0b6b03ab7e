"""The rows of PPO and GRPO: a prompt, and other columns for the reward function."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..flags import Args
from ..messages import require
from ..pretrained import require_embeddings
from ..values import digest
from .cells import Cells, Layout, content, ready_ids
from .chats import by_shape, check_turns
from .held_out import prompt_keys
from .tokenizer import Tokenizer, render, text_ids, tokenize

PROMPT_LAYOUT = Layout([("messages",), ("input_ids",), ("prompt",)], {"attention_mask"})


class Prompt(NamedTuple):
    ids: Sequence[int]  # the prompt's tokens
    prompt: Any  # its text or turns, or None where only the ids say what it is
    columns: dict  # the row's other cells
    prompt_keys: tuple[str, ...]  # by which it is held out


def encode_prompt(tokenizer: Tokenizer, config: Any, limit: int, wanted: set[str], args: Args, row: Cells) -> Prompt:
    ids, prompt, columns = read_prompt(tokenizer, row, wanted)
    if cut := getattr(args, "prompt_prefix_tokens", None):
        require(not isinstance(prompt, list), "a conversation, which --prompt_prefix_tokens cannot cut")
        ids, prompt = ids[: cut[1]], None
    require(0 < len(ids) <= limit, f"longer than --max_prompt_length {limit}" if ids else "no tokens")
    require_embeddings(ids, config)
    keys = prompt_keys(prompt or tokenizer.hf.decode(ids, skip_special_tokens=True))
    return Prompt(array("i", ids), prompt, columns, keys)


def read_prompt(tokenizer: Tokenizer, row: Cells, wanted: set[str]) -> tuple[list[int], Any, dict]:
    """A row's token ids, its text or turns, and its other columns. The reward function takes those `wanted`."""
    columns = {name: x for name, x in row.items() if name not in {*row.form, *PROMPT_LAYOUT.optional}}
    row.used |= columns.keys() if "**" in wanted else wanted
    row.notes.update(f"with an empty {name}" for name, x in columns.items() if x is None or not str(x).strip())
    row.notes.update(f"with a column {x}, which no function gets" for x in columns.keys() & {"prompts", "responses"})
    if "prompt" in columns:
        row.notes.add(f"whose prompt is taken from {row.form[0]}, and not from the column prompt")
    if row.form == ("input_ids",):
        return ready_ids(row["input_ids"], row.get("attention_mask")), None, columns
    prompt = content(row, row.form[0])
    if isinstance(prompt, str):
        return text_ids(tokenizer, prompt), prompt, columns
    if prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
        row.notes.add("whose last turn is the assistant's, and is left out (a prefill needs a string prompt)")
    require(prompt, "no turn to respond to")
    [asked] = by_shape(checked_prompt, tokenizer, prompt, row)
    return tokenize(tokenizer, asked), prompt, columns


def checked_prompt(tokenizer: Tokenizer, turns: list[dict], row: dict) -> list[str]:
    check_turns(tokenizer, turns, row)
    return [render(tokenizer, turns, row, ask=True)]


def prompt_id(row: Prompt) -> str:
    return digest(row.prompt or row.ids)
