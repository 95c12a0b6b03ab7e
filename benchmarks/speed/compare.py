"""Run TRL, our scripts and the runner in turn on the same models, rows, precision and optimiser steps.

python benchmarks/speed/compare.py --pairs tldr_pairs.jsonl
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict, dataclass, replace
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import Any, Literal
from unittest import mock

import torch
import transformers
import tyro

import rlhf_run
from measure import ROOT, Trainee, our_side, spread
from peers import peer_python
from rlhf_run.run.steps import Run
from workloads import ENDLESS, WORKLOADS, Workload, make_policy, make_rows, make_scorer, our_flags


@dataclass
class Args:
    only: str = "".join(WORKLOADS)
    """The workloads to run."""
    rounds: int = 3
    pairs: Path | None = None
    """JSON Lines of TL;DR comparisons with prompt, chosen and rejected. Without it, K is left out."""
    mode: Literal["compare", "tune", "scale", "products"] = "compare"
    """`tune` times the peer's candidate settings. `scale` times the runner at one and at ten times the batch.
    `products` gives the share of our step that is matrix products."""
    peer: bool = True
    """Time TRL."""
    baseline: Path | None = None
    """Also time `python SCRIPT` in this other checkout of the project."""
    onednn: bool = False
    """Also time our sides with RLHF_ONEDNN=0, which is how they run on most processors."""
    gpu: bool = False
    """Compare times on a GPU, under bf16 autocast. TRL takes the whole batch at once. A is left out."""


PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "mkldnn::_linear_pointwise")


class Contest:
    """One workload's inputs, in a scratch folder, and either side's process on them. A turn is one epoch."""

    def __init__(self, work: Workload, pairs: Path | None, folder: Path) -> None:
        self.work, self.folder = work, folder
        self.rows, self.scorer = make_rows(work, pairs), make_scorer(work, folder / "scorer")
        self.policy = make_policy(work, folder / "policy")

    def write(self, rows: list[dict]) -> str:
        path = Path(tempfile.mkdtemp(dir=self.folder), "rows.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def ours(self, work: Workload, way: str = "runner", tree: Path = ROOT, **environment: str) -> Trainee:
        flags = our_flags(work, self.policy, self.scorer) | {"dataset_name": self.write(self.rows)}
        return our_side(way, work.script, flags, Path(tempfile.mkdtemp(dir=self.folder)), tree, **environment)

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
    others = {"TRL": contest.peer(work)} if args.peer else {}
    if args.baseline:
        others["the baseline"] = contest.ours(work, "script", args.baseline)
    ways = ["runner"] if work.use_peft else ["runner", "script"]
    own = {way: contest.ours(work, way) for way in ways}
    if args.onednn:
        own |= {f"{way} without oneDNN": contest.ours(work, way, RLHF_ONEDNN="0") for way in ways}
    with ExitStack() as running:
        for side in (others | own).values():
            running.enter_context(side).turn(steps)  # which starts the process and warms it up
        rounds = [{kind: side.turn(steps) for kind, side in (others | own).items()} for _ in range(args.rounds)]
        sides = others | own
        for kind, other in [*product(own, others), *([("script", "runner")] if "script" in own else [])]:
            speed = spread([x[other] / x[kind] for x in rounds], "×")
            seconds = " / ".join(f"{median(x[side] for x in rounds):.1f}" for side in (kind, other))
            memory = f"{own[kind].gigabytes():.2f} GB, {own[kind].gigabytes() / sides[other].gigabytes():.2f}×"
            print(f"| {name} | {kind} against {other} | {speed} | {seconds} | {memory} |")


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
    with contest.ours(work) as small, contest.ours(replace(work, batch_size=10 * work.batch_size)) as large:
        times = [10 * large.turn(1) / small.turn(10) for _ in range(1 + rounds)][1:]
        memory = f"{large.gigabytes():.2f} GB against {small.gigabytes():.2f}"
    print(f"{name} at ten times the batch: a step takes {spread(times, '×')}, and {memory}")


def products(name: str, contest: Contest) -> None:
    """An epoch is timed, and the next is profiled, since the profiler slows all else down."""
    work, script = contest.work, rlhf_run.load(contest.work.script)
    profiler, steps, seconds = torch.profiler.profile(), Run.steps, []

    def three_epochs(run: Any, *inputs: Any) -> Iterator[int]:
        remaining = steps(run, *inputs)
        for context in (ExitStack(), ExitStack(), profiler):
            began = time.perf_counter()
            with context:
                yield from islice(remaining, work.steps)
            seconds.append(time.perf_counter() - began)

    flags = our_flags(work, contest.policy, contest.scorer)
    flags |= {"dataset_name": contest.write(contest.rows), "save_steps": 0}
    torch.set_flush_denormal(True)
    with mock.patch.object(Run, "steps", three_epochs), redirect_stdout(None):
        script.main(script.Args(**flags, output_dir=str(contest.folder / "run")))
    spent = sum(event.self_cpu_time_total for event in profiler.key_averages() if event.key in PRODUCTS) / 1e6
    print(f"{name}: matrix products take {spent / seconds[1]:.0%} of a step")


def main(args: Args) -> None:
    if args.gpu and (args.mode != "compare" or not torch.cuda.is_available()):
        sys.exit("error: --gpu needs a GPU, and goes with --mode compare only")
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # the peer gets our huge pages too
    os.environ |= {} if args.gpu else {"CUDA_VISIBLE_DEVICES": ""}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if args.mode == "compare":
        print("| Workload | Sides | Speed | Seconds | Peak host memory |\n" + "|---" * 5 + "|")
    for name, work in WORKLOADS.items():
        if name not in args.only.upper() or not (work.lengths or args.pairs) or (name == "A" and args.gpu):
            continue
        with tempfile.TemporaryDirectory() as folder:
            contest = Contest(replace(work, steps=10) if args.mode == "scale" else work, args.pairs, Path(folder))
            if args.mode == "tune":
                tune(name, contest)
            elif args.mode == "products":
                products(name, contest)
            elif args.mode == "scale":
                scale(name, contest, args.rounds)
            else:
                compare(name, contest, args)


if __name__ == "__main__":
    main(tyro.cli(Args))
