"""Reward modelling: learn a score r(x, y) under which the preferred reply is likely to win.

It follows Stiennon et al. 2020 (arXiv:2009.01325), with dropout off. It saves the mean score of
chosen texts, where the paper takes reference summaries, for PPO to subtract. A row has `chosen`,
`rejected` and usually a `prompt`: strings or chat messages. ../reward_model.py is the full script.

    python minimal/reward_model.py --model_name_or_path runs/sft --dataset_name pairs.jsonl
"""

import json
import math
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import datasets
import numpy as np
import torch
import tyro
import yaml
from rlhf_kernels import speed_up_linear_layers
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

DEVICE, TOKENS = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 512)  # per micro-batch
Pair = list[list[int]]  # the token ids of the chosen text, then of the rejected one


@dataclass
class Args:
    model_name_or_path: str = ""  # Hub id or folder of a language model, such as sft.py's output.
    dataset_name: str = ""  # A .jsonl file, or a Hub id, of which only the `train` split is read.
    output_dir: str = ""  # A new or empty folder. By default, runs/reward_model.
    batch_size: int = 64  # Pairs per step.
    num_train_epochs: float = 1.0  # How many times to go through the data.
    max_length: int | None = None  # Drop longer pairs. By default 1024, or the model's context.
    learning_rate: float = 3e-6  # Adam's peak learning rate. It falls to 0 along a cosine.
    warmup_steps: int = 0  # Steps over which the learning rate rises to its peak.
    max_grad_norm: float = 0.0  # Clip the gradient to this norm. 0 does not clip.
    micro_batch_tokens: int | None = None  # Lower it to save memory. 512 on a CPU, 8192 on a GPU.
    dtype: Literal["float32", "bfloat16"] | None = None  # By default, bfloat16 autocast on a GPU.
    eval_samples: int = 1024  # Hold out a tenth of the pairs for evaluation, up to this many.
    seed: int = 0  # Decides all that is random.


def preference_loss(scores: Tensor) -> Tensor:
    """-log sigmoid(r(x, chosen) - r(x, rejected)) (Stiennon et al., section 3.4). (B, 2) -> (B,)"""
    return -nn.functional.logsigmoid(scores[:, 0] - scores[:, 1])


def score(model: PreTrainedModel, texts: list[list[int]]) -> Tensor:
    """r(x, y) for each text: a linear head on its last token. Right padding needs no mask."""
    ids = nn.utils.rnn.pad_sequence([torch.tensor(x) for x in texts]).T.to(DEVICE)  # (B, L)
    hidden = model.base_model(ids, use_cache=False).last_hidden_state  # (B, L, D)
    return model.score(hidden[range(len(texts)), [len(x) - 1 for x in texts]])[:, 0].float()


def run_batch(model: Any, pairs: list[Pair], args: Args, backward: bool) -> Tensor:
    """The scores, (B, 2), longest pair first. Micro-batches add up the mean loss's gradient."""
    pairs, parts = sorted(pairs, key=lambda pair: -max(map(len, pair))), []  # for less padding
    size = max(1, (args.micro_batch_tokens or TOKENS) // (2 * max(map(len, pairs[0]))))
    is_bf16 = args.dtype == "bfloat16" if args.dtype else DEVICE == "cuda"
    for i in range(0, len(pairs), size):
        texts = [text for pair in pairs[i : i + size] for text in pair]
        with torch.set_grad_enabled(backward), torch.autocast(DEVICE, torch.bfloat16, is_bf16):
            scores = score(model, texts).view(-1, 2)
        if backward:
            (preference_loss(scores).sum() / len(pairs)).backward()
        parts.append(scores.detach())
    return torch.cat(parts)


def measure(scores: Tensor, split: str) -> dict:
    chosen, rejected = scores.T  # in the accuracy, a tie counts as a half
    per_pair = {"loss": preference_loss(scores), "accuracy": ((chosen - rejected).sign() + 1) / 2}
    return {f"{split}/{name}": x.mean().item() for name, x in per_pair.items()}


def main(args: Args) -> None:
    folder = Path(args.output_dir or "runs/reward_model")
    assert not any(folder.glob("*")), f"{folder} is not empty: choose another --output_dir"
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = load_classifier(tokenizer, args)
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate, eps=1e-5, fused=True)
    train, held_out = load_pairs(tokenizer, model, args)
    per_epoch = math.ceil(len(train) / args.batch_size)
    steps = math.ceil(args.num_train_epochs * per_epoch)
    tokenizer.save_pretrained(folder)
    (folder / "args.yaml").write_text(yaml.safe_dump(vars(args)))
    began, seen = time.time(), []
    try:
        for step in range(1, steps + 1):
            # 1. Take the next pairs, in this epoch's order, and back-propagate their loss.
            epoch, batch = divmod(step - 1, per_epoch)
            order = np.random.default_rng([args.seed, 0, epoch + 1]).permutation(len(train))
            pairs = [train[i] for i in order[batch * args.batch_size :][: args.batch_size]]
            seen += pairs
            optimizer.zero_grad()
            metrics = measure(run_batch(model, pairs, args, backward=True), "train")

            # 2. Take a step of Adam. Its learning rate rises in the warm-up, and then falls to 0.
            peak = args.learning_rate * min(1, step / max(1, args.warmup_steps))
            progress = max(0, step - 1 - args.warmup_steps) / max(1, steps - args.warmup_steps)
            rate = optimizer.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * progress)) / 2
            clip = args.max_grad_norm or math.inf
            norm = nn.utils.clip_grad_norm_(model.parameters(), clip, error_if_nonfinite=True)
            optimizer.step()

            # 3. Log, and at the end see how it does on pairs that it has not trained on.
            shown = f"loss {metrics['train/loss']:.3f}"
            bar = tqdm.format_meter(step, steps, time.time() - began, postfix=shown)
            print(bar, end=" \r" if os.isatty(1) and step < steps else "\n", flush=True)
            metrics |= {"train/grad_norm": norm.item(), "learning_rate": rate}
            if held_out and step == steps:
                metrics |= measure(run_batch(model, held_out, args, backward=False), "eval")
                print(f"Right on {metrics['eval/accuracy']:.1%} of {len(held_out)} held-out pairs.")
            with open(folder / "metrics.jsonl", "a") as file:
                print(json.dumps({"step": step} | metrics), file=file)
    finally:  # also after Ctrl-C. The loss leaves the zero of r open, so save a mean to subtract
        scores = run_batch(model, seen[: min(512, len(train))], args, backward=False)
        model.config.update({"score_mean": scores[:, 0].mean().item(), "score_std": 1.0})
        model.save_pretrained(folder)
        print(f"The model is in {folder}.")


