"""Turn a split's rows into tokens, through the user's hook, and count those that cannot be used."""

import json
import multiprocessing
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial, reduce
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
from typing import Any

from ..flags import DATA_FILE, Args
from ..messages import InputError, progress, require, say
from ..stored import checkpoint_metadata
from ..values import digest, jsonable, seed_globals
from .cache import TokenCache
from .cells import CHAT_COLUMNS, Cells, Layout
from .files import DEPTH_LIMIT, file_rows

CHUNK = 1024  # rows that are tokenised, and kept for a resume, together
encode_in_worker: Callable  # it is handed to each process once, and not with each chunk


def prepare(splits: dict, split: str, encode: Callable, layout: Layout, cache: TokenCache, args: Args) -> tuple:
    """Encode a split's rows, and report how many were dropped and why. Gives them with their fingerprint."""
    source: Any = splits.get(split, splits.get(split.lower()))
    require(source, f"no split {split!r}, only {list(splits)}: see --dataset_train_split and --dataset_eval_split")
    name, rows, is_arrow = split, source, True
    if isinstance(source, list):
        stems = {DATA_FILE.sub(r"\1\2", str(file)) for file in source}
        series = {re.sub(r"-\d+(-of-\d+).*", r"\1", stem) for stem in stems}  # all shards of a series count as one
        is_once = len(stems) == len(source) and len(series) == len({re.sub(r"-of-\d+$", "", x) for x in series})
        require(is_once, f"the split {split!r} is there twice, in {[*map(str, source)]}: keep one, or name a file")
        name, rows = source[0], chain(*(file_rows(file, layout, args) for file in source))
        is_arrow = source[0].suffix.lower() == ".parquet"
    seed_globals(args.seed, "rows")
    hook = load_function(args.preprocess) if args.preprocess else dict
    rows = (hook(renamed(row, args)) for row in islice(rows, 256 if args.sanity_check else None))
    chunks = iter(lambda: (is_arrow, [*islice(rows, CHUNK)]), (is_arrow, []))
    kept, digests, counts, total = [], [], Counter[str](), 0
    work = partial(encode_chunk, encode, layout, args)
    for own, own_digests, notes, size in progress(encode_chunks(work, chunks, cache, args), "Tokenising"):
        kept += own
        digests += own_digests
        counts.update(notes)
        total += size
    require(total, f"{name} has no rows")
    report = f"{name}: kept {len(kept)} of {total} rows" + "".join(f"; {n} {x}" for x, n in counts.items())
    require(kept, f"{report}. Rename columns with --columns NEW=OLD, or reshape rows with --preprocess")
    advice = "To train on so few, drop the others with --preprocess, or give the length limit yourself"
    require(lost(counts, args) <= len(kept) or checkpoint_metadata(args), f"most rows are lost. {report}. {advice}")
    say(report)
    return kept, {f"the rows of {name}": digest(digests)}


def lost(counts: Counter, args: Args) -> int:
    """How many rows were dropped, other than by the user's own hook or length limit."""
    limits = [f"--{flag} {getattr(args, flag, None)}" for flag in ("max_length", "max_prompt_length")]
    asked_for = ("dropped: by --preprocess", *limits)
    return sum(n for note, n in counts.items() if note.startswith("dropped:") and not note.endswith(asked_for))


