"""Run TRL and our scripts in turn on the same models, rows, precision and optimiser steps.

python benchmarks/speed/compare.py --pairs tldr_pairs.jsonl
"""

import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import torch
import transformers
import tyro

from measure import Trainee, Turn, our_script, product_rate, spread
from peers import peer_python
from workloads import ENDLESS, WORKLOADS, Workload, make_rows, make_scorer, our_flags, useful_flops


@dataclass
class Args:
    only: str = "ABCDEF"
    """The workloads to run."""
    rounds: int = 3
    pairs: Path | None = None
    """JSON Lines of TL;DR comparisons with prompt, chosen and rejected. Without it, F is left out."""
    mode: Literal["compare", "tune", "scale"] = "compare"
    """`tune` times the peer's candidate settings. `scale` times our scripts at one and at ten times the batch."""
    without_onednn: bool = False
    """Also time our scripts with RLHF_ONEDNN=0, which matters on AMD processors only."""
    gpu: bool = False
    """Compare times on a GPU, under bf16 autocast. TRL takes the whole batch in one pass. A is left out."""


class Contest:
    """One workload's inputs, in a scratch folder, and either side's process on them. A turn is a pass over the rows."""

    def __init__(self, work: Workload, pairs: Path | None, folder: Path) -> None:
        self.work, self.folder = work, folder
        self.rows, self.scorer = make_rows(work, pairs), make_scorer(work, folder / "scorer")
        self.file = folder / "rows.jsonl"
        self.file.write_text("".join(json.dumps(row) + "\n" for row in self.rows))

    def ours(self, work: Workload, **environment: str) -> Trainee:
        flags = our_flags(work, self.scorer) | {"dataset_name": self.file}
        return our_script(work.script, flags, Path(tempfile.mkdtemp(dir=self.folder)), **environment)

    def peer(self, work: Workload) -> Trainee:
        driver = Path(__file__).with_name("trl_value_head.py" if work.release == "0.11.4" else "trl_trainers.py")
        folder = tempfile.mkdtemp(dir=self.folder)
        job = asdict(work) | {"rows": str(self.file), "scorer": self.scorer, "output_dir": folder, "steps": ENDLESS}
        return Trainee([peer_python(work.release), driver, json.dumps(job)], Path(folder))


class Round(NamedTuple):
    ours: Turn
    theirs: Turn
    product_rate: float  # FLOP/s, around our turn


def tokens(turn: Turn, work: Workload) -> int:
    """Real tokens trained on, or in PPO generated."""
    return round(sum(x.get("train/tokens") or x["objective/response_length"] * work.batch_size for x in turn.metrics))


def pace(turn: Turn, work: Workload) -> float:
    """Tokens a second."""
    return tokens(turn, work) / turn.seconds


def optimising_seconds(turn: Turn) -> float:
    return sum(step.get("time/optimise", 0) for step in turn.metrics) or turn.seconds


def compare(name: str, contest: Contest, count: int, without_onednn: bool) -> None:
    work, rounds, plain_speeds = contest.work, [], []
    flops = useful_flops(work, contest.rows)
    with contest.peer(work) as peer, contest.ours(work) as ours, contest.ours(work, RLHF_ONEDNN="0") as plain:
        for _ in range(1 + count):
            theirs = peer.turn(work.steps)
            before, own, after = product_rate(), ours.turn(work.steps), product_rate()
            rounds.append(Round(own, theirs, (before + after) / 2))
            if without_onednn:
                plain_speeds.append(pace(plain.turn(work.steps), work) / pace(theirs, work))
        peak, their_peak = ours.gigabytes(), peer.gigabytes()
    del rounds[0], plain_speeds[:1]  # the first round starts the processes and warms them up
    share = median(flops / optimising_seconds(x.ours) / x.product_rate for x in rounds)
    cells = [
        name,
        spread([pace(x.ours, work) / pace(x.theirs, work) for x in rounds], "×"),
        spread(plain_speeds, "×") if without_onednn else "",
        f"{median(x.ours.seconds for x in rounds):.1f} / {median(x.theirs.seconds for x in rounds):.1f}",
        f"{tokens(rounds[0].ours, work):,} / {tokens(rounds[0].theirs, work):,}",
        f"{peak / their_peak:.2f}×",
        f"{peak:.2f} / {their_peak:.2f}",
        f"{share:.0%} of {median(x.product_rate for x in rounds) / 1e9:.0f}",
    ]
    print("|", " | ".join(cells), "|")


def compare_on_gpu(name: str, contest: Contest, rounds: int) -> None:
    """Steps are so short here that a turn is ten passes over the rows."""
    work = replace(contest.work, gpu=True, micro_batch=contest.work.batch_size)
    with contest.peer(work) as peer, contest.ours(work) as ours:
        own_rates, their_rates = [], []
        for _ in range(1 + rounds):
            own_rates.append(pace(ours.turn(10 * work.steps), work))
            their_rates.append(pace(peer.turn(10 * work.steps), work))
    del own_rates[0], their_rates[0]
    speed = spread([own / theirs for own, theirs in zip(own_rates, their_rates)], "×")
    print(f"{name}: {speed}, at {median(own_rates):,.0f} / {median(their_rates):,.0f} tokens a second")


def tune(name: str, contest: Contest) -> None:
    """PPO takes one epoch here, since the settings concern each epoch alike."""
    for size in contest.work.candidates:
        with contest.peer(replace(contest.work, micro_batch=size, epochs=1)) as peer:
            peer.turn(contest.work.steps)
            before, seconds, after = product_rate(), peer.turn(contest.work.steps).seconds, product_rate()
            figures = f"{seconds:.1f} s at {(before + after) / 2e9:.0f} GFLOP/s, {peer.gigabytes():.2f} GB"
        print(f"{name}, micro-batches of {size}: {figures}")


def scale(name: str, contest: Contest, rounds: int) -> None:
    """The same rows in ten steps and in one."""
    work = replace(contest.work, epochs=1)
    with contest.ours(work) as small, contest.ours(replace(work, batch_size=10 * work.batch_size)) as large:
        times = [10 * large.turn(1).seconds / small.turn(10).seconds for _ in range(1 + rounds)][1:]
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
    if args.mode == "compare" and not args.gpu:
        print("| Work | Speed | Without oneDNN | Seconds, ours / TRL | Tokens | Peak memory | GB | Share of GFLOP/s |")
        print("|---" * 8 + "|")
    for name, work in WORKLOADS.items():
        if name not in args.only.upper() or (name == "F" and not args.pairs) or (name == "A" and args.gpu):
            continue
        with tempfile.TemporaryDirectory() as folder:
            contest = Contest(replace(work, steps=10) if args.mode == "scale" else work, args.pairs, Path(folder))
            if args.mode == "tune":
                tune(name, contest)
            elif args.mode == "scale":
                scale(name, contest, args.rounds)
            elif args.gpu:
                compare_on_gpu(name, contest, args.rounds)
            else:
                compare(name, contest, args.rounds, args.without_onednn)


if __name__ == "__main__":
    main(tyro.cli(Args))
