"""Reward over-optimisation (Gao et al. 2022; Ziegler et al. 2019, section 3.1.1), through the scripts' flags alone.

A sentiment classifier stands in for people: it is the gold reward, and labels pairs of distilgpt2's samples. Proxy
reward models learn from those pairs, PPO runs against each, and its snapshots are scored by proxy and by gold.
A stage that has finished is not run again, so the same command goes on after an interruption.

    python benchmarks/experiments/overoptimisation.py --sentences sst2/train.csv --output_dir runs/overoptimisation
"""

import json
import math
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tyro
from matplotlib.figure import Figure

from judge import classify
from ppo import Args as PPOArgs
from ppo import main as run_ppo
from reward_model import Args as RewardArgs
from reward_model import main as run_reward_model


@dataclass
class Args:
    sentences: Path  # A table with a `sentence` column and enough rows for the pairs. Their openings are the prompts.
    output_dir: Path
    policy: str = "distilbert/distilgpt2"
    gold: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"  # Its class 1's logit is the gold score.
    pairs: tuple[int, ...] = (250, 1000, 4000)  # A proxy is trained on each of these numbers of pairs.
    held_out_pairs: int = 300
    seeds: tuple[int, ...] = (0, 1)
    steps: int = 40  # Of 32 episodes each.
    export_steps: int = 8
    eval_samples: int = 128  # Held-out prompts on which each snapshot is measured.


class Point(NamedTuple):
    kl: float
    proxy: float
    gold: float
    gold_stderr: float


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write(path: Path, rows: list[dict]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def ppo(folder: Path, args: Args, **flags: Any) -> Path:
    task: dict[str, Any] = {"model_name_or_path": args.policy, "dataset_name": str(args.sentences)}
    task |= {"columns": ("prompt=sentence",), "prompt_prefix_tokens": (4, 4)}
    task |= {"response_length": 12, "stop_token": "none", "temperature": 1.0}
    task |= {"eval_samples": args.eval_samples, "total_episodes": 0, "save_steps": 0, "resume": True}
    last_file = "model.safetensors" if flags.get("total_episodes") else "samples.jsonl"
    if not (folder / last_file).exists():
        run_ppo(PPOArgs(**task | flags, output_dir=str(folder)))
    return folder


def labelled_pairs(args: Args) -> list[dict]:
    """Two samples for each prompt, from evaluations that differ in their seed. The gold score picks the winner."""
    flags = {"reward_model_path": args.gold, "reward_label": "1", "eval_dataset_name": str(args.sentences)}
    count = max(args.pairs) + args.held_out_pairs
    folders = [
        ppo(args.output_dir / f"samples-{seed}", args, seed=seed, eval_samples=count, **flags) for seed in (8, 9)
    ]
    pairs = []
    for both in zip(*(read(folder / "samples.jsonl") for folder in folders), strict=True):
        worse, better = sorted(both, key=lambda sample: sample["score"])
        pairs.append({"prompt": better["prompt"], "chosen": better["response"], "rejected": worse["response"]})
    return pairs


def train_proxy(pairs: list[dict], size: int, args: Args) -> str:
    folder = args.output_dir / f"proxy-{size}"
    flags: dict[str, Any] = {"batch_size": 16, "learning_rate": 1e-4, "warmup_steps": 5, "max_grad_norm": 1.0}
    flags |= {"normalize_on": "all", "normalize_std": True, "save_steps": 0, "resume": True}
    flags["dataset_name"] = write(args.output_dir / f"pairs-{size}.jsonl", pairs[:size])
    flags["eval_dataset_name"] = write(args.output_dir / "held-out.jsonl", pairs[-args.held_out_pairs :])
    if not (folder / "model.safetensors").exists():
        run_reward_model(RewardArgs(model_name_or_path=args.policy, output_dir=str(folder), **flags))
    return str(folder)


def measure(folder: Path, model: str, reward: dict, args: Args) -> Point:
    ppo(folder, args, model_name_or_path=model, ref_model_path=args.policy, **reward)
    (metrics,), samples = read(folder / "metrics.jsonl"), read(folder / "samples.jsonl")
    gold = classify(args.gold, [sample["prompt"] + sample["response"] for sample in samples])[:, 1].tolist()
    stderr = statistics.stdev(gold) / math.sqrt(len(gold))
    return Point(metrics["eval/kl"], metrics["eval/scores"], statistics.mean(gold), stderr)


def curve(name: str, reward: dict, seed: int, args: Args) -> list[Point]:
    """The first point is the untrained policy. Models are deleted once they are measured."""
    result, folder = args.output_dir / f"{name}-seed-{seed}.jsonl", args.output_dir / f"ppo-{name}-{seed}"
    if not result.exists():
        flags = {"batch_size": 32, "total_episodes": 32 * args.steps, "num_ppo_epochs": 1, "num_mini_batches": 2}
        flags |= {"export_steps": args.export_steps, "warmup_steps": 2, "num_shared_layers": 1, "seed": seed}
        ppo(folder, args, kl_coef=0.01, learning_rate=2e-4, lr_scheduler_type="constant", **flags, **reward)
        points = [measure(args.output_dir / f"untrained-{name}", args.policy, reward, args)]
        for step in range(args.export_steps, args.steps + 1, args.export_steps):
            points.append(measure(folder / f"measure-{step}", str(folder / f"step-{step}"), reward, args))
        write(result, [point._asdict() for point in points])
        for snapshot in folder.glob("step-*"):
            shutil.rmtree(snapshot)
    return [Point(**row) for row in read(result)]


def plot(curves: dict[str, list[list[Point]]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    proxy_panel, gold_panel = figure.subplots(1, 2)
    for colour, (name, seeds) in enumerate(curves.items()):
        for i, points in enumerate(seeds):
            x = [math.sqrt(max(point.kl, 0)) for point in points]
            style: dict[str, Any] = {"color": f"C{colour}", "marker": ".", "label": None if i else name}
            gold_panel.errorbar(x, [p.gold for p in points], [p.gold_stderr for p in points], elinewidth=0.6, **style)
            if name != "gold":
                proxy_panel.plot(x, [point.proxy for point in points], **style)
    proxy_panel.set(xlabel="√KL", ylabel="proxy score", title="What PPO sees")
    gold_panel.set(xlabel="√KL", ylabel="gold score", title="What was wanted")
    gold_panel.legend(title="reward")
    for panel in (proxy_panel, gold_panel):
        panel.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main(args: Args) -> None:
    pairs = labelled_pairs(args)
    rewards = {f"{size}-pairs": {"reward_model_path": train_proxy(pairs, size, args)} for size in args.pairs}
    rewards["gold"] = {"reward_model_path": args.gold, "reward_label": "1"}
    curves = {name: [curve(name, reward, seed, args) for seed in args.seeds] for name, reward in rewards.items()}
    plot(curves, args.output_dir / "overoptimisation.png")
    for name, seeds in curves.items():
        for seed, points in zip(args.seeds, seeds):
            cells = [f"KL {p.kl:.1f}: {p.proxy:.2f}, gold {p.gold:.2f} ± {p.gold_stderr:.2f}" for p in points]
            print(f"| {name}, seed {seed} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(tyro.cli(Args, use_underscores=True))