def encode_chunks(work: Callable, chunks: Iterator, cache: TokenCache, args: Args) -> Iterator[tuple]:
    """Each chunk's result, from the cache or from `work`. Processes are started only if several chunks need them."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = args.dataset_num_proc or (min(len(os.sched_getaffinity(0)), 16) if can_fork else 1)
    context = multiprocessing.get_context("fork" if can_fork else None)
    with ExitStack() as at_end:
        pool = None
        while group := [(cache.key(chunk), chunk) for chunk in islice(chunks, 16 * workers)]:
            new = [chunk for key, chunk in group if key not in cache.stored]
            if workers > 1 and len(new) > 1 and all(key for key, _ in group):  # one with no key cannot be sent either
                pool = pool or at_end.enter_context(ProcessPoolExecutor(workers, context, start_worker, (work,)))
                results = pool.map(work_in_worker, new)
            else:
                results = map(work, new)
            for key, _ in group:
                cache.used[key] = cache.stored.get(key) or next(results)
                yield cache.used[key]


def start_worker(work: Callable) -> None:
    global encode_in_worker
    encode_in_worker, os.environ["TOKENIZERS_PARALLELISM"] = work, "false"


def work_in_worker(chunk: tuple) -> tuple:
    return encode_in_worker(chunk)


def encode_chunk(encode: Callable, layout: Layout, args: Args, chunk: tuple[bool, list]) -> tuple:
    """The rows that are kept, their digests, how often each note was made, and the number of all rows."""
    is_arrow, rows = chunk
    results = [encode_or_drop(encode, layout, is_arrow, args, row) for row in rows]
    kept = [row for row, _ in results if row]
    digests = [digest(json.dumps(row, default=jsonable, skipkeys=True)) for row in kept]
    return kept, digests, dict(Counter(note for _, notes in results for note in notes)), len(rows)


def encode_or_drop(encode: Callable, layout: Layout, is_arrow: bool, args: Args, raw: Any) -> tuple[Any, tuple]:
    """The row's tokens, or None, and the notes on it."""
    row, columns = Cells(), layout.columns
    row.notes = set()
    forms = [x for x in layout.forms if {pair.split("=")[0] for pair in args.columns} & set(x)] or layout.forms
    try:
        require(raw is not None, "by --preprocess")
        require(isinstance(raw, Mapping), f"--preprocess returned a {type(raw).__name__}, not a dict")
        for name, cell in raw.items():
            if cell is not None or name.lower() not in columns:  # in our own columns, a null is no cell
                row[name.lower() if name.lower() in columns else name] = cleaned(cell, is_arrow)
        text = json.dumps({name: row[name] for name in columns & row.keys()}, ensure_ascii=False, default=jsonable)
        require(len(text) < 10**6 and not re.search("[\ud800-\udfff]", text), "a million characters, or broken Unicode")
        row |= json.loads(text)
        row.form = next((form for form in forms if row.keys() >= set(form)), ())
        if row.form == ("messages",) and ("prompt",) in forms and isinstance(row.get("prompt"), list):
            row.form = ("prompt",)  # `messages` is then often left over from SFT, and may lack the system turn
        require(row.form, f"no {' or '.join(map(' + '.join, forms))} among the columns {', '.join(row)}")
        is_chat = any(isinstance(row.get(name), list) for name in ("prompt", *row.form))
        row.used = {*row.form, *layout.optional, *(CHAT_COLUMNS if is_chat else ())}
        encoded = encode(row)
        if unused := row.keys() - row.used:
            row.notes.add(f"with unused columns: {', '.join(sorted(unused))}")
        return encoded, tuple(sorted(row.notes))
    except InputError as refusal:
        return None, (*sorted(row.notes), f"dropped: {refusal}")


def cleaned(cell: Any, is_arrow: bool, depth: int = 0) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls. This removes them."""
    if type(cell) not in (dict, list):
        return cell
    require(depth < DEPTH_LIMIT, f"a cell that is nested more than {DEPTH_LIMIT} deep")
    if isinstance(cell, list):
        return [cleaned(x, is_arrow, depth + 1) for x in cell]
    return {key: cleaned(x, is_arrow, depth + 1) for key, x in cell.items() if x is not None or not is_arrow}


def renamed(row: dict, args: Args) -> dict:
    def field(value: Any, name: str) -> Any:
        fields = value if isinstance(value, dict) else {}
        return fields.get(name, {key.lower(): x for key, x in fields.items()}.get(name.strip().lower()))

    row, pairs = {key.strip(): x for key, x in row.items()}, [pair.split("=", 1) for pair in args.columns]
    rest = {key: x for key, x in row.items() if key.lower() not in {name.strip().lower() for name in chain(*pairs)}}
    return rest | {new: reduce(field, [old] if old in row else old.split("."), row) for new, old in pairs}


def load_function(spec: str) -> Callable:
    path, _, name = spec.rpartition(":")
    require(os.path.isfile(path), f"{spec!r} should read FILE.py:FUNC, and there is no such file")
    module = load_module(Path(path).absolute(), Path(path).read_bytes())
    require(hasattr(module, name), f"{spec!r} should read FILE.py:FUNC, and the file has no {name}")
    return getattr(module, name)


@lru_cache  # within a run, two hooks in one file share its state
def load_module(path: Path, source: bytes) -> ModuleType:
    """A real module, so that it can import a file beside it and hand its functions to a process pool."""
    module = ModuleType(f"hook_{len(sys.modules)}" if path.stem in sys.modules else path.stem)
    sys.modules[module.__name__], module.__file__ = module, str(path)
    sys.path.insert(0, str(path.parent))
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module
