"""Choose the rows to train on and the rows to evaluate on."""

import gc
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import regex

from ..flags import Args
from ..messages import say
from ..values import common_length, digest
from .cache import TokenCache
from .cells import Layout
from .files import find_splits
from .rows import prepare

GUESSED = "?"  # it opens the keys of a row in which nothing marks where the prompt ends


class Data(NamedTuple):
    rows: list  # to train on
    held_out: list  # to evaluate on
    fingerprint: dict[str, str]  # digests, which must not have changed when a run resumes


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """While rows pile up, Python's garbage collector would walk through all of them again and again."""
    with ExitStack() as at_end:
        at_end.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(200_000)
        yield


@collecting_seldom()
def load_data(encode: Callable, layout: Layout, args: Args, splits: dict | None = None) -> Data:
    """The rows to evaluate on come from a source or split of their own, or else are held out."""
    splits = splits or find_splits(args.dataset_name, args.dataset_config)
    eval_split, cache = args.dataset_eval_split, TokenCache(encode, layout, args)
    train, fingerprint = prepare(splits, args.dataset_train_split, encode, layout, cache, args)
    key = key_chooser(train)
    others = sorted(splits.keys() - {args.dataset_train_split.lower()})
    if args.eval_dataset_name:
        splits = find_splits(args.eval_dataset_name, None)
        eval_split = eval_split or ("validation" if len(splits) > 1 else min(splits))
    if args.eval_samples and (eval_split or "validation" in others):
        rows, other = prepare(splits, eval_split or "validation", encode, layout, cache, args)
        fingerprint |= other
        trained = set(map(key, train))
        unseen = [row for row in rows if key(row) not in trained]
        if seen := len(rows) - len(unseen):
            say(f"{seen} of them have a prompt that is trained on, and are {'kept' if eval_split else 'dropped'}")
        rows = rows if eval_split else unseen  # a split that was asked for by name keeps them
    else:
        train, rows = hold_out(train, key) if args.eval_samples else (train, [])
    held_out = spread(rows, key, args.eval_samples)
    if len(held_out) < len(rows):
        say(f"Only {len(held_out)} of the {len(rows)} rows that are kept apart are evaluated: see --eval_samples")
    say(f"{len(train)} rows to train on, {len(held_out)} to evaluate on. Other splits: {', '.join(others) or 'none'}")
    cache.write()
    return Data(train, held_out, fingerprint)


def prompt_keys(prompt: Any) -> tuple[str, ...]:
    """Digests of a prompt's text. A chat has two: one up to its first user turn, and one of all its turns."""
    if isinstance(prompt, str):
        return (digest(prompt.strip()),)
    texts = [turn["content"].strip() for turn in prompt]
    first = next((i for i, turn in enumerate(prompt) if turn["role"] == "user"), len(prompt))
    return digest("\n".join(texts[: first + 1])), digest("\n".join(texts))


def opening_keys(chosen: str, *rejected: str) -> tuple[str, ...]:
    """The keys of a prompt that is inside two texts. Their responses may open alike, so the first keys are short.

    Those end with a label such as "Assistant:", or else with the first sentence, and then with each next sentence.
    """
    opening = chosen[: min(common_length(chosen, x) for x in rejected)].strip()
    start = max((label.end() for label in re.finditer(r"\n[^\s:]+:", opening)), default=0)
    ends = [x.end() for x in regex.finditer(r"[\n:：\p{Sentence_Terminal}]", opening) if x.end() >= start]
    if not ends or ends[-1] <= len(opening) / 2:  # the last words are too many to be shared by chance
        ends.append(len(opening) or len(chosen))
    return GUESSED, *(digest((opening or chosen)[:end].strip()) for end in ends[:8] + ends[8:][-1:])


def key_chooser(rows: list) -> Callable[[Any], str]:
    """A row's first key names its prompt, unless very many prompts open so, as with a worked example."""
    distinct = {row.prompt_keys for row in rows}
    counts = Counter(key for keys in distinct for key in set(keys[:-1]))
    sizes = Counter(row.prompt_keys[0] for row in rows)
    guesses = {key for keys in distinct if keys[0] == GUESSED for key in keys}
    common = {key for key, n in counts.items() if n > 16 and (key in guesses or sizes[key] > len(rows) / 10)}
    preambles = {GUESSED} | common
    return lambda row: next((key for key in row.prompt_keys if key not in preambles), row.prompt_keys[-1])


def hold_out(rows: list, key: Callable) -> tuple[list, list]:
    """The prompts with a digest in the lowest tenth of all digests. So every script and seed holds out the same."""
    prompts = set(map(key, rows))
    chosen = {x for x in prompts if int(x, 16) < 2**64 / 10} or {min(prompts)}
    if chosen == prompts:
        say("There are too few prompts to hold any out. To evaluate, give --eval_dataset_name")
        return rows, []
    apart = [row for row in rows if key(row) in chosen]
    say(f"{len(apart)} rows are held out from training. To train on all, give --eval_dataset_name or --eval_samples 0")
    return [row for row in rows if key(row) not in chosen], apart


def spread(rows: list, key: Callable, most: int) -> list:
    """At most so many rows: first one of each prompt, in the order of their digests, then a second, and so on."""
    seen, order = Counter[str](), []
    for i, prompt in enumerate(map(key, rows)):
        order.append((seen[prompt], prompt, i))
        seen[prompt] += 1
    return [rows[i] for i in sorted(i for *_, i in sorted(order)[:most])]
