"""Read a run's folder: of any script, of any release, and also while it trains."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

import yaml

SCRIPT_LINE = re.compile(r'^SCRIPT = "(\w+)"', re.MULTILINE)
# Early releases kept no copy of the script. The first of these flags or metrics that a run has tells which it was.
MARKS = {"vf_coef": "ppo", "group_size": "grpo", "scores": "RL", "margin": "dpo", "accuracy": "reward_model"}
MARKS |= {"perplexity": "sft"}
LEADING_STEP = re.compile(rb'\{"step": (\d+),')
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class ReportError(Exception):
    """Input that the user must correct."""


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal, reorder a line, or fail to be encoded."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


@dataclass
class Run:
    folder: Path
    flags: dict[str, Any]  # empty if they are not known
    code: dict[str, str]  # the copies of the script and of the hooks, by file name
    metrics: list[dict]  # a row for each step. The evaluation before training is the eval/* of a step 0

    @cached_property
    def logged(self) -> set[str]:
        """The metrics that have a number in some step."""
        names = set().union(*self.metrics)
        return {name for name in names if any(is_number(row.get(name)) for row in self.metrics)}

    @cached_property
    def script(self) -> str:
        """The name of the script that was run or copied. It is empty if the folder does not tell."""
        if match := SCRIPT_LINE.search(self.code.get("script.py", "")):
            return match[1]
        names = {*self.flags, *(name.partition("/")[2] for name in self.logged)}
        return next((script for mark, script in MARKS.items() if mark in names), "")

    @cached_property
    def evaluations(self) -> list[dict]:
        return [row for row in self.metrics if any(name.startswith("eval/") for name in row)]

    @property
    def last_step(self) -> int:
        return step_of(self.metrics[-1]) if self.metrics else 0

    @property
    def evaluated_step(self) -> int:
        """A step's samples are written before its metrics, so those of this step are complete."""
        return step_of(self.evaluations[-1]) if self.evaluations else 0

    @property
    def planned_steps(self) -> int:
        """0 if the flags do not tell, as when they count epochs."""
        episodes, batch_size = self.flags.get("total_episodes"), self.flags.get("batch_size")
        if isinstance(episodes, int) and isinstance(batch_size, int) and batch_size > 0:
            return math.ceil(episodes / batch_size)
        steps = self.flags.get("max_steps")
        return steps if isinstance(steps, int) else 0

    @cached_property
    def is_finished(self) -> bool:
        """A run that ends, even by a `break`, evaluates its last step and then saves its model in its folder."""
        if not self.metrics or (self.evaluations and self.evaluated_step < self.last_step):
            return False
        if self.last_step == 0 or 0 < self.planned_steps <= self.last_step:
            return True
        every = self.flags.get("eval_steps")
        if not isinstance(every, int):  # the folder is another program's
            return not self.planned_steps
        if self.evaluations and (every == 0 or self.last_step % every):  # only the end explains this evaluation
            return True
        logged_at = (self.folder / "metrics.jsonl").stat().st_mtime  # an older model is from before a resume
        return any(path.stat().st_mtime >= logged_at for path in self.folder.glob("model*.safetensors"))

    @cached_property
    def samples(self) -> dict[int, list[dict]]:
        return read_samples(self.folder / "samples.jsonl", self.evaluated_step)

    @property
    def first_samples(self) -> list[dict]:
        """Those from before training, in a run that trains."""
        return self.samples.get(0, []) if self.last_step else []

    @property
    def final_samples(self) -> list[dict]:
        return self.samples.get(self.last_step, []) if self.is_finished else []


def step_of(row: dict) -> int:
    return int(row["step"]) if is_number(row.get("step")) else 0


def by_prompt(samples: list[dict]) -> dict[str, list[dict]]:
    prompts: dict[str, list[dict]] = {}
    for sample in samples:
        if "prompt" in sample or "prompt_id" in sample:
            prompts.setdefault(str(sample.get("prompt_id") or sample.get("prompt")), []).append(sample)
    return prompts


def numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                yield number, line


def parse(path: Path, number: int, line: bytes) -> dict | None:
    """None for the half of a last line that a run in progress has written."""
    try:
        row = json.loads(line)
    except ValueError:
        if not line.endswith(b"\n") and b"\r" not in line:
            return None
        row = None
    if not isinstance(row, dict):
        raise ReportError(f"line {number} of {path} is not a JSON object")
    if isinstance(row.get("step"), str):
        raise ReportError(f"line {number} of {path} has text as its step, where a number belongs")
    return row


def read_rows(path: Path) -> list[dict]:
    return [row for number, line in numbered_lines(path) if (row := parse(path, number, line))]


def read_samples(path: Path, last_step: int) -> dict[int, list[dict]]:
    """The samples of step 0, and of the latest step up to `last_step`. The file may be huge, so no others are kept."""
    if not path.is_file():
        return {}
    kept: dict[int, list[tuple[int, bytes]]] = {}
    for number, line in numbered_lines(path):
        match = LEADING_STEP.match(line)
        step = int(match[1]) if match else step_of(parse(path, number, line) or {})
        if step > last_step:
            continue
        if step not in kept and step > 0:
            kept = {0: kept[0]} if 0 in kept else {}
        kept.setdefault(step, []).append((number, line))
    return {step: [row for entry in lines if (row := parse(path, *entry))] for step, lines in kept.items()}


def with_start(rows: list[dict]) -> list[dict]:
    """The evaluation before training is logged in step 1 as initial/*. It becomes the eval/* of a step 0."""
    first = rows[0] if rows else {}
    start = {name.replace("initial/", "eval/", 1): x for name, x in first.items() if name.startswith("initial/")}
    zeros = {name: 0 for name in ("step", "episode", "elapsed") if name in first}
    return [zeros | start, *rows] if start else rows


def read_flags(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        flags = yaml.safe_load(path.read_bytes()) or {}
    except (yaml.YAMLError, ValueError):
        flags = None
    if not isinstance(flags, dict):
        raise ReportError(f"{path} must have lines of NAME: VALUE")
    return {str(flag): value for flag, value in flags.items()}


def code_name(file: str) -> str:
    """`script` for script.py, and for the script_after_0000012.py that a resume keeps of an edit."""
    return re.sub(r"(_after_\d+)?\.py$", "", file)


def read_run(folder: Path | str) -> Run:
    folder = Path(folder)
    if not (folder / "metrics.jsonl").is_file():
        inside = sorted(folder.glob("*/metrics.jsonl"))
        example = f", such as {inside[0].parent}" if inside else ""
        raise ReportError(f"{folder} has no metrics.jsonl: give a run's --output_dir{example}")
    flags = read_flags(folder / "args.yaml")
    kept = {"script", "reward_fn", "preprocess", "tool_fn", *flags}  # a hook's copy is named for its flag
    copies = [path for path in sorted(folder.glob("*.py")) if code_name(path.name) in kept]
    code = {path.name: path.read_text(encoding="utf-8-sig", errors="backslashreplace") for path in copies}
    return Run(folder, flags, code, with_start(read_rows(folder / "metrics.jsonl")))
