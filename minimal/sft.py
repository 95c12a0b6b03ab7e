"""Supervised fine-tuning: raise the likelihood of demonstrations. The first stage of RLHF.

It follows Stiennon et al. 2020 (arXiv:2009.01325), with dropout off. A row has a `prompt` and a
`completion`: two strings, or chat messages and a list of one reply. ../sft.py is the full script.

    python minimal/sft.py --model_name_or_path distilbert/distilgpt2 --dataset_name trl-lib/tldr
"""

import json
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import datasets
import numpy as np
import torch
import tyro
import yaml
from rlhf_kernels import speed_up_linear_layers, token_logprobs
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

DEVICE, TOKENS = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 512)  # per micro-batch
Text = tuple[list[int], int]  # token ids, and where among them the reply starts


@dataclass
class Args:
    model_name_or_path: str = ""  # Hub id or folder of a language model.
    dataset_name: str = ""  # A .jsonl file, or a Hub id, of which only the `train` split is read.
    output_dir: str = ""  # A new or empty folder. By default, runs/sft.
    batch_size: int = 128  # Rows per step.
    num_train_epochs: float = 1.0  # How many times to go through the data.
    max_length: int | None = None  # Cut longer rows. By default 1024, or the model's context.
    learning_rate: float = 3e-6  # Adam's peak learning rate. It falls to 0 along a cosine.
    warmup_steps: int = 0  # Steps over which the learning rate rises to its peak.
    max_grad_norm: float = 0.0  # Clip the gradient to this norm. 0 does not clip.
    micro_batch_tokens: int | None = None  # Lower it to save memory. 512 on a CPU, 8192 on a GPU.
    dtype: Literal["float32", "bfloat16"] | None = None  # By default, bfloat16 autocast on a GPU.
    eval_samples: int = 1024  # Hold out a tenth of the rows for evaluation, up to this many.
    seed: int = 0  # Decides the order of the rows.


def reply_logprobs(lm: PreTrainedModel, texts: list[Text]) -> Tensor:
    """log pi(token | all before it) at the N reply tokens, (N,). Right padding needs no mask."""
    ids = nn.utils.rnn.pad_sequence([torch.tensor(x) for x, _ in texts]).T.to(DEVICE)  # (B, L)
    places = [(b, t) for b, (x, start) in enumerate(texts) for t in range(start, len(x))]
    b, t = torch.tensor(places, device=DEVICE).T  # (N,) each. Position t - 1 predicts ids[b, t]
    hidden = lm.base_model(ids, use_cache=False).last_hidden_state[b, t - 1]  # (N, D)
    head = lm.get_output_embeddings()
    logprobs, _ = token_logprobs(hidden, head.weight, ids[b, t], head.bias)  # stores no logits
    return logprobs


def run_batch(lm: PreTrainedModel, texts: list[Text], args: Args, backward: bool = False) -> float:
    """The loss: the mean of -log pi over the reply tokens. Micro-batches add up their gradients."""
    token_count, total = sum(len(ids) - start for ids, start in texts), 0.0
    is_bf16 = args.dtype == "bfloat16" if args.dtype else DEVICE == "cuda"
    texts = sorted(texts, key=lambda text: -len(text[0]))  # similar lengths need little padding
    while texts:
        size = max(1, (args.micro_batch_tokens or TOKENS) // len(texts[0][0]))
        with torch.set_grad_enabled(backward), torch.autocast(DEVICE, torch.bfloat16, is_bf16):
            loss = -reply_logprobs(lm, texts[:size]).sum() / token_count
        if backward:
            loss.backward()
        total, texts = total + loss.item(), texts[size:]
    return total


def main(args: Args) -> None:
    folder = Path(args.output_dir or "runs/sft")
    assert not any(folder.glob("*")), f"{folder} is not empty: choose another --output_dir"
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    lm = load_lm(args.model_name_or_path)
    optimizer = torch.optim.Adam(lm.parameters(), args.learning_rate, eps=1e-5, fused=True)
    train, held_out = load_texts(tokenizer, lm, args)
    per_epoch = math.ceil(len(train) / args.batch_size)
    steps = math.ceil(args.num_train_epochs * per_epoch)
    before, began = run_batch(lm, held_out, args), time.time()
    tokenizer.save_pretrained(folder)
    (folder / "args.yaml").write_text(yaml.safe_dump(vars(args)))
    try:
        for step in range(1, steps + 1):
            # 1. Take the next rows, in this epoch's order, and back-propagate their loss.
            epoch, batch = divmod(step - 1, per_epoch)
            order = np.random.default_rng([args.seed, 0, epoch + 1]).permutation(len(train))
            texts = [train[i] for i in order[batch * args.batch_size :][: args.batch_size]]
            optimizer.zero_grad()
            loss = run_batch(lm, texts, args, backward=True)

            # 2. Take a step of Adam. Its learning rate rises in the warm-up, and then falls to 0.
            peak = args.learning_rate * min(1, step / max(1, args.warmup_steps))
            progress = max(0, step - 1 - args.warmup_steps) / max(1, steps - args.warmup_steps)
            rate = optimizer.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * progress)) / 2
            clip = args.max_grad_norm or math.inf
            norm = nn.utils.clip_grad_norm_(lm.parameters(), clip, error_if_nonfinite=True).item()
            optimizer.step()

            # 3. Log, and at the end see how it does on rows that it has not trained on.
            bar = tqdm.format_meter(step, steps, time.time() - began, postfix=f"loss {loss:.3f}")
            print(bar, end=" \r" if os.isatty(1) and step < steps else "\n", flush=True)
            metrics = {"train/loss": loss, "train/grad_norm": norm, "learning_rate": rate}
            if held_out and step == steps:
                metrics["eval/loss"] = run_batch(lm, held_out, args)
                print(f"Held-out loss: {before:.3f} before, {metrics['eval/loss']:.3f} after.")
            with open(folder / "metrics.jsonl", "a") as file:
                print(json.dumps({"step": step} | metrics), file=file)
    finally:  # also after Ctrl-C
        lm.save_pretrained(folder)
        print(f"The model is in {folder}.")


