"""Row hooks for TL;DR summarisation. Give one to `rlhf-run` as --preprocess."""

import os
import re
from functools import cache
from typing import Any

import transformers

PROMPT_TOKENS = 512
ENDING = "\n\nTL;DR:"


@cache
def tokenizer() -> Any:
    """Every Pythia has the same one. For another model family, set TLDR_TOKENIZER."""
    return transformers.AutoTokenizer.from_pretrained(os.environ.get("TLDR_TOKENIZER", "EleutherAI/pythia-70m"))


def fit_post(row: dict) -> dict | None:
    """Drop the post's last paragraphs until the prompt fits. A lone paragraph loses its last words instead."""
    header, marker, post = (row["prompt"] or "").removesuffix(ENDING).partition("POST: ")
    while post and len(tokenizer().encode(header + marker + post + ENDING)) > PROMPT_TOKENS:
        post = post.rpartition("\n" if "\n" in post else " ")[0].rstrip()
    return row | {"prompt": header + marker + post + ENDING} if post else None  # news articles have no POST


def format_post(row: dict) -> dict | None:
    """One prompt format for all stages. The Hub's comparisons have no blank lines in a post, and its summaries do."""
    header, marker, post = (row["prompt"] or "").removesuffix(ENDING).partition("POST: ")
    return fit_post(row | {"prompt": header + marker + re.sub(r"\n\s*\n", "\n", post.strip()) + ENDING})


def format_comparison(row: dict) -> dict | None:
    """The same format, for a pair in OpenAI's own schema."""
    pair = from_comparison(row)
    return pair and format_post(pair)


def from_comparison(row: dict) -> dict | None:
    """A pair from OpenAI's own schema, in which `choice` is the index of the better summary."""
    info, texts = row["info"], [" " + summary["text"].strip() for summary in row["summaries"]]
    if not info.get("post"):
        return None
    prompt = f"SUBREDDIT: r/{info['subreddit']}\n\nTITLE: {info['title']}\n\nPOST: {info['post']}{ENDING}"
    return fit_post({"prompt": prompt, "chosen": texts[row["choice"]], "rejected": texts[1 - row["choice"]]})
