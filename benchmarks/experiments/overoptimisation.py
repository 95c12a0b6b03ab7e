"""Against a learnt reward, does the true score rise and then fall (Gao et al. 2022, arXiv:2210.10760)?

The policy starts with random weights, and writes 12 words of a vocabulary of 32. Half of the words are good. The true
score is the number of different good words, so a repeat earns nothing. It labels pairs of the first policy's responses,
a reward model learns from those, and GRPO trains against the reward model with no KL penalty. The true score is only
logged. As a control, one run trains on the true score itself.

    python benchmarks/experiments/overoptimisation.py --output_dir runs/overoptimisation
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
import tyro

import rlhf_run
from rlhf_report import Group, draw, read_run

GOOD = [f"good{i}" for i in range(16)]
WORDS = ["<eos>", "go", *GOOD, *(f"dull{i}" for i in range(14))]
LENGTH = 12
TRUE_SCORE = "eval/extra/true_score"
QUICK: dict[str, Any] = {"dtype": "float32", "micro_batch_tokens": 4096, "save_steps": 0}
# The runner evaluates on a file of its own, and logs the true score beside the reward.
grpo, reward_model = rlhf_run.load("grpo"), rlhf_run.load("reward_model")


@dataclass
class Args:
    output_dir: Path  # A new or empty folder.
    seeds: tuple[int, ...] = (0, 1, 2)  # Each has its own first weights, pairs and reward models.
    pairs: tuple[int, ...] = (256, 4096)  # A reward model is trained on each of these numbers of pairs.
    total_episodes: int = 6400
    eval_samples: int = 256  # Responses in each evaluation.


def true_score(response: str) -> int:
    return len(set(response.split()) & set(GOOD))


def true_reward(responses: list[str], log_extra: Callable) -> list[int]:
    scores = [true_score(response) for response in responses]
    log_extra("true_score", scores)
    return scores


def only_log(responses: list[str], log_extra: Callable) -> list[int]:
    """It adds nothing to the reward model's score."""
    true_reward(responses, log_extra)
    return [0] * len(responses)


def write_rows(path: Path, rows: list[dict]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_model(folder: Path, seed: int) -> None:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="go"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder)
    sizes = {"vocab_size": len(WORDS), "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=0)
    torch.manual_seed(seed)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def run_grpo(folder: Path, name: str, seed: int, **changes: Any) -> Path:
    """There is one prompt, so an evaluation is fresh responses to it."""
    prompts = write_rows(folder / "prompts.jsonl", [{"prompt": "go"}])
    flags: dict = QUICK | {"model_name_or_path": str(folder / "random"), "reward_fn": f"{__file__}:true_reward"}
    flags |= {"dataset_name": prompts, "eval_dataset_name": prompts, "eval_steps": 5}
    flags |= {"response_length": LENGTH, "stop_token": "none", "temperature": 1.0}
    flags |= {"batch_size": 64, "kl_coef": 0.0, "learning_rate": 2e-3, "lr_scheduler_type": "constant"}
    grpo.main(grpo.Args(**flags | changes, seed=seed, output_dir=str(folder / name)))
    return folder / name


def label_pairs(responses: list[str]) -> list[dict]:
    """The response with the higher true score is chosen. Ties are left out."""
    ranked = [sorted(pair, key=true_score) for pair in zip(responses[::2], responses[1::2])]
    return [{"prompt": "go", "chosen": b, "rejected": a} for a, b in ranked if true_score(a) < true_score(b)]


def train_reward_model(folder: Path, pairs: list[dict], unseen: list[dict], seed: int) -> Path:
    output = folder / f"reward-model-{len(pairs)}"
    flags: dict = QUICK | {"model_name_or_path": str(folder / "random"), "normalize_on": "all", "normalize_std": True}
    flags |= {"batch_size": 32, "num_train_epochs": 4, "learning_rate": 2e-3}
    flags["dataset_name"] = write_rows(folder / f"pairs-{len(pairs)}.jsonl", pairs)
    flags["eval_dataset_name"] = write_rows(folder / "unseen-pairs.jsonl", unseen)
    reward_model.main(reward_model.Args(**flags, seed=seed, output_dir=str(output)))
    return output


def run_seed(folder: Path, seed: int, args: Args) -> dict[str, Path]:
    make_model(folder / "random", seed)
    needed = max(args.pairs) + args.eval_samples
    sampled = run_grpo(folder, "samples", seed, total_episodes=0, eval_group_size=3 * needed)  # with room for ties
    pairs = label_pairs([sample["response"] for sample in read_run(sampled).final_samples])
    unseen, pairs = pairs[: args.eval_samples], pairs[args.eval_samples :]

    runs = {}
    flags: dict[str, Any] = {"total_episodes": args.total_episodes, "eval_group_size": args.eval_samples}
    for count in args.pairs:
        model = train_reward_model(folder, pairs[:count], unseen, seed)
        learnt = {"reward_model_path": str(model), "reward_fn": f"{__file__}:only_log"}
        runs[f"{count:,} pairs"] = run_grpo(folder, f"grpo-{count}", seed, **flags | learnt)
    runs["the true score"] = run_grpo(folder, "grpo-true", seed, **flags)
    return runs


def main(args: Args) -> None:
    if any(args.output_dir.glob("*")):
        sys.exit(f"error: {args.output_dir} is not empty: choose another --output_dir")
    seeds = [run_seed(args.output_dir / f"seed-{seed}", seed, args) for seed in args.seeds]
    groups = [Group(label, [read_run(runs[label]) for runs in seeds]) for label in seeds[0]]

    figure = draw(groups, y=["eval/reward_model_score", TRUE_SCORE], x="episode")
    figure.axes[0].set_ylabel("reward model's score")
    figure.axes[1].set_ylabel("true score")
    figure.savefig(args.output_dir / "overoptimisation.png", dpi=100)
    for group in groups:
        for seed, run in zip(args.seeds, group.runs):
            rows = run.evaluations
            points = {"start": rows[0], "peak": max(rows, key=lambda row: row[TRUE_SCORE]), "end": rows[-1]}
            scores = [f"{name} {row[TRUE_SCORE]:.2f} at KL {row['eval/kl']:.1f}" for name, row in points.items()]
            print(f"{group.label}, seed {seed}, true score: {', '.join(scores)}")


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    main(tyro.cli(Args, description=__doc__, use_underscores=True))
