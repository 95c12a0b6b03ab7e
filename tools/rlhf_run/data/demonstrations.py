"""SFT's rows, and which of their tokens are trained."""

import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, NamedTuple

from ..flags import Args
from ..messages import InputError, require
from ..pretrained import length_limit, require_embeddings
from ..values import common_length
from .cells import REASONING, Cells, Layout, alike, content
from .chats import by_shape, check_turns, ended, has_text, split_last_turn
from .held_out import prompt_keys
from .tokenizer import Tokenizer, decode_from, text_ids, tokenize

DEMONSTRATION_LAYOUT = Layout([("messages",), ("prompt", "completion"), ("text",)], set())


class Demonstration(NamedTuple):
    ids: Sequence[int]  # the tokens
    trained: bytes  # 1 for each token that the loss falls on. That is never the first, which nothing predicts
    prompt_keys: tuple[str, ...]  # by which it is held out


def encode_demonstration(
    tokenizer: Tokenizer, config: Any, stops: list[str], context: int, args: Args, row: Cells
) -> Demonstration:
    limit, limit_name = length_limit(context, args)
    response = content(row, row.form[-1])
    prompt = response[:0]  # an empty string or list
    if "prompt" in row.form:
        prompt, response = alike(content(row, "prompt"), response)
    if isinstance(response, list):
        ids, trained, prompt = chat_tokens(tokenizer, prompt + response, max(1, len(prompt)), row, stops)
    else:  # tokenised as one text, in which a token that holds any part of the completion is trained
        ids = text_ids(tokenizer, ended(prompt + response, tokenizer.hf.eos_token))
        start = common_length(ids, text_ids(tokenizer, prompt)) if prompt else 0
        if prompt and start == 0 and not args.train_on_prompt:  # that is the first token, which needs one to follow
            ids, start = [tokenizer.hf.eos_token_id, *ids], 1
        trained = [i >= start for i in range(len(ids))]
    require_embeddings(ids, config)
    if len(ids) > limit:
        require(args.overlong != "drop", f"longer than {limit_name}")
        kept = slice(limit) if args.overlong == "keep_start" else slice(-limit, None)
        ids, trained = ids[kept], trained[kept]
        row.notes.add(f"cut to {limit_name}")
    trained = [False] + ([True] * (len(ids) - 1) if args.train_on_prompt else trained[1:])
    require(any(trained), f"no trained token within {limit_name}")
    return Demonstration(array("i", ids), bytes(trained), prompt_keys(prompt or response))


def chat_tokens(
    tokenizer: Tokenizer, turns: list[dict], first: int, row: Cells, stops: list[str]
) -> tuple[list, list, list]:
    """The last response after its prompt. An earlier one is trained too if it stands there as it would be sampled."""
    require(all(turn.get("weight", 1) in (0, 1) for turn in turns), "a turn's weight other than 0 or 1")
    wanted = [i for i in range(first, len(turns)) if turns[i]["role"] == "assistant" and turns[i].get("weight") != 0]
    require(wanted, "no assistant turn to train, after another turn")
    require(turns[wanted[-1]]["content"].strip() or "tool_calls" in turns[wanted[-1]], "an empty response")
    pieces = by_shape(chat_pieces, tokenizer, turns[: wanted[-1] + 1], row, tuple(wanted[:-1]), tuple(stops))
    if len(pieces) < 2 * len(wanted):
        row.notes.add("with earlier responses that are only context, being empty or rewritten by the template")
    tokens = [tokenize(tokenizer, piece, after=before) for before, piece in pairwise(["", *pieces])]
    trained = [[i % 2 == 1] * len(ids) for i, ids in enumerate(tokens)]  # every second piece is a response
    return [*chain(*tokens)], [*chain(*trained)], turns[: wanted[-1]]


def chat_pieces(tokenizer: Tokenizer, turns: list[dict], row: dict, earlier: tuple, stops: tuple) -> list[str]:
    """Context and responses in turn, which add up to the last response and its prompt."""
    check_turns(tokenizer, turns, row)
    prompt, response = split_last_turn(tokenizer, turns, row, stops)
    cuts, any_stop = [0], re.compile("|".join(map(re.escape, stops)))
    for i in earlier:
        if turns[i]["content"].strip() or "tool_calls" in turns[i]:
            with suppress(InputError):  # one that cannot be trained is only context
                before, sampled = split_last_turn(tokenizer, turns[: i + 1], row, stops)
                stop = any_stop.search(prompt, len(before))
                is_as_sampled = stop and prompt[: stop.start()] == before + any_stop.split(sampled)[0]
                if stop and is_as_sampled and all(has_text(sampled, turns[i].get(x, "")) for x in REASONING):
                    cuts += [len(before), stop.end()]
    return [prompt[start:end] for start, end in pairwise([*cuts, len(prompt)])] + [response]


def bracketed(tokenizer: Tokenizer, row: Demonstration) -> str:
    edges = [t for t in range(1, len(row.ids)) if row.trained[t] != row.trained[t - 1]]
    pieces = [decode_from(tokenizer, row.ids[:end], start) for start, end in pairwise([0, *edges, len(row.ids)])]
    return "".join(f"⟦{piece}⟧" if i % 2 else piece for i, piece in enumerate(pieces))
