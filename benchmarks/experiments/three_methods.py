"""Score against KL for PPO, DPO and GRPO, each trained by its plain script on the same task.

The task is a toy form of writing positive reviews. There are 32 words, of which 8 are good. A prompt is three words.
SFT teaches a tiny model to respond with six random words. The score is the number of good words in the response.

Every method gets the same number of scored responses. PPO and GRPO sample theirs as they train. DPO's come from the SFT
model, in pairs, and a pair's winner is drawn by the Bradley-Terry model. So DPO and PPO have the same optimum.
A seed that is not shown chooses the learning rate for each method and beta. Plain transformers measures every policy.

    python benchmarks/experiments/three_methods.py --output_dir runs/three-methods
"""

import io
import itertools
import json
import random
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
import tyro
from matplotlib.figure import Figure

import dpo
import grpo
import judge
import ppo
import sft

GOOD = [f"good{i}" for i in range(8)]
WORDS = [*GOOD, *(f"dull{i}" for i in range(24))]
LENGTH = 6  # words in a response
MAX_TOKENS = LENGTH + 1  # with EOS
METHODS = {"PPO": ppo, "DPO": dpo, "GRPO": grpo}


@dataclass
class Args:
    output_dir: Path  # A new or empty folder.
    seeds: tuple[int, ...] = (0, 1, 2)  # Each has its own first weights, data and SFT.
    betas: tuple[float, ...] = (2.0, 1.0, 0.5, 0.25)  # The weights of the KL penalty.
    learning_rates: tuple[float, ...] = (3e-4, 1e-3, 3e-3, 1e-2)  # Each method tries these at each beta.
    responses: int = 4096  # Scored responses for each run.
    eval_prompts: int = 512  # Prompts that no stage trains on. Each gets one response.


class Point(NamedTuple):
    kl: float
    score: float


def reward(responses: list[str]) -> list[int]:
    """Words after the sixth earn nothing."""
    return [sum(word in GOOD for word in response.split()[:LENGTH]) for response in responses]


def best_possible(beta: float) -> Point:
    """The optimum pi_ref * exp(score / beta), if pi_ref draws each word uniformly."""
    before = np.array([len(GOOD), len(WORDS) - len(GOOD)]) / len(WORDS)  # the chances of a good word, and a dull one
    after = before * np.exp([1 / beta, 0])
    after /= after.sum()
    return Point(LENGTH * float(after @ np.log(after / before)), LENGTH * float(after[0]))


