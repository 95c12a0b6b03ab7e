"""What a run costs beside its steps, in SFT on chats: the start, a resume, an evaluation and a checkpoint.

python benchmarks/speed/overheads.py
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import tyro

from measure import ROOT, Trainee, our_side, spread
from peers import peer_python
from workloads import ENDLESS, common_words

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Args:
    chats: int = 100_000
    eval_chats: int = 64
    rounds: int = 3


def write_chats(path: Path, count: int) -> str:
    """One to three exchanges each, with turns of 5 to 60 tokens."""
    rng, words = random.Random(count), common_words(MODEL)
    with path.open("w") as file:
        for _ in range(count):
            roles = ["user", "assistant"] * rng.randint(1, 3)
            turns = [{"role": x, "content": "".join(rng.choices(words, k=rng.randint(5, 60))).strip()} for x in roles]
            print(json.dumps({"messages": turns}), file=file)
    return str(path)


def ours(rows: str, folder: Path, way: str = "runner", **flags: object) -> Trainee:
    common = {"model_name_or_path": MODEL, "dataset_name": rows, "batch_size": 1, "max_steps": ENDLESS}
    return our_side(way, "sft", common | {"eval_samples": 0, "save_steps": 0} | flags, folder)


def peer(rows: str, folder: Path, config: dict, **extras: object) -> Trainee:
    job = {"script": "sft", "model": MODEL, "rows": rows, "output_dir": str(folder), "steps": ENDLESS, "gpu": False}
    job |= {"batch_size": 1, "micro_batch": 1, "response_length": 0, "is_cached": True, **extras}
    job["config"] = {"train_sampling_strategy": "random"} | config
    folder.mkdir(exist_ok=True)
    command = [peer_python("1.20.0"), Path(__file__).with_name("trl_trainers.py"), json.dumps(job)]
    return Trainee(command, folder, HF_DATASETS_CACHE=str(folder.parent / "cache"))


def seconds(command: list) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def show(name: str, rounds: list[list[float]]) -> None:
    """Each round has our seconds and TRL's."""
    own, other = map(median, zip(*rounds))
    print(f"| {name} | {own:.1f} | {other:.1f} | {spread([b / a for a, b in rounds], '×')} |", flush=True)


def time_starts(rows: str, root: Path) -> dict[str, list[float]]:
    """Each side is stopped once its third step is logged, when the checkpoint of step 2 is whole and the last."""
    saving, firsts, resumes = {"save_strategy": "steps", "save_steps": 2}, [], []
    for side in (ours(rows, root / "ours", save_steps=2), peer(rows, root / "peer", saving)):
        with side:
            firsts.append(side.turn(1))
            side.turn(2)
    for side in (ours(rows, root / "ours", save_steps=2, resume=True), peer(rows, root / "peer", saving, resume=True)):
        side.metrics.write_text("")
        with side:
            resumes.append(side.turn(1))
    with ours(rows, root / "plain", "script") as side:
        plain = [side.turn(1), firsts[1]]
    return {"To step 1 with `python`": plain, "To step 1 with the runner": firsts, "The same on resuming": resumes}


def time_steps(name: str, sides: list[Trainee], rounds: int) -> None:
    with sides[0], sides[1]:
        times = [[side.turn(1) for side in sides] for _ in range(2 + rounds)][2:]
    show(name, times)


def main(args: Args) -> None:
    os.environ |= {"THP_MEM_ALLOC_ENABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    print("| | Our seconds | TRL's | Speed |\n|---|---|---|---|")
    helps = [[sys.executable, ROOT / "sft.py", "--help"], [peer_python("1.20.0").with_name("trl"), "sft", "--help"]]
    show("`--help`", [[*map(seconds, helps)] for _ in range(args.rounds)])
    with tempfile.TemporaryDirectory() as scratch:
        root, count = Path(scratch), args.eval_chats
        few = write_chats(root / "few.jsonl", count)
        config = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 1}
        sides = [ours(few, root / "a", eval_steps=1, eval_samples=count, eval_dataset_name=few)]
        time_steps("A step and an evaluation", [*sides, peer(few, root / "b", config, evaluates=True)], args.rounds)
        config = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
        sides = [ours(few, root / "c", save_steps=1), peer(few, root / "d", config)]
        time_steps("A step and a checkpoint", sides, args.rounds)
        chats, starts = write_chats(root / "chats.jsonl", args.chats), []
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory() as folder:  # so that each round begins with no cache
                starts.append(time_starts(chats, Path(folder)))
        for name in starts[0]:
            show(name, [x[name] for x in starts])


if __name__ == "__main__":
    main(tyro.cli(Args, use_underscores=True))
