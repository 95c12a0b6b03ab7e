"""How much of a reward model's accuracy is length, from the scores that `reward_model.py --max_steps 0` wrote.

python benchmarks/experiments/length_bias.py runs/tldr-scores
"""

import json
import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import transformers
import tyro
import yaml


@dataclass
class Args:
    run: tyro.conf.Positional[Path]
    tolerance: int = 5  # Texts are of near-equal length if they differ by at most this many tokens.


class Pair(NamedTuple):
    score_gap: float  # chosen less rejected
    length_gap: int


def accuracy(gaps: list[float]) -> str:
    """A tie counts half."""
    if not gaps:
        return "no pairs"
    share = statistics.mean(0.5 if gap == 0 else float(gap > 0) for gap in gaps)
    return f"{100 * share:.1f}% ± {100 * math.sqrt(share * (1 - share) / len(gaps)):.1f}"


def main(args: Args) -> None:
    model = yaml.safe_load((args.run / "args.yaml").read_bytes())["model_name_or_path"]
    encode = transformers.AutoTokenizer.from_pretrained(model).encode
    pairs = [
        Pair(row["chosen_score"] - row["rejected_score"], len(encode(row["chosen"])) - len(encode(row["rejected"])))
        for row in map(json.loads, (args.run / "samples.jsonl").read_text().splitlines())
    ]
    near = [pair for pair in pairs if abs(pair.length_gap) <= args.tolerance]
    for name, some in {"all": pairs, f"within {args.tolerance} tokens": near}.items():
        by_score, by_length = accuracy([x.score_gap for x in some]), accuracy([x.length_gap for x in some])
        print(f"{name}: {len(some)} pairs, accuracy {by_score}, longer wins {by_length}")


if __name__ == "__main__":
    main(tyro.cli(Args))