def make_model(folder: Path, seed: int) -> None:
    vocabulary = {word: i for i, word in enumerate(["<eos>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<eos>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=0, tie_word_embeddings=False)
    torch.manual_seed(seed)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def train(script: Any, start: Path, rows: list[dict], output: Path, **flags: Any) -> Path:
    data = output.parent / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags |= {"model_name_or_path": str(start), "dataset_name": str(data), "output_dir": str(output)}
    with redirect_stdout(io.StringIO()):
        script.main(script.Args(**flags, dtype="float32", micro_batch_tokens=4096, eval_samples=0, save_steps=0))
    data.unlink()
    return output


class Task:
    """One seed's prompts, SFT model and pairs."""

    def __init__(self, seed: int, args: Args) -> None:
        self.seed, self.args, self.folder = seed, args, args.output_dir / f"seed-{seed}"
        generator = random.Random(seed)
        prompts = [" ".join(words) for words in itertools.product(WORDS, repeat=3)]
        generator.shuffle(prompts)
        self.unseen = prompts[: args.eval_prompts]
        self.prompts = prompts[args.eval_prompts :][: args.responses // 2]  # one for each pair

        make_model(self.folder / "random", seed)
        rows = [
            {"prompt": prompt, "completion": " " + " ".join(generator.choices(WORDS, k=LENGTH))}
            for prompt in generator.choices(self.prompts, k=2 * args.responses)
        ]
        flags = {"batch_size": 64, "learning_rate": 1e-2, "seed": seed}
        self.start = train(sft, self.folder / "random", rows, self.folder / "sft", **flags)
        self.pairs = self.label_pairs(self.prompts, generator)

    def sample(self, policy: Path, prompts: list[str]) -> list[dict]:
        torch.manual_seed(self.seed)
        model, reference = (judge.load(transformers.AutoModelForCausalLM, str(x)) for x in (policy, self.start))
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.start)
        return judge.continuations(model, reference, tokenizer, prompts, MAX_TOKENS)

    def label_pairs(self, prompts: list[str], generator: random.Random) -> list[dict]:
        """The first response wins with the chance sigmoid(its score - the other's)."""
        texts = [" " + sample["text"] for sample in self.sample(self.start, prompts + prompts)]
        pairs = []
        for prompt, first, second in zip(prompts, texts, texts[len(prompts) :]):
            ours, theirs = reward([first, second])
            first_wins = generator.random() < 1 / (1 + np.exp(theirs - ours))
            chosen, rejected = (first, second) if first_wins else (second, first)
            pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        return pairs

    def measure(self, policy: Path) -> Point:
        samples = self.sample(policy, self.unseen)
        scores = reward([sample["text"] for sample in samples])
        return Point(mean(sample["own"] - sample["ref"] for sample in samples), mean(scores))

    def run(self, method: str, beta: float, rate: float) -> Point:
        """A step takes 64 responses. Other flags keep the script's defaults."""
        flags: dict[str, Any] = {"learning_rate": rate, "seed": self.seed}
        if method == "DPO":
            rows = self.pairs
            flags |= {"beta": beta, "batch_size": 32}
        else:
            rows = [{"prompt": prompt} for prompt in self.prompts]
            flags |= {"kl_coef": beta, "batch_size": 64, "total_episodes": self.args.responses}
            flags |= {"reward_fn": f"{__file__}:reward", "response_length": MAX_TOKENS, "temperature": 1.0}
        point = self.measure(train(METHODS[method], self.start, rows, self.folder / f"{method}-{beta}-{rate}", **flags))
        print(f"seed {self.seed}, {method}, beta {beta}, rate {rate}: {describe(point)}", flush=True)
        return point


def describe(point: Point) -> str:
    return f"score {point.score:.2f} at KL {point.kl:.2f}"


def run_tuned(tuning: Task, tasks: list[Task], method: str, beta: float) -> list[Point]:
    """Run each task with the rate that gives the highest score - beta * KL on the `tuning` task."""
    points = {rate: tuning.run(method, beta, rate) for rate in tuning.args.learning_rates}
    best = max(points, key=lambda rate: points[rate].score - beta * points[rate].kl)
    return [task.run(method, beta, best) for task in tasks]


def save_figure(results: dict[str, np.ndarray], path: Path) -> None:
    """A method's results are (betas, seeds, 2). Each run is a dot, and a line joins the means of the seeds."""
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    panel = figure.subplots()
    limit = np.array([best_possible(beta) for beta in np.geomspace(100, 0.05, 100)])
    panel.plot(*limit.T, color="gray", linestyle="dashed", label="best possible")
    for (method, points), marker in zip(results.items(), "os^"):
        (line,) = panel.plot(*points.mean(1).T, label=method, marker=marker)
        panel.scatter(points[..., 0], points[..., 1], color=line.get_color(), marker=marker, s=14, alpha=0.45)
    panel.set(xlabel="KL from the SFT model (nats per response)", ylabel="score on unseen prompts (of 6)")
    panel.grid(alpha=0.3)
    panel.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main(args: Args) -> None:
    if any(args.output_dir.glob("*")):
        sys.exit(f"error: {args.output_dir} is not empty: choose another --output_dir")
    tuning = Task(max(args.seeds) + 1, args)
    tasks = [Task(seed, args) for seed in args.seeds]
    results = {method: np.array([run_tuned(tuning, tasks, method, beta) for beta in args.betas]) for method in METHODS}

    save_figure(results, args.output_dir / "three_methods.png")
    print(f"\nMeans of the seeds. The SFT models score {mean(task.measure(task.start).score for task in tasks):.2f}.")
    for i, beta in enumerate(args.betas):
        cells = [f"{method} {describe(Point(*points[i].mean(0)))}" for method, points in results.items()]
        print(f"beta {beta}: {', '.join(cells)}, optimum {describe(best_possible(beta))}")


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    main(tyro.cli(Args, description=__doc__, use_underscores=True))
