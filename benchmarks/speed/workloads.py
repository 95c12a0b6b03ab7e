"""The workloads: their models, their rows, and our flags."""

import json
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

GPT2, PYTHIA = "distilbert/distilgpt2", "EleutherAI/pythia-70m"
SMOL = "HuggingFaceTB/SmolLM2-135M"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GROUP_SIZE = 8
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
    """In one epoch."""
    lengths: Span | None
    """The range of a prompt's or a text's tokens. None stands for the real pairs of --pairs."""
    response_length: int = 0
    micro_batch: int = 1
    """The peer's rows per forward pass: the fastest of the candidates, by `--mode tune`."""
    candidates: tuple[int, ...] = (1, 2, 8)
    epochs: int = 4
    gpu: bool = False
    kl_coef: float = 0.04
    """GRPO's."""
    use_peft: bool = False
    stops: bool = False
    """Whether a response ends at a line break. Otherwise all have the full length."""


WITH_HEAD = partial(Workload, "ppo", "0.11.4", steps=1)
WITH_CRITIC = partial(Workload, "ppo", "1.12.0", steps=1)
GROUPS = partial(Workload, "grpo", "1.20.0", GPT2, steps=1)
MIDDLING = partial(GROUPS, batch_size=16, lengths=Span(32, 64), response_length=64, micro_batch=4, candidates=(4, 16))
WORKLOADS = {
    "A": WITH_HEAD(GPT2, batch_size=32, lengths=Span(2, 10), response_length=16, micro_batch=32, candidates=(16, 32)),
    "B": WITH_CRITIC(GPT2, batch_size=16, lengths=Span(8, 64), response_length=32, micro_batch=4, candidates=(4, 16)),
    "D": Workload("sft", "1.20.0", PYTHIA, batch_size=8, steps=2, lengths=Span(30, 400)),
    "E": Workload("reward_model", "1.20.0", PYTHIA, batch_size=8, steps=2, lengths=Span(30, 400)),
    "I": GROUPS(batch_size=16, lengths=Span(200, 200), response_length=16, micro_batch=16, candidates=(4, 16)),
    "J": GROUPS(batch_size=8, lengths=Span(16, 16), response_length=200, micro_batch=8, candidates=(2, 8)),
    "K": Workload("dpo", "1.20.0", PYTHIA, batch_size=8, steps=1, lengths=None, candidates=(1, 2)),
    "L": Workload("grpo", "1.20.0", SMOL, 16, 1, Span(16, 64), 128, micro_batch=4, candidates=(4, 16), stops=True),
    "M": MIDDLING(kl_coef=0.0),
    "N": MIDDLING(use_peft=True),
}


def common_words(model: str) -> list[str]:
    """Each is one token, with its leading space."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return [word for word in map(tokenizer.decode, range(300, 3000)) if word[0] == " " and word[1:].isalpha()]


def make_rows(work: Workload, pairs: Path | None) -> list[dict]:
    """Texts of random whole-word tokens, so that both sides tokenise them to the drawn length."""
    rng, count = random.Random(1), work.batch_size * work.steps
    if work.lengths is None:
        assert pairs is not None
        rows = rng.sample([json.loads(line) for line in pairs.read_text(encoding="utf-8").splitlines()], count)
        return [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in rows]
    words, ending = common_words(work.model), ". The" if work.stops else ""  # which prose is to follow
    columns = {"sft": ["text"], "reward_model": ["chosen", "rejected"], "dpo": ["prompt", "chosen", "rejected"]}
    names, count = columns.get(work.script, ["prompt"]), count // GROUP_SIZE if work.script == "grpo" else count

    def text(lengths: Span) -> str:
        return "".join(rng.choices(words, k=rng.randint(*lengths))) + ending

    rows = [{name: text(work.lengths) for name in names} for _ in range(count)]
    return [row | {"prompt": rng.choice(words)} for row in rows] if work.script == "reward_model" else rows


def length_reward(responses: list[str], **_: Any) -> list[float]:
    return [float(len(response)) for response in responses]


def make_scorer(work: Workload, folder: Path) -> str:
    """The reward model and critic of B: the policy's body under a random head."""
    if work.release != "1.12.0":
        return SENTIMENT
    torch.manual_seed(0)
    auto = transformers.AutoModelForSequenceClassification
    auto.from_pretrained(work.model, num_labels=1, pad_token_id=188, dtype=torch.float32).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(work.model).save_pretrained(folder)
    return str(folder)


def make_policy(work: Workload, folder: Path) -> str:
    """If responses stop at a line break, our copy of the model has that as a stop token, as the peer's has."""
    if not work.stops:
        return work.model
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    model.generation_config.eos_token_id = tokenizer.encode("\n")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def our_flags(work: Workload, policy: str, scorer: str) -> dict[str, Any]:
    """Like the peer, our scripts clip gradients, except in PPO."""
    flags = {"model_name_or_path": policy, "batch_size": work.batch_size, "learning_rate": 3e-6}
    flags |= {"dtype": "bfloat16" if work.gpu else "float32", "eval_samples": 0}
    if not work.response_length:
        return flags | {"num_train_epochs": ENDLESS, "max_grad_norm": 1}
    flags |= {"total_episodes": work.batch_size * ENDLESS, "response_length": work.response_length}
    flags |= {"temperature": 1, "stop_token": "eos" if work.stops else "none"}
    if work.script == "grpo":
        flags |= {"kl_coef": work.kl_coef} | ({"use_peft": True} if work.use_peft else {})
        return flags | {"group_size": GROUP_SIZE, "reward_fn": f"{__file__}:length_reward", "max_grad_norm": 1}
    flags |= {"reward_model_path": scorer, "num_ppo_epochs": work.epochs}
    return flags | ({"reward_label": "POSITIVE"} if scorer == SENTIMENT else {"value_model_path": scorer})
