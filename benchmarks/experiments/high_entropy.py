"""Do the fifth of the tokens with the highest entropy carry the learning (Wang et al. 2025, arXiv:2506.01939)?

From each seed's SFT model of recipes/parity, GRPO trains on all tokens, on that fifth, or on the rest. The last two use
recipes/variants/high_entropy.diff. A finished run is not repeated.

    python benchmarks/experiments/high_entropy.py --output_dir runs/parity
"""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from recipes.parity import run
from rlhf_report import Group, read_run, table_text

ROOT = Path(__file__).parents[2]


@dataclass
class Args:
    output_dir: Path
    seeds: tuple[int, ...] = (0, 1, 2)


def main(args: Args) -> None:
    args.output_dir.mkdir(parents=True, exist_ok=True)
    copy = args.output_dir / "grpo_high_entropy.py"
    subprocess.run(["patch", "-o", copy, ROOT / "grpo.py", ROOT / "recipes/variants/high_entropy.diff"], check=True)

    groups = [Group(label, []) for label in ("all tokens", "top 20%", "other 80%")]
    for seed in args.seeds:
        folder = args.output_dir / f"seed-{seed}"
        run.run_sft(folder, seed)
        folders = [
            run.run_rl(folder, "grpo", seed),
            run.run_rl(folder, "high-entropy", seed, copy, train_on="high"),
            run.run_rl(folder, "low-entropy", seed, copy, train_on="low"),
        ]
        for group, result in zip(groups, folders):
            group.runs.append(read_run(result))

    run.save_figure(groups, args.output_dir / "high_entropy.png")
    print(f"\n{table_text(groups)}\n")
    for group in groups:
        for seed, trained in zip(args.seeds, group.runs):
            print(f"{group.label}, seed {seed}: {run.summary(run.read_curve(trained.folder))}")


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    main(tyro.cli(Args, description=__doc__, use_underscores=True))
