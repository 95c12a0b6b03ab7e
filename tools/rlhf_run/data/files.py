"""Read rows from files. pandas and datasets would guess types, and so turn 007 into 7 or add a time to a date."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import pyarrow.parquet

from ..flags import DATA_FILE, Args
from ..messages import explained, require, say
from .cells import Layout

ROW_LIMIT, DEPTH_LIMIT = 2**24, 50  # characters in a row of a file, and lists or objects inside each other
TOO_LONG = f"a row has more than {ROW_LIMIT} characters"


def find_splits(name: str, config: str | None) -> dict:
    """Each split's list of files, or else its Dataset. In a folder, a file's name is its split."""
    path, splits = Path(name), dict[str, list]()
    if path.is_file():
        return {"train": [path]}
    import datasets  # which takes a second

    with explained(f"cannot load the data set {name!r}"):
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            saved = datasets.load_from_disk(name)
            return saved if isinstance(saved, dict) else {"train": saved}
        for file in sorted(path.glob("*")):
            if (match := DATA_FILE.fullmatch(file.name)) and match[1] != "dataset_infos":
                splits.setdefault(match[1].lower(), []).append(file)
        if not config and any(file.suffix not in (".gz", ".bz2", ".zst") for file in chain(*splits.values())):
            return splits
        if splits or (path / "data").is_dir():  # a downloaded data set, in which `datasets` knows each file's split
            builder = datasets.load_dataset_builder(name, config)
            card, files = builder.config, builder.config.data_files
            has_options = card != type(card)(name=card.name, data_dir=card.data_dir, data_files=files)
            if not has_options and all(map(DATA_FILE.fullmatch, chain(*files.values()))):
                return {str(split): [*map(Path, paths)] for split, paths in files.items()}
        return datasets.load_dataset(name, config)


def file_rows(path: Path, layout: Layout, args: Args) -> Iterator[dict]:
    kind = DATA_FILE.sub(r"\3", path.name).lower()
    with explained(f"cannot read {path}"), pyarrow.input_stream(path) as stream:  # which also decompresses
        require(DATA_FILE.fullmatch(path.name), "it must be .jsonl .json .csv .tsv .parquet or .txt")
        if kind == "parquet":
            for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(256):
                yield from batch.to_pylist()
            return
        binary = io.BufferedReader(stream)
        file = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)))
        names = layout.columns | {pair.split("=", 1)[1].lower() for pair in args.columns}  # which a header may have
        if "json" in kind:
            yield from json_rows(file)
        elif kind == "txt":
            yield from text_rows(lines_of(file), names, layout.forms[-1][0])
        else:
            yield from table_rows(lines_of(file), names, "\t,;|" if kind == "tsv" else ",;\t|")


def lines_of(file: TextIO) -> Iterator[str]:
    while line := file.readline(ROW_LIMIT + 1):
        require(len(line) <= ROW_LIMIT, TOO_LONG)
        yield line


def text_rows(lines: Iterator[str], names: set[str], column: str) -> Iterator[dict]:
    """Each line goes into this column. But Excel also saves tables as .txt."""
    texts = (line.rstrip("\n") for line in lines if line.strip())
    top = [*islice(texts, 100)]
    has_header = top and names & set(top[0].lower().split("\t"))
    has_columns = len(top) > 1 and all("\t" in text.strip() for text in top)
    is_table = has_header or has_columns
    require(not is_table, "it looks like a table: name it .tsv, or if it is plain text, delete its header")
    return ({column: text} for text in chain(top, texts))


def json_rows(file: TextIO) -> Iterator[dict]:
    """Objects, one after another or in an array. They are read a few at a time, since an array may be one huge line."""
    text, start, has_more = "", 0, True
    lines, depth = 1, 0  # the lines before `text`, and the arrays that are open
    between, decode = re.compile(r"[\s,\ufeff\[\]]+"), json.JSONDecoder().raw_decode
    while has_more or start < len(text):
        if has_more and len(text) - start <= ROW_LIMIT:
            lines += text.count("\n", 0, start)
            more = file.read(ROW_LIMIT)
            text, start, has_more = text[start:] + more, 0, bool(more)
        elif gap := between.match(text, start):
            depth += gap[0].count("[") - gap[0].count("]")
            start = gap.end()
        else:
            try:
                row, end = decode(text, start)
            except json.JSONDecodeError as error:
                doubt = f", or {TOO_LONG}" if has_more and "\n" not in text[error.pos :] else ""
                raise ValueError(
                    f"broken JSON in or before line {lines + error.lineno - 1}: {error.msg}{doubt}"
                ) from None
            except RecursionError:
                raise ValueError(f"a cell is nested more than {DEPTH_LIMIT} deep") from None
            require(end - start <= ROW_LIMIT, TOO_LONG)
            if not isinstance(row, dict) or depth > 1:
                line = lines + text.count("\n", 0, start)
                raise ValueError(f"a row in line {line} is no JSON object")
            start = end
            yield row
    require(depth == 0, "broken JSON: its array does not end")


def table_rows(lines: Iterator[str], names: set[str], separators: str) -> Iterator[dict]:
    """A first line like `sep=;` gives the separator, or else the header does. csv.Sniffer misreads a single column."""
    top = [*islice(lines, 100)] or [""]
    start = header_line(top, names)
    unquoted = re.sub('"[^"]*"', "", top[start])
    declared = re.match('"?sep=(.)', top[0])
    separator = declared[1] if declared else max(separators, key=unquoted.count)
    csv.field_size_limit(ROW_LIMIT)
    reader = csv.reader(chain(top[start:], lines), delimiter=separator, strict=True)
    rows = (cells for cells in reader if "".join(cells).strip())
    header, line, long_cells = [name.strip() for name in next(rows, [])], start + 1, 0
    require(all(n == 1 for name, n in Counter(map(str.lower, header)).items() if name), "a column is named twice")
    try:
        for row in rows:
            line = start + reader.line_num
            fits = len(row) >= len(header) and not any(row[len(header) :])
            require(fits, f"line {line} does not fit the header {header!s:.200}")
            is_spaced = separator + " " in top[start] and {cell[0] for cell in row[1:] if cell} == {" "}
            require(not is_spaced, f"spaces follow {separator!r}. Remove them, or if they are text, only the header's")
            long_cells += sum("\n" in cell for cell in row)
            yield {name: cell for name, cell in zip(header, row) if name}
    except csv.Error as error:
        raise ValueError(f"look for a stray quote after line {line}: {error}") from None
    if long_cells:
        say(f"{long_cells} quoted cells span several lines. If none should, look for a stray quote")


def header_line(lines: list[str], names: set[str]) -> int:
    """The first line with text. But above an empty row stands a title, if the row below looks more like a header."""

    def looks(i: int) -> tuple[bool, bool]:
        cells = re.findall(r'"[^"]+"|[^,;|"\s][^,;|\t\n]*', lines[i].lower())
        return any(cell.strip('" ') in names for cell in cells), len(cells) > 1

    filled = [i for i, line in enumerate(lines) if not re.fullmatch(r'("?sep=.)?[\s,;|"]*', line)]
    has_gap = len(filled) > 1 and filled[1] > filled[0] + 1
    return max(filled[:2], key=looks) if has_gap else min(filled, default=0)
