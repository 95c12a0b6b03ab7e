"""A tokenizer with its chat template, and text as tokens."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from ..flags import Args
from ..messages import explained, require
from ..pretrained import from_hub, lineage, revision
from ..stored import checkpoint_metadata
from ..values import common_length, digest
from .cells import parsed, tool_calls

MARK = "\ue000"  # a private-use character, to find a turn again in what a chat template makes of it
TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")  # how a template asks for the date
SIMPLE_TEMPLATE = (  # for a tokenizer that has none
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}{{ eos_token if m.role == 'assistant' }}"
    "{{ '\n\n' }}{% endfor %}{{ 'Assistant:\n' if add_generation_prompt }}"
)


class Text(NamedTuple):
    ids: Sequence[int]  # the tokens of a prompt and its response
    start: int  # where among them the response starts


class Tokenizer:
    """A transformers tokenizer, `hf`, and what we know about how it opens a text and ends a turn."""

    def __init__(self, path: str, args: Args) -> None:
        is_bare_adapter = Path(path).is_dir() and not Path(path, "tokenizer_config.json").exists()
        hf = self.hf = load_tokenizer(lineage(path, args)[0] if is_bare_adapter else path, args)
        require(len(hf) > len(hf.all_special_ids), f"no tokenizer at {path!r}: see --tokenizer_name")
        self.control_tokens = re.compile(MARK)  # until they are known, below
        for number, token in hf.added_tokens_decoder.items():  # early copies of Llama 2's spell out EOS after a word
            is_suspect = token.special and token.normalized and number != hf.bos_token_id
            if is_suspect and number not in tokenize(self, "a" + token.content):
                hf.add_tokens([transformers.AddedToken(token.content, special=True, normalized=False)], True)
        framed, bare = hf.encode("a"), tokenize(self, "a")
        before = framed[: framed.index(bare[0])] if bare else []  # BOS, or several tokens as in GLM
        self.opening = [x for x in before if x == hf.bos_token_id or x != hf.cls_token_id]
        opening = "{{ bos_token }}" if self.opening == [hf.bos_token_id] else hf.decode(self.opening)
        self.has_own_template = bool(hf.chat_template)
        hf.chat_template = hf.chat_template or opening + SIMPLE_TEMPLATE
        self.date = checkpoint_metadata(args).get("date", datetime.now().isoformat())  # a resumed run keeps its own
        self.fingerprint = {f"the tokenizer {path}": digest([sorted(hf.get_vocab().items()), hf.chat_template])}

        turns = [{"role": role, "content": MARK} for role in ("user", "assistant", "user")]
        frame = render(self, turns, {})  # what the template writes around the turns
        tail = render(self, turns[:2], {}).split(MARK)[-1]  # and after a response
        added = {token.content: token.special for token in hf.added_tokens_decoder.values() if token.content.strip()}
        _, after_user, after_response, *_ = *frame.split(MARK), "", ""
        ends = sorted((x for x in added if x in tail), key=tail.index)
        response_ends = [x for x in ends if x in after_response and x not in after_user]  # these end no user's turn
        self.end_of_turn = (response_ends or ends or [hf.eos_token or ""])[0]
        self.after_turn = tail.split(self.end_of_turn or MARK, 1)[-1]
        controls = [x for x, is_special in added.items() if (is_special or x in frame) and "think" not in x.lower()]
        self.control_tokens = re.compile("|".join([MARK, *map(re.escape, controls)]))  # <think> is part of a response

    def description(self) -> list:
        """All that decides which tokens a row gets."""
        hf, is_dated = self.hf, "strftime_now" in str(self.hf.chat_template)
        rules = hf.backend_tokenizer.to_str() if hf.is_fast else os.urandom(8)  # the rules of a Python one are unknown
        return [rules, hf.chat_template, hf.special_tokens_map, hf.model_max_length, self.date[: 99 if is_dated else 0]]


def load_tokenizer(path: str, args: Args) -> Any:
    """A model's own class may cut text otherwise than its tokenizer.json says, so the plain class reads that file."""
    hf = from_hub(transformers.AutoTokenizer, path, args, split_special_tokens=False)
    is_rebuilt = type(hf).__module__.startswith("transformers.models") and hf.is_fast
    if is_rebuilt and transformers.utils.has_file(path, "tokenizer.json", **revision(path, args)):
        settings = {"model_input_names": hf.model_input_names, "padding_side": hf.padding_side, **hf.special_tokens_map}
        hf = from_hub(transformers.TokenizersBackend, path, args, split_special_tokens=False, **settings)
    return hf


