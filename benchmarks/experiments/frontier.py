"""Estimate the best score that any policy can have at each KL, and write it as a run that plot.py can draw.

The optimum at a given beta is pi_ref * exp(score / beta), normalised for each prompt. Reweighting n samples of the
reference estimates it, but can never show a KL above log(n): the estimate holds at small KL only.

    python benchmarks/experiments/frontier.py --prompts prompts.jsonl --output_dir runs/best-possible
"""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
import tyro
from torch import Tensor

from judge import classify, continuations, load


@dataclass
class Args:
    prompts: Path
    """JSON Lines with a `prompt` in each."""
    output_dir: Path
    reference: str = "distilbert/distilgpt2"
    reward_model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    label: int = 1
    num_prompts: int = 24
    samples: int = 32
    """For each prompt."""
    response_length: int = 16


def trade_off(scores: Tensor, beta: float) -> dict[str, float]:
    """From the reference's scores, (prompts, samples)."""
    weights = (scores / beta).softmax(1)
    kl = math.log(scores.shape[1]) - torch.special.entr(weights).sum(1)
    return {"beta": beta, "objective/kl": kl.mean().item(), "objective/scores": (weights * scores).sum(1).mean().item()}


def main(args: Args) -> None:
    args.output_dir.mkdir(parents=True)
    torch.manual_seed(0)
    prompts = [json.loads(line)["prompt"] for line in args.prompts.read_text(encoding="utf-8").splitlines()]
    prompts = [prompt for prompt in random.Random(0).sample(prompts, args.num_prompts) for _ in range(args.samples)]
    model = load(transformers.AutoModelForCausalLM, args.reference)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.reference)
    rows = continuations(model, model, tokenizer, prompts, args.response_length)
    scores = classify(args.reward_model, [prompt + row["text"] for prompt, row in zip(prompts, rows)])[:, args.label]
    points = [trade_off(scores.view(-1, args.samples), beta) for beta in (100, 8, 4, 2, 1, 0.5, 0.25)]
    (args.output_dir / "metrics.jsonl").write_text("".join(json.dumps(point) + "\n" for point in points))


if __name__ == "__main__":
    main(tyro.cli(Args))
