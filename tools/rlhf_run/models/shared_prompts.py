"""A prompt that several texts share is computed once."""

from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np
import torch

from ..data.tokenizer import Text
from ..devices import tensor
from ..flags import Args

# In these families a token sees the others only through the attention mask and the position ids.
MASKABLE = {"gpt2", "gpt_neox", "gptj", "llama", "mistral", "qwen2", "qwen3", "gemma", "granite", "olmo2", "smollm3"}


def pack(model: Any, texts: dict[int, Text], tokens: int = 2**31) -> dict[tuple[int, ...], int]:
    """Which texts share a row of the batch, and that row's length. Those of one prompt do, if they can and it pays."""
    config = model.config
    is_maskable = config.model_type in MASKABLE and config._attn_implementation in ("eager", "sdpa")
    if not is_maskable or getattr(config, "sliding_window", None):
        return {(i,): len(text.ids) for i, text in texts.items()}

    def length(members: list[int]) -> int:
        return texts[members[0]].start + sum(len(texts[i].ids) - texts[i].start for i in members)

    groups: dict[tuple, list[list[int]]] = defaultdict(list)  # for each prompt, the rows that its texts need
    for i, text in texts.items():
        parts = groups[tuple(text.ids[: text.start])]
        room = tokens if len(text.ids) <= tokens else 1.25 * len(text.ids)  # too long in any case, it may grow a little
        if not parts or length([*parts[-1], i]) > min(room, config.max_position_embeddings):
            parts.append([])
        parts[-1].append(i)
    rows: dict[tuple[int, ...], int] = {}
    for members in chain(*groups.values()):  # a token's linear layers cost as much as attending to 6 x width others
        apart: dict = {(i,): len(texts[i].ids) for i in members}
        padded = max(apart.values())
        cost_apart = len(members) * padded * (6 * config.hidden_size + padded / 2)  # a causal kernel skips half
        cost_together = length(members) * (6 * config.hidden_size + length(members))
        rows |= {tuple(members): length(members)} if cost_together < cost_apart else apart
    return rows


def lay_out(model: Any, texts: list[Text], args: Args) -> tuple[dict, list[list[int]]]:
    """The model's inputs, and where in them, flattened, each text's tokens are. The results are those of separate rows.

    ids        Q Q Q a a b b b    A row holds a prompt, and then its responses.
    positions  0 1 2 3 4 3 4 5    Each counts on from the prompt,
    owners     0 0 0 1 1 2 2 2    and sees only the prompt and itself.
    """
    rows = pack(model, dict(enumerate(texts)))
    width, places = max(rows.values()), {}
    ids, positions, owners = np.zeros((3, len(rows), width), int)
    for row, members in enumerate(rows):
        start = end = texts[members[0]].start
        for i in members:
            own = range(end, end + len(texts[i].ids) - start)
            columns, end = [*range(start), *own], own.stop
            ids[row, columns] = texts[i].ids
            positions[row, columns] = range(len(columns))
            owners[row, own] = i + 1
            places[i] = [row * width + column for column in columns]
    inputs = {"input_ids": tensor(ids)}  # padded on the right, so texts that are alone in their rows need no mask
    if len(rows) < len(texts):
        owner = tensor(owners)
        visible = ((owner[:, None] == 0) | (owner[:, None] == owner[:, :, None])).tril()  # (rows, query, key)
        dtype = torch.float32 if args.dtype == "float32" else torch.bfloat16  # or each layer would keep a cast copy
        inputs["attention_mask"] = torch.where(visible[:, None], 0, -1e30).to(dtype)
        inputs["position_ids"] = tensor(positions)
    return inputs, [places[i] for i in range(len(texts))]
