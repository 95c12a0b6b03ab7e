"""The six workloads: their models, their rows, our flags, and the arithmetic that they cannot do without."""

import json
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

GPT2, PYTHIA = "distilbert/distilgpt2", "EleutherAI/pythia-70m"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENDLESS = 10_000  # steps: the benchmark ends both processes when it has seen enough


class Span(NamedTuple):
    shortest: int
    longest: int


@dataclass
class Workload:
    script: str
    release: str
    model: str
    batch_size: int
    steps: int
    """In one pass over the rows."""
    lengths: Span | None
    """The range of a prompt's or a text's tokens. None stands for the real pairs of --pairs."""
    response_length: int = 0
    micro_batch: int = 1
    """The peer's rows per forward pass: the fastest of the candidates, by `--mode tune`."""
    candidates: tuple[int, ...] = (1, 2, 8)
    epochs: int = 4
    gpu: bool = False


SCORING = partial(Workload, "reward_model", "1.20.0", PYTHIA, batch_size=8, steps=2)
WITH_HEAD = partial(Workload, "ppo", "0.11.4", steps=1)
WITH_CRITIC = partial(Workload, "ppo", "1.12.0", steps=1)
WORKLOADS = {
    "A": WITH_HEAD(GPT2, batch_size=32, lengths=Span(2, 10), response_length=16, micro_batch=32, candidates=(16, 32)),
    "B": WITH_CRITIC(GPT2, batch_size=16, lengths=Span(8, 64), response_length=32, micro_batch=4, candidates=(4, 16)),
    "C": WITH_CRITIC(
        PYTHIA, batch_size=8, lengths=Span(100, 400), response_length=48, micro_batch=2, candidates=(2, 8)
    ),
    "D": Workload("sft", "1.20.0", PYTHIA, batch_size=8, steps=2, lengths=Span(30, 400)),
    "E": SCORING(lengths=Span(30, 400)),
    "F": SCORING(lengths=None, candidates=(1, 2)),
}


def make_rows(work: Workload, pairs: Path | None) -> list[dict]:
    """Texts of random whole-word tokens, so that both sides tokenise them to the drawn length."""
    rng, count = random.Random(0), work.batch_size * work.steps
    if work.lengths is None:
        assert pairs is not None
        rows = rng.sample([json.loads(line) for line in pairs.read_text(encoding="utf-8").splitlines()], count)
        return [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    words = [word for word in map(tokenizer.decode, range(300, 3000)) if word[0] == " " and word[1:].isalpha()]
    columns = {"ppo": ["prompt"], "sft": ["text"], "reward_model": ["chosen", "rejected"]}[work.script]
    return [{name: "".join(rng.choices(words, k=rng.randint(*work.lengths))) for name in columns} for _ in range(count)]


def make_scorer(work: Workload, folder: Path) -> str:
    """The reward model and critic of B and C: the policy's body under a random head."""
    if work.release != "1.12.0":
        return SENTIMENT
    torch.manual_seed(0)
    auto = transformers.AutoModelForSequenceClassification
    auto.from_pretrained(work.model, num_labels=1, dtype=torch.float32).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(work.model).save_pretrained(folder)
    return str(folder)


def our_flags(work: Workload, scorer: str) -> dict[str, Any]:
    flags = {"model_name_or_path": work.model, "batch_size": work.batch_size, "learning_rate": 3e-6}
    flags |= {"dtype": "bfloat16" if work.gpu else "float32", "eval_samples": 0, "save_steps": 0}
    if work.script != "ppo":  # the peer clips, and does not normalise its scores
        return (
            flags
            | {"max_steps": ENDLESS, "max_grad_norm": 1}
            | ({} if work.script == "sft" else {"normalize_on": "none"})
        )
    flags |= {"total_episodes": work.batch_size * ENDLESS, "response_length": work.response_length}
    flags |= {"reward_model_path": scorer, "num_ppo_epochs": work.epochs, "temperature": 1, "stop_token": "none"}
    return flags | ({"reward_label": 1} if scorer == SENTIMENT else {"value_model_path": scorer})


def useful_flops(work: Workload, rows: list[dict]) -> int:
    """Of the optimisation phase: 6 per weight and real token, with the output head at scored tokens only.

    Attention scores and padding are not counted, and a pair's common opening counts once.
    """
    config = transformers.AutoConfig.from_pretrained(work.model)
    encode = transformers.AutoTokenizer.from_pretrained(work.model).encode
    body, head = 12 * config.hidden_size**2 * config.num_hidden_layers, config.vocab_size * config.hidden_size
    if work.script == "sft":
        return 6 * (body + head) * sum(len(encode(row["text"])) for row in rows)
    if work.script == "reward_model":
        pairs = [(encode(row["chosen"]), encode(row["rejected"])) for row in rows]
        common = sum(next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), 0) for a, b in pairs)
        return 6 * body * (sum(len(a) + len(b) + 2 for a, b in pairs) - common)
    tokens = sum(len(encode(row["prompt"])) + work.response_length - 1 for row in rows)
    bodies = 2 if work.release == "1.12.0" else 1
    return 6 * work.epochs * (bodies * body * tokens + head * len(rows) * work.response_length)