def bare_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    hf = tokenizer.hf
    is_plain = type(hf) is transformers.TokenizersBackend
    if not is_plain or hf.backend_tokenizer.truncation or hf.backend_tokenizer.padding:
        return hf.encode(text, add_special_tokens=False)
    return hf.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids  # the same, but quicker


context_ids = lru_cache(maxsize=64)(bare_ids)  # most pieces of a chat follow one of a few headers


def tokenize(tokenizer: Tokenizer, text: str, after: str = "") -> list[int]:
    """The text's ids where it follows `after`, whose own ids stay as they are. Alone, it could gain a leading space."""
    controls = [x.start() for x in tokenizer.control_tokens.finditer(after)]
    after = after[max(controls, default=0) :]  # what stands before a control token cannot change the tokens after it
    head, ids = context_ids(tokenizer, after), bare_ids(tokenizer, after + text)
    if ids[: len(head)] == head:
        return ids[len(head) :]
    return tokenize(tokenizer, text, after="" if after == MARK else MARK)  # the two merged, so follow something else


def text_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Plain text gets the tokenizer's opening exactly once. In a conversation that is the template's task."""
    ids = bare_ids(tokenizer, text)
    return ids if ids[: len(tokenizer.opening)] == tokenizer.opening else tokenizer.opening + ids


def render(tokenizer: Tokenizer, turns: list[dict], row: dict, ask: bool = False) -> str:
    """What the chat template makes of the turns. `ask` adds its generation prompt."""
    with explained("refused by the chat template", TypeError):
        options = {"tools": parsed(row.get("tools")) or None, **(parsed(row.get("chat_template_kwargs")) or {})}
        template = tokenizer.hf.get_chat_template(options.get("chat_template"), options["tools"])
        day = datetime.fromisoformat(tokenizer.date)
        options["chat_template"] = TODAY.sub(lambda call: repr(day.strftime(call[2])), template)
        with suppress(TypeError):
            return tokenizer.hf.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask, **options)
        turns = deepcopy(turns)  # some templates take a call's arguments only as a string
        for call in tool_calls(turns):
            call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
        return tokenizer.hf.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask, **options)


def text_of(tokenizer: Tokenizer, ids: list[int], skip_special_tokens: bool = False) -> str:
    """Llama 2's tokenizer loses a whole run of byte tokens to one broken character, so that is replaced first."""
    zero, repaired = tokenizer.hf.convert_tokens_to_ids("<0x00>"), []
    has_bytes = zero != tokenizer.hf.unk_token_id
    for is_byte, stretch in groupby(ids, key=lambda token: has_bytes and 0 <= token - zero < 256):
        if is_byte:
            text = bytes(token - zero for token in stretch).decode(errors="replace")
            repaired += [zero + byte for byte in text.encode()]
        else:
            repaired += stretch
    return tokenizer.hf.decode(repaired, skip_special_tokens)


def decode_from(tokenizer: Tokenizer, ids: Sequence[int], start: int) -> str:
    """The text that ids[start:] add. Decoded alone, it could lose a leading space."""
    whole = tokenizer.hf.decode(list(ids))
    return whole[common_length(tokenizer.hf.decode(list(ids[:start])), whole) :]
