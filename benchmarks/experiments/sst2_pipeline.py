"""The three stages on SST-2's human labels. A classifier that no stage saw is the judge.

The stages hold nothing out. All figures come from the validation file, which none of them reads.

    python benchmarks/experiments/sst2_pipeline.py --sst2 sst2 --output_dir runs/sst2
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

import judge
import ppo
import rlhf_run
import sft
import sst2
from sst2 import JUDGE


@dataclass
class Args:
    sst2: Path  # A folder with SST-2's train.csv and validation.csv.
    output_dir: Path  # A stage that has finished there is not run again.
    base: str = "distilbert/distilgpt2"
    judge: str = JUDGE
    pairs: int = 1600
    episodes: int = 640


def stage(script: Any, start: str, rows: list[dict], folder: Path, **flags: Any) -> str:
    if not (folder / "model.safetensors").exists():
        flags |= {"model_name_or_path": start, "dataset_name": sst2.write(folder.with_suffix(".jsonl"), rows)}
        script.main(script.Args(**flags, output_dir=str(folder), save_steps=0))
    return str(folder)


def main(args: Args) -> None:
    out, train = args.output_dir, sst2.read(args.sst2, "train")
    out.mkdir(parents=True, exist_ok=True)
    start = stage(sft, args.base, sst2.demonstrations(train), out / "sft", batch_size=32, learning_rate=1e-4)
    flags: dict[str, Any] = {"batch_size": 16, "learning_rate": 1e-4, "warmup_steps": 5, "eval_samples": 0}
    runner = rlhf_run.load("reward_model")  # the script alone takes no pair without a prompt
    reward = stage(runner, start, sst2.pairs(train)[: args.pairs], out / "reward", **flags)
    flags |= {"batch_size": 32, "warmup_steps": 2, "total_episodes": args.episodes, "reward_model_path": reward}
    flags |= {"num_ppo_epochs": 1, "num_mini_batches": 2, "response_length": 16, "temperature": 1.0, "kl_coef": 0.1}
    tuned = stage(ppo, start, [{"prompt": sst2.opening(row)} for row in train], out / "ppo", **flags)

    pairs = sst2.pairs(sst2.read(args.sst2, "validation"))
    chosen, rejected = (judge.classify(reward, [pair[side] for pair in pairs]) for side in ("chosen", "rejected"))
    longer = sum(len(pair["chosen"]) > len(pair["rejected"]) for pair in pairs) / len(pairs)
    print(f"Right on {(chosen > rejected).float().mean():.1%} of {len(pairs)} pairs. The longer wins {longer:.1%}.")
    openings = sst2.write(out / "openings.jsonl", [{"prompt": x} for x in sst2.unseen_openings(args.sst2)])
    for model in (start, tuned):
        judge.main(judge.Args(model, Path(openings), reference=start, judge=args.judge))


if __name__ == "__main__":
    main(tyro.cli(Args, use_underscores=True))