def load_lm(path: str) -> PreTrainedModel:
    lm = AutoModelForCausalLM.from_pretrained(path, dtype="float32")  # in eval mode: no dropout
    assert not hasattr(lm, "peft_config"), f"{path} is a LoRA adapter: use a full script"
    ids = torch.tensor([[1, 2]])  # a check that `token_logprobs` gives this model's logits
    logits = lm.get_output_embeddings()(lm.base_model(ids).last_hidden_state)
    assert logits.allclose(lm(ids).logits, atol=1e-5), "scaled or capped logits: use a full script"
    speed_up_linear_layers(lm)
    return lm.to(DEVICE)


def load_texts(tokenizer: Any, lm: PreTrainedModel, args: Args) -> tuple[list[Text], list[Text]]:
    rows, needed = read_rows(args.dataset_name), {"prompt", "completion"}
    filled = [row for row in rows if all(str(row.get(key) or "").strip() for key in needed)]
    is_uniform = all(type(row["prompt"]) is type(row["completion"]) for row in filled)
    assert is_uniform, "`prompt` and `completion` must both be strings, or both be messages"
    texts = [encode(tokenizer, x["prompt"], x["completion"]) for x in tqdm(filled, disable=None)]
    limit = min(args.max_length or 1024, getattr(lm.config, "max_position_embeddings", 2**31))
    kept = [(ids[:limit], start) for ids, start in texts if start < limit]
    print(f"Kept {len(kept)} of {len(rows)} rows. Too long:", sum(len(x) > limit for x, _ in texts))
    print("Columns that only the full script can use:", set().union(*rows) - needed or "none")
    assert kept, "no row has a `prompt`, and a `completion` that starts within --max_length"
    (ids, start), end_token = kept[0], texts[0][0][-1]
    print(f"First row: {tokenizer.decode(ids)!r}\nTrained: {tokenizer.decode(ids[start:])!r}")
    assert end_token in tokenizer.added_tokens_decoder, "replies lack an end: use the full script"
    stops = np.ravel(lm.generation_config.eos_token_id or []).tolist()
    lm.generation_config.eos_token_id = sorted({*stops, end_token})  # for the saved model
    order = np.random.default_rng([0, 0, 0]).permutation(len(kept))  # the same for every --seed
    size = min(args.eval_samples, max(1, len(kept) // 10), len(kept) - 1)
    return [kept[i] for i in sorted(order[size:])], [kept[i] for i in order[:size]]


def encode(tokenizer: Any, prompt: Any, reply: Any) -> Text:
    if isinstance(reply, list):  # the reply must follow the prompt as it would be sampled
        whole = tokenizer.apply_chat_template(prompt + reply, tokenize=False).rstrip()
        prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        assert len(reply) == 1 and whole.startswith(prompt), "only a full script reads this chat"
    else:
        whole = (prompt + reply).removesuffix(tokenizer.eos_token) + tokenizer.eos_token
    ids, head = tokenizer([whole, prompt], add_special_tokens=isinstance(reply, str))["input_ids"]
    start = len(os.path.commonprefix([ids, head]))  # a token that spans both belongs to the reply
    return (ids, start) if start else ([tokenizer.eos_token_id, *ids], 1)  # a token must precede it


def read_rows(name: str) -> list[dict]:
    if not name.endswith(".jsonl") and not Path(name).is_file():
        return datasets.load_dataset(name, split="train").to_list()
    data, rows = Path(name).read_bytes(), []  # `datasets` would turn a date into a timestamp
    for number, line in enumerate(data.decode(json.detect_encoding(data)).split("\n"), 1):
        try:
            rows.append({**json.loads(line.strip() or "{}")})
        except (ValueError, TypeError):
            raise SystemExit(f"{name}, line {number}: each line must be a JSON object") from None
    return [row for row in rows if row]


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))
