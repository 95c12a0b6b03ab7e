"""Whether a policy still ends its responses after RL against a reward model, under each rule for those that do not.

A tiny random model learns the help desk of recipes/tiny. Each seed has a reward model of its own.

    python benchmarks/experiments/stopping.py
"""

import io
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean
from typing import Any

import tokenizers
import torch
import transformers
import tyro

import grpo
import ppo
import reward_model
import sft

REPLIES, PAIRS = (Path(__file__).parents[2] / "recipes/tiny" / name for name in ("replies.jsonl", "pairs.jsonl"))
RULES: dict[str, dict] = {
    "the default": {},
    "no rule": {"missing_eos_penalty": None},
    "a score of -1": {"missing_eos_score": -1.0},
}


def make_model(folder: Path) -> str:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    texts = ["".join(json.loads(line).values()) for line in REPLIES.read_text().splitlines()]
    core.train_from_iterator(texts, tokenizers.trainers.WordLevelTrainer(special_tokens=["<unk>", "<eos>"]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", unk_token="<unk>")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(initializer_range=0.2, **shape)  # at the usual 0.02, no rule is needed here
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def train(script: Any, start: str, rows: Path, root: str, **flags: Any) -> str:
    flags |= {"model_name_or_path": start, "dataset_name": str(rows), "output_dir": tempfile.mkdtemp(dir=root)}
    with redirect_stdout(io.StringIO()):
        script.main(script.Args(**flags, save_steps=0))
    return flags["output_dir"]


def last_five_steps(folder: str, key: str) -> float:
    return mean(json.loads(line)[key] for line in Path(folder, "metrics.jsonl").read_text().splitlines()[-5:])


def main(seeds: int = 5) -> None:
    with tempfile.TemporaryDirectory() as root:
        base = make_model(Path(root, "base"))
        start = train(sft, base, REPLIES, root, num_train_epochs=15, batch_size=16, learning_rate=1e-2)
        flags: dict[str, Any] = {"num_train_epochs": 3, "batch_size": 8, "learning_rate": 3e-3}
        judges = [train(reward_model, start, PAIRS, root, seed=seed, **flags) for seed in range(seeds)]
        flags = {"total_episodes": 800, "batch_size": 32, "num_ppo_epochs": 1, "learning_rate": 2e-3}
        for script in (ppo, grpo):
            for name, rule in RULES.items():
                options = [{"seed": seed, "reward_model_path": judge, **rule} for seed, judge in enumerate(judges)]
                runs = [train(script, start, PAIRS, root, response_length=20, **flags, **x) for x in options]
                rates = [last_five_steps(run, "objective/stop_rate") for run in runs]
                print(f"{script.__name__}, {name}: {mean(rates):.1%} stop (at least {min(rates):.1%})")


if __name__ == "__main__":
    tyro.cli(main)
