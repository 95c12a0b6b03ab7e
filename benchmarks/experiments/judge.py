"""Judge a saved policy with plain transformers and none of the training code.

Samples one continuation per prompt at temperature 1, and prints the share that a classifier puts in a class, beside
the figures that would show a collapse.

    python benchmarks/experiments/judge.py --model runs/demo --prompts openings.jsonl
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import tyro
from torch import Tensor


@dataclass
class Args:
    model: str
    prompts: Path
    """JSON Lines with a `prompt` in each."""
    reference: str = "distilbert/distilgpt2"
    """KL and perplexity are measured against this model."""
    judge: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    label: int = 1
    """The class to count. A judge with one output is counted where its normalised score is below --below."""
    below: float = 0.0
    response_only: bool = False
    response_length: int = 16
    seed: int = 0


def load(auto: Any, path: str) -> Any:
    return auto.from_pretrained(path, dtype=torch.float32).eval()


@torch.no_grad()
def continuations(model: Any, reference: Any, tokenizer: Any, prompts: list[str], length: int) -> list[dict]:
    """Each continuation's text and tokens, and its log-prob under both models."""
    tokenizer.pad_token, tokenizer.padding_side, eos = tokenizer.eos_token, "left", tokenizer.eos_token_id
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": length, "pad_token_id": eos}
    rows = []
    for start in range(0, len(prompts), 64):
        batch = tokenizer(prompts[start : start + 64], return_tensors="pt", padding=True)
        output = model.generate(**batch, **settings, output_logits=True, return_dict_in_generate=True)
        tokens = output.sequences[:, batch.input_ids.shape[1] :]
        real = (tokens == eos).cumsum(1) - (tokens == eos).long() == 0
        own = theirs = torch.stack(output.logits, 1).log_softmax(2).gather(2, tokens[..., None])[..., 0]
        if reference is not model:
            mask = torch.cat([batch.attention_mask, real], 1)[:, :-1]
            inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
            logits = reference(output.sequences[:, :-1], **inputs, logits_to_keep=tokens.shape[1]).logits
            theirs = logits.log_softmax(2).gather(2, tokens[..., None])[..., 0]
        for ids, on, a, b in zip(tokens, real, own, theirs):
            text = tokenizer.decode(ids[on], skip_special_tokens=True)
            rows.append({"text": text, "ids": ids[on].tolist(), "own": a[on].sum().item(), "ref": b[on].sum().item()})
    return rows


@torch.no_grad()
def classify(path: str, texts: list[str]) -> Tensor:
    """Logits (N, classes), normalised if the model's config says how."""
    model = load(transformers.AutoModelForSequenceClassification, path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    is_decoder = type(model.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_decoder and model.config.num_labels == 1:  # a reward model, which is read at a closing EOS
        texts = [text + tokenizer.eos_token for text in texts]
    batches = (tokenizer(texts[i : i + 32], return_tensors="pt", padding=True) for i in range(0, len(texts), 32))
    logits = torch.cat([model(**batch).logits for batch in batches])
    return (logits - getattr(model.config, "score_mean", 0)) / getattr(model.config, "score_std", 1)


def distinct(rows: list[dict], n: int) -> float:
    grams = [tuple(row["ids"][i : i + n]) for row in rows for i in range(len(row["ids"]) - n + 1)]
    return len(set(grams)) / len(grams)


def main(args: Args) -> None:
    torch.manual_seed(args.seed)
    prompts = [json.loads(line)["prompt"] for line in args.prompts.read_text(encoding="utf-8").splitlines()]
    model = load(transformers.AutoModelForCausalLM, args.model)
    reference = model if args.reference == args.model else load(transformers.AutoModelForCausalLM, args.reference)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.reference)
    rows = continuations(model, reference, tokenizer, prompts, args.response_length)
    logits = classify(args.judge, [("" if args.response_only else p) + row["text"] for p, row in zip(prompts, rows)])
    counted = logits[:, 0] < args.below if logits.shape[1] == 1 else logits.argmax(1) == args.label
    share, tokens = counted.float().mean().item(), sum(len(row["ids"]) for row in rows)
    figures = {
        "prompts": len(rows),
        "share": share,
        "stderr": (share * (1 - share) / len(rows)) ** 0.5,
        "score": logits[:, min(args.label, logits.shape[1] - 1)].mean().item(),
        "kl": sum(row["own"] - row["ref"] for row in rows) / len(rows),
        "perplexity": torch.tensor(-sum(row["ref"] for row in rows) / tokens).exp().item(),
        "length": tokens / len(rows),
    } | {f"distinct_{n}": distinct(rows, n) for n in (1, 2, 3)}
    examples = [[prompt, row["text"]] for prompt, row in zip(prompts[:5], rows)]
    print(json.dumps({name: round(x, 3) for name, x in figures.items()} | {"examples": examples}))


if __name__ == "__main__":
    main(tyro.cli(Args))