def load_classifier(tokenizer: Any, args: Args) -> PreTrainedModel:
    torch.manual_seed(args.seed)
    model, info = AutoModelForSequenceClassification.from_pretrained(  # in eval mode: no dropout
        args.model_name_or_path, num_labels=1, dtype="float32", output_loading_info=True
    )
    is_plain = hasattr(model, "score") and not hasattr(model, "peft_config")
    assert is_plain, "an encoder or a LoRA adapter needs the full script"
    # transformers scores the last token that is not padding, so padding must not also end a text.
    if (tokenizer.pad_token or "") in f"{tokenizer.eos_token} {tokenizer.chat_template}":
        tokenizer.add_special_tokens({"pad_token": "<|score_pad|>"})
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size), mean_resizing=False)
    model.config.pad_token_id = model.get_input_embeddings().padding_idx = tokenizer.pad_token_id
    if "score.weight" in info["missing_keys"]:  # variance 1 / (D + 1): Stiennon et al., B.1
        nn.init.normal_(model.score.weight, std=(model.score.in_features + 1) ** -0.5)
    speed_up_linear_layers(model)
    return model.to(DEVICE)


def load_pairs(tokenizer: Any, model: Any, args: Args) -> tuple[list, list]:  # training, held out
    rows, columns, kept = read_rows(args.dataset_name), {"prompt", "chosen", "rejected"}, []
    needed = columns if any(row.get("prompt") for row in rows) else columns - {"prompt"}
    filled = [row for row in rows if all(str(row.get(key) or "").strip() for key in needed)]
    limit = min(args.max_length or 1024, getattr(model.config, "max_position_embeddings", 2**31))
    prompts_differ = len({str(row.get("prompt")) for row in filled}) > 1
    for row in tqdm(filled, disable=None):
        replies = [row["chosen"], row["rejected"]]
        prompt = row.get("prompt") or (replies[0][:-1] if isinstance(replies[0], list) else "")
        assert all(type(x) is type(prompt) for x in replies), "use only strings, or only messages"
        if all(reply[: len(prompt)] == prompt for reply in replies):  # they repeat the prompt
            replies = [reply[len(prompt) :] for reply in replies]
        pair = [whole_text(tokenizer, prompt, reply) for reply in replies]
        if max(map(len, pair)) <= limit and pair[0] != pair[1]:
            kept.append((hash(str(prompt)) if prompts_differ else len(kept), pair))  # (group, pair)
    print(f"Kept {len(kept)} of {len(rows)} rows. A pair must differ, and fit {limit} tokens.")
    print("Columns that only the full script can use:", set().union(*rows) - columns or "none")
    assert kept, "no row has a `chosen` and a different `rejected`, within --max_length"
    print("First pair, chosen then rejected:", tokenizer.batch_decode(kept[0][1]))
    if not prompts_differ:
        print("Single pairs are held out. The full script looks for prompts inside the texts.")
    sizes = Counter(np.random.default_rng([0, 0, 0]).permutation([group for group, _ in kept]))
    wanted = min(args.eval_samples, max(1, len(kept) // 10), len(kept) - 1)  # pairs to hold out
    room, held = max(wanted, min(sizes.values())) if wanted else 0, set()  # at least one group fits
    for group, size in sizes.items():  # hold out whole groups, so that their prompts are unseen
        if size <= room:
            room, held = room - size, held | {group}
    return [pair for x, pair in kept if x not in held], [pair for x, pair in kept if x in held]


def whole_text(tokenizer: Any, prompt: Any, reply: Any) -> list[int]:
    if isinstance(reply, list):
        whole = tokenizer.apply_chat_template(prompt + reply, tokenize=False).rstrip()
        assert [turn["role"] for turn in reply] == ["assistant"], "this chat needs a full script"
    else:
        whole = (prompt + reply).removesuffix(tokenizer.eos_token) + tokenizer.eos_token
    return tokenizer.encode(whole, add_special_tokens=isinstance(reply, str))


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
