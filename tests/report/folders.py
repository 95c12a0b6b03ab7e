"""Run folders that are written by hand, and ways to read a report on them."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path
from statistics import fmean

import yaml

from rlhf_report import read_groups
from rlhf_report.command import Args, main
from rlhf_report.table import sections


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def folder(name, rows=({"step": 1, "y": 1},), files=None, **flags):
    """Without flags it has only its metrics, like a folder of some other program."""
    path = Path(name)
    path.mkdir(parents=True)
    write_rows(path / "metrics.jsonl", rows)
    if flags:
        (path / "args.yaml").write_text(yaml.safe_dump(flags | {"output_dir": name}))
        (path / "script.py").write_text("pass\n")
    for file, text in (files or {}).items():
        (path / file).write_text(text)
    return path


def logged_mean(prompts):
    return fmean(x for scores in prompts for x in scores if x is not None)


def scored(name, after, before=None, prefix="p", files=None, **flags):
    """An RL run of two steps. `after` and `before` have a list of scores for each prompt."""
    samples = []
    for step, prompts in {0: before or [], 2: after}.items():
        for i, scores in enumerate(prompts):
            samples += [{"step": step, "prompt": f"{prefix}{i}", "response": "r", "score": x} for x in scores]
    rows = [{"step": 1} | ({"initial/scores": logged_mean(before)} if before else {})]
    rows.append({"step": 2, "eval/scores": logged_mean(after)})
    path = folder(name, rows, files, **{"seed": 0} | flags)
    write_rows(path / "samples.jsonl", samples)
    return path


def table(*folders, labels=()):
    return [section for own in sections(read_groups(folders, labels)).values() for section in own]


def cells(section):
    """By row, and then by column."""
    titles, *rows = section.rows
    return {row[0].strip(): dict(zip(titles[1:], row[1:])) for row in rows}


def numbers(text):
    return [float(x) for x in re.findall(r"[-+]?\d+\.\d+", text)]


class Page(HTMLParser):
    """The report's page, as a browser would parse it."""

    def __init__(self, *folders, **options):
        super().__init__()
        self.tags, self.texts = [], []
        main(Args(tuple(map(Path, folders)), **{"y": ("step",)} | options))
        self.feed(Path("report.html").read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)
