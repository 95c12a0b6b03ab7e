"""The rows of the reward model and of DPO: a chosen response and a rejected one."""

import re
from array import array
from itertools import chain
from typing import Any, NamedTuple

from ..flags import Args
from ..messages import require
from ..pretrained import context_length, is_encoder, length_limit, require_embeddings
from ..values import common_length
from .cells import Cells, alike, content, ready_ids
from .chats import by_shape, check_turns, ended, has_text, scored_ids, split_last_turn
from .held_out import opening_keys, prompt_keys
from .tokenizer import Text, Tokenizer, render, text_ids, tokenize


class Pair(NamedTuple):
    texts: list[Text]  # chosen, then rejected
    prompt_keys: tuple[str, ...]  # by which it is held out


class MarginPair(NamedTuple):
    texts: list[Text]  # chosen, then rejected
    margin: float
    lengths: list[int]  # of the texts, before any cut
    prompt_keys: tuple[str, ...]  # by which it is held out


def encode_for_reward_model(tokenizer: Tokenizer, config: Any, is_foreign: bool, args: Args, row: Cells) -> MarginPair:
    limit, limit_name = length_limit(context_length(config, tokenizer), args)
    if not row.form[0].startswith("input_ids"):
        keys, wholes = read_pair(tokenizer, row)
        texts = [(foreign_ids if is_foreign else scored_ids)(tokenizer, whole, row, config) for whole in wholes]
    else:
        texts = [ready_ids(row[name], row.get(name.replace("input_ids", "attention_mask"))) for name in row.form]
        is_padded = any(ids[-1] == tokenizer.hf.pad_token_id for ids in texts)
        require(not is_padded, "padded input_ids without an attention_mask")
        require_embeddings([*chain(*texts)], config)  # before they are decoded
        keys = opening_keys(*tokenizer.hf.batch_decode(texts, skip_special_tokens=True))
    require_embeddings([*chain(*texts)], config)
    margin = str(row.get("margin", 0)).strip() or "0"
    require(re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", margin), "a margin that is not a number")
    require(not re.fullmatch(r"[-+]?[1-9]\d*,\d{3}", margin), "a margin like 1,234, which may be 1.234 or 1234")
    lengths = [len(ids) for ids in texts]
    if max(lengths) > limit:
        require(args.overlong != "drop", f"longer than {limit_name}")
        frame = int(is_encoder(config))  # an encoder's text keeps its first and last token, such as [CLS] and [SEP]
        head = limit - frame if args.overlong == "keep_start" else frame
        texts = [ids[:head] + ids[max(head, len(ids) - limit + head) :] for ids in texts]
        row.notes.add(f"cut by --overlong to {limit_name}, which can leave the sides unlike prompts or ends")
    require(texts[0] not in texts[1:], f"chosen equal to rejected within {limit_name}")
    common = min(common_length(texts[0][:-1], ids[:-1]) for ids in texts)  # each keeps a token to be read at
    pair = [Text(array("i", ids), common) for ids in texts]
    return MarginPair(pair, float(margin.replace(",", ".")), lengths, keys)


def foreign_ids(tokenizer: Tokenizer, whole: Any, row: dict, config: Any) -> list[int]:
    """A model from elsewhere that is only measured is read as its makers read it, and as ppo.py and grpo.py do."""
    if isinstance(whole, list) and tokenizer.has_own_template:
        ids = tokenize(tokenizer, render(tokenizer, whole, row))
    else:
        ids = scored_ids(tokenizer, whole, row, config)
    while len(ids) > 1 and ids[-1] == config.get_text_config().pad_token_id and not is_encoder(config):
        ids.pop()  # transformers reads a decoder at its last token that is not the pad id
    return ids


def encode_for_dpo(tokenizer: Tokenizer, config: Any, stops: list[str], context: int, args: Args, row: Cells) -> Pair:
    limit, limit_name = length_limit(context, args)
    keys, wholes = read_pair(tokenizer, row)
    if isinstance(wholes[0], list):
        prompts, responses = zip(*(by_shape(split_last_turn, tokenizer, whole, row, tuple(stops)) for whole in wholes))
        require(len(set(prompts)) == 1, "conversations that differ before their last turn")
        head = tokenize(tokenizer, prompts[0])
        texts, start = [head + tokenize(tokenizer, x, after=prompts[0]) for x in responses], len(head)
    else:  # both responses start where either text leaves the prompt's tokens, or where the two part
        texts = [text_ids(tokenizer, ended(whole, tokenizer.hf.eos_token)) for whole in wholes]
        head = text_ids(tokenizer, content(row, "prompt")) if "prompt" in row else texts[0]
        start = min(common_length(head, ids[:-1]) for ids in texts)
    if start == 0:  # the first token needs one to follow
        texts, start = [[tokenizer.hf.eos_token_id, *ids] for ids in texts], 1
    require_embeddings([*chain(*texts)], config)
    require(max(map(len, texts)) <= limit, f"longer than {limit_name}")
    require(texts[0] not in texts[1:], "chosen equal to rejected")
    return Pair([Text(array("i", ids), start) for ids in texts], keys)


def read_pair(tokenizer: Tokenizer, row: Cells) -> tuple[tuple, list]:
    """The prompt's keys, and each side's whole text or chat. The prompt may be beside the sides, inside, or both."""
    sides = [content(row, name) for name in row.form]
    wholes = [with_prompt(row, side) for side in sides] if "prompt" in row else sides
    kinds = {"text" if isinstance(whole, str) else any(x["role"] == "user" for x in whole) for whole in wholes}
    require(len(kinds) == 1, "only one side is a conversation with the question (copy it over with --preprocess)")
    if isinstance(wholes[0], list):
        for whole in wholes:
            by_shape(check_turns, tokenizer, whole, row)
        return prompt_keys(wholes[0][:-1]), wholes
    return prompt_keys(content(row, "prompt")) if "prompt" in row else opening_keys(*wholes), wholes


def with_prompt(row: Cells, side: Any) -> Any:
    prompt, side = alike(content(row, "prompt"), side)
    if isinstance(prompt, str):
        is_inside = all(str(row[name]).startswith(prompt) for name in row.form)
    elif isinstance(row["prompt"], str):
        speakers = [turn["role"] for turn in side if turn["role"] in ("user", "assistant")]
        is_inside = speakers[:1] == ["user"] or prompt[0] in side
        is_lost = is_inside and not any(has_text(turn["content"], row["prompt"]) for turn in side[:-1])
        require(not is_lost, "a prompt that is not in the sides' own turns (to ignore it, give --columns spare=prompt)")
    else:
        is_inside = side[0]["role"] != "assistant" and all(turn in side[:-1] for turn in prompt)
        overlaps = [n for n in range(len(prompt) + 1) if prompt[n:] == side[:-1][: len(prompt) - n]]
        prompt = prompt[: overlaps[0]]  # without those of its last turns that the side begins with
    if is_inside:
        row.notes.add("whose prompt is taken to be inside chosen and rejected")
    return side if is_inside else prompt + side
