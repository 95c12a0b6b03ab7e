"""How many episodes do on-policy distillation, GRPO and rejection sampling need to reach 95% on unseen parity prompts?

It reads the folder of parity.py. All three start from a seed's SFT model, and the teacher is that seed's GRPO model,
whose own episodes are not counted. Each method tries the same constant learning rates on the first seed, and its best
is run on the others. A run is evaluated after every step, and ends at the target. A finished run is not repeated.

    python benchmarks/experiments/parity_methods.py --parity runs/parity
"""

import math
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import tyro

from recipes.parity import run

ROOT = Path(__file__).parents[2]
METHODS = ("distillation", "grpo", "rejection_sampling")


@dataclass
class Args:
    parity: Path  # The --output_dir of parity.py. The new runs go beside its own.
    seeds: tuple[int, ...] = (0, 1, 2)
    learning_rates: tuple[float, ...] = (3e-4, 1e-3, 3e-3)
    target: float = 0.95
    total_episodes: int = 5120  # Give up after this many.


class ReachedTarget(Exception):
    pass


def write_script(method: str, folder: Path) -> Path:
    """A copy of grpo.py with the method's diff applied."""
    path = folder / f"{method}.py"
    path.write_bytes((ROOT / "grpo.py").read_bytes())
    if method != "grpo":
        subprocess.run(["patch", path, ROOT / f"recipes/variants/{method}.diff"], check=True)
    return path


@contextmanager
def stopping_at(target: float, script: ModuleType) -> Iterator[None]:
    """Inside it, the script's evaluation ends the run at the target."""
    evaluate = script.evaluate

    def evaluate_or_stop(training: Any, models: Any, rows: list, prefix: str) -> dict:
        metrics = evaluate(training, models, rows, prefix)
        if metrics[f"{prefix}/scores"] >= target:
            raise ReachedTarget
        return metrics

    with mock.patch.object(script, "evaluate", evaluate_or_stop), suppress(ReachedTarget):
        yield


def episodes_needed(method: str, rate: float, seed: int, args: Args) -> float:
    """Infinite, if the run never reaches the target."""
    folder, name = args.parity / f"seed-{seed}", f"{method}-{rate}"
    flags: dict = {"learning_rate": rate, "lr_scheduler_type": "constant", "total_episodes": args.total_episodes}
    if method == "distillation":
        flags["ref_model_path"] = str(folder / "grpo")
    if not (folder / name / "finished").exists():
        path = write_script(method, args.parity)
        with stopping_at(args.target, run.load_script(path).module):
            run.run_rl(folder, name, seed, path, eval_steps=1, **flags)
        (folder / name / "finished").touch()
    return min((x.episodes for x in run.read_curve(folder / name) if x.accuracy >= args.target), default=math.inf)


def main(args: Args) -> None:
    first, *others = args.seeds
    table = [["method", *(f"seed {first} at {rate}" for rate in args.learning_rates), "best rate"]]
    table[0] += [f"seed {seed}" for seed in others]
    for method in METHODS:
        tuning = {rate: episodes_needed(method, rate, first, args) for rate in args.learning_rates}
        best = min(tuning, key=lambda rate: tuning[rate])
        repeats = [episodes_needed(method, best, seed, args) for seed in others]
        table.append([method, *map(str, [*tuning.values(), best, *repeats])])
    print(f"Episodes to reach {args.target:.0%} (inf: not within {args.total_episodes})")
    print("\n".join(" | ".join(row) for row in table))


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    main(tyro.cli(Args, description=__doc__, use_underscores=True))
