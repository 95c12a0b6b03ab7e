"""Run TRL and our scripts in turn on the same models, rows, precision and optimiser steps.

python benchmarks/speed/compare.py --pairs tldr_pairs.jsonl
"""

import json
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Literal

import torch
import transformers
import tyro

from measure import Trainee, our_script, spread
from peers import peer_python
from workloads import ENDLESS, WORKLOADS, Workload, make_rows, make_scorer, our_flags, with_prompt


@dataclass
class Args:
    only: str = "ABCDEFGH"
    """The workloads to run."""
    rounds: int = 3
    pairs: Path | None = None
    """JSON Lines of TL;DR comparisons with prompt, chosen and rejected. Without it, F is left out."""
    mode: Literal["compare", "tune", "scale"] = "compare"
    """`tune` times the peer's candidate settings. `scale` times a full script at one and at ten times the batch."""
    without_onednn: bool = False
    """Also time the short scripts with RLHF_ONEDNN=0, which matters on AMD processors only."""
    gpu: bool = False
    """Compare times on a GPU, under bf16 autocast. TRL takes the whole batch at once. A is left out."""


class Contest:
    """One workload's inputs, in a scratch folder, and either side's process on them. A turn is one epoch."""

    def __init__(self, work: Workload, pairs: Path | None, folder: Path) -> None:
        self.work, self.folder = work, folder
        self.rows, self.scorer = make_rows(work, pairs), make_scorer(work, folder / "scorer")

    def write(self, rows: list[dict]) -> str:
        path = Path(tempfile.mkdtemp(dir=self.folder), "rows.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def ours(self, work: Workload, kind: str, **environment: str) -> Trainee:
        rows = [*map(with_prompt, self.rows)] if kind == "short" else self.rows
        flags = our_flags(work, self.scorer, kind) | {"dataset_name": self.write(rows)}
        return our_script(work.scripts[kind], flags, Path(tempfile.mkdtemp(dir=self.folder)), **environment)

    def peer(self, work: Workload) -> Trainee:
        driver = Path(__file__).with_name("trl_value_head.py" if work.release == "0.11.4" else "trl_trainers.py")
        folder = tempfile.mkdtemp(dir=self.folder)
        job = asdict(work) | {"rows": self.write(self.rows), "scorer": self.scorer, "output_dir": folder}
        return Trainee([peer_python(work.release), driver, json.dumps(job | {"steps": ENDLESS})], Path(folder))


def compare(name: str, contest: Contest, args: Args) -> None:
    """All sides train on the same tokens, or generate equally many, so speed is a ratio of times."""
    work, steps = contest.work, contest.work.steps
    if args.gpu:  # steps are so short there that a turn is ten epochs
        work, steps = replace(work, gpu=True, micro_batch=work.batch_size), 10 * steps
    sides = {"TRL": contest.peer(work)} | {kind: contest.ours(work, kind) for kind in work.scripts}
    if args.without_onednn and "short" in sides:
        sides["short, without oneDNN"] = contest.ours(work, "short", RLHF_ONEDNN="0")
    with ExitStack() as running:
        for side in sides.values():
            running.enter_context(side).turn(steps)  # which starts the process and warms it up
        rounds = [{kind: side.turn(steps) for kind, side in sides.items()} for _ in range(args.rounds)]
        for kind, side in sides.items():
            speed, seconds = spread([x["TRL"] / x[kind] for x in rounds], "×"), median(x[kind] for x in rounds)
            memory = f"{side.gigabytes():.2f} GB, {side.gigabytes() / sides['TRL'].gigabytes():.2f}×"
            print(f"| {name} | {kind} | {speed} | {seconds:.1f} | {memory} |")


def tune(name: str, contest: Contest) -> None:
    """PPO takes one epoch here, since the settings concern each epoch alike."""
    work = replace(contest.work, epochs=1)
    with ExitStack() as running:
        peers = {size: running.enter_context(contest.peer(replace(work, micro_batch=size))) for size in work.candidates}
        rounds = [{size: peer.turn(work.steps) for size, peer in peers.items()} for _ in range(3)][1:]
        for size, peer in peers.items():
            print(
                f"{name}, micro-batches of {size}: {spread([x[size] for x in rounds], ' s')}, {peer.gigabytes():.2f} GB"
            )


def scale(name: str, contest: Contest, rounds: int) -> None:
    """The same rows in ten steps and in one."""
    work = replace(contest.work, epochs=1)
    larger, kind = replace(work, batch_size=10 * work.batch_size), [*work.scripts][-1]
    with contest.ours(work, kind) as small, contest.ours(larger, kind) as large:
        times = [10 * large.turn(1) / small.turn(10) for _ in range(1 + rounds)][1:]
        memory = f"{large.gigabytes():.2f} GB against {small.gigabytes():.2f}"
    print(f"{name} at ten times the batch: a step takes {spread(times, '×')}, and {memory}")


def main(args: Args) -> None:
    if args.gpu and (args.mode != "compare" or not torch.cuda.is_available()):
        sys.exit("error: --gpu needs a GPU, and goes with --mode compare only")
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # the peer gets our huge pages too
    os.environ |= {} if args.gpu else {"CUDA_VISIBLE_DEVICES": ""}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if args.mode == "compare":
        print("| Workload | Script | Speed against TRL | Seconds | Peak host memory |\n" + "|---" * 5 + "|")
    for name, work in WORKLOADS.items():
        if name not in args.only.upper() or (name == "F" and not args.pairs) or (name == "A" and args.gpu):
            continue
        with tempfile.TemporaryDirectory() as folder:
            contest = Contest(replace(work, steps=10) if args.mode == "scale" else work, args.pairs, Path(folder))
            if args.mode == "tune":
                tune(name, contest)
            elif args.mode == "scale":
                scale(name, contest, args.rounds)
            else:
                compare(name, contest, args)


if __name__ == "__main__":
    main(tyro.cli(Args))
