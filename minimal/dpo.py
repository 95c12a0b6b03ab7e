"""DPO: train the policy on preference pairs directly, with no reward model and no sampling.

It follows Rafailov et al. 2023 (arXiv:2305.18290), with dropout off and Adam in place of RMSprop.
The rows and the loss are those of reward_model.py, but the policy defines the score: diff the two.

    python minimal/dpo.py --model_name_or_path runs/sft --dataset_name recipes/tiny/pairs.jsonl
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
from rlhf_kernels import speed_up_linear_layers, token_logprobs
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

DEVICE, TOKENS = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 512)  # per micro-batch
Text = tuple[list[int], int]  # token ids, and where among them the reply starts
Pair = list[Text]  # the chosen text, then the rejected one


@dataclass
class Args:
    model_name_or_path: str = ""  # Hub id or folder of a language model, such as sft.py's output.
    dataset_name: str = ""  # A .jsonl file, or a Hub id, of which only the `train` split is read.
    output_dir: str = ""  # A new or empty folder. By default, runs/dpo.
    beta: float = 0.1  # How strongly to stay near the reference: PPO's --kl_coef.
    batch_size: int = 64  # Pairs per step.
    num_train_epochs: float = 1.0  # How many times to go through the data.
    max_length: int | None = None  # Drop longer pairs. By default 1024, or the model's context.
    learning_rate: float = 1e-6  # Adam's peak learning rate. It falls to 0 along a cosine.
    warmup_steps: int = 0  # Steps over which the learning rate rises to its peak.
    max_grad_norm: float = 0.0  # Clip the gradient to this norm. 0 does not clip.
    micro_batch_tokens: int | None = None  # Lower it to save memory. 512 on a CPU, 8192 on a GPU.
    dtype: Literal["float32", "bfloat16"] | None = None  # By default, bfloat16 autocast on a GPU.
    eval_samples: int = 1024  # Hold out a tenth of the pairs for evaluation, up to this many.
    seed: int = 0  # Decides all that is random.


def preference_loss(scores: Tensor) -> Tensor:
    """-log sigmoid(r(x, chosen) - r(x, rejected)) (Rafailov et al., eq. 7). (B, 2) -> (B,)"""
    return -nn.functional.logsigmoid(scores[:, 0] - scores[:, 1])


def score(model: Any, ref: Any, texts: list[Text], beta: float) -> Tensor:
    """r(x, y) = beta * log(pi(y|x) / pi_ref(y|x)) for each text: eq. 5, whose Z(x) cancels."""
    return beta * (logprob(model, texts) - logprob(ref, texts))


def logprob(lm: PreTrainedModel, texts: list[Text]) -> Tensor:
    """log pi(y|x) for each text: the sum over its reply's tokens. Right padding needs no mask."""
    ids = nn.utils.rnn.pad_sequence([torch.tensor(x) for x, _ in texts]).T.to(DEVICE)  # (B, L)
    places = [(b, t) for b, (x, start) in enumerate(texts) for t in range(start, len(x))]
    b, t = torch.tensor(places, device=DEVICE).T  # (N,) each. Position t - 1 predicts ids[b, t]
    hidden = lm.base_model(ids, use_cache=False).last_hidden_state[b, t - 1]  # (N, D)
    head = lm.get_output_embeddings()
    logprobs, _ = token_logprobs(hidden, head.weight, ids[b, t], head.bias)  # stores no logits
    return logprobs.new_zeros(ids.shape).index_put((b, t), logprobs).sum(1)


def run_batch(model: Any, ref: Any, pairs: list[Pair], args: Args, backward: bool) -> Tensor:
    """The scores, (B, 2), longest pair first. Micro-batches add up the mean loss's gradient."""
    pairs, parts = sorted(pairs, key=lambda pair: -max(len(x) for x, _ in pair)), []
    size = max(1, (args.micro_batch_tokens or TOKENS) // (2 * max(len(x) for x, _ in pairs[0])))
    is_bf16 = args.dtype == "bfloat16" if args.dtype else DEVICE == "cuda"
    for i in range(0, len(pairs), size):
        texts = [text for pair in pairs[i : i + size] for text in pair]
        with torch.set_grad_enabled(backward), torch.autocast(DEVICE, torch.bfloat16, is_bf16):
            scores = score(model, ref, texts, args.beta).view(-1, 2)
        if backward:
            (preference_loss(scores).sum() / len(pairs)).backward()
        parts.append(scores.detach())
    return torch.cat(parts)


def measure(scores: Tensor, split: str) -> dict:
    chosen, rejected = scores.T  # in the accuracy, a tie counts as a half
    per_pair = {"loss": preference_loss(scores), "accuracy": ((chosen - rejected).sign() + 1) / 2}
    per_pair |= {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected}
    return {f"{split}/{name}": x.mean().item() for name, x in per_pair.items()}


def main(args: Args) -> None:
    folder = Path(args.output_dir or "runs/dpo")
    assert not any(folder.glob("*")), f"{folder} is not empty: choose another --output_dir"
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = load_lm(args.model_name_or_path)
    ref = load_lm(args.model_name_or_path).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate, eps=1e-5, fused=True)
    train, held_out = load_pairs(tokenizer, model, args)
    per_epoch = math.ceil(len(train) / args.batch_size)
    steps, began = math.ceil(args.num_train_epochs * per_epoch), time.time()
    tokenizer.save_pretrained(folder)
    (folder / "args.yaml").write_text(yaml.safe_dump(vars(args)))
    try:
        for step in range(1, steps + 1):
            # 1. Take the next pairs, in this epoch's order, and back-propagate their loss.
            epoch, batch = divmod(step - 1, per_epoch)
            order = np.random.default_rng([args.seed, 0, epoch + 1]).permutation(len(train))
            pairs = [train[i] for i in order[batch * args.batch_size :][: args.batch_size]]
            optimizer.zero_grad()
            metrics = measure(run_batch(model, ref, pairs, args, backward=True), "train")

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
                metrics |= measure(run_batch(model, ref, held_out, args, backward=False), "eval")
                print(f"Right on {metrics['eval/accuracy']:.1%} of {len(held_out)} held-out pairs.")
            with open(folder / "metrics.jsonl", "a") as file:
                print(json.dumps({"step": step} | metrics), file=file)
    finally:  # also after Ctrl-C
        model.save_pretrained(folder)
        print(f"The model is in {folder}.")


def load_lm(path: str) -> PreTrainedModel:
    lm = AutoModelForCausalLM.from_pretrained(path, dtype="float32")  # in eval mode: no dropout
    assert not hasattr(lm, "peft_config"), f"{path} is a LoRA adapter: use a full script"
    ids = torch.tensor([[1, 2]])  # a check that `token_logprobs` gives this model's logits
    logits = lm.get_output_embeddings()(lm.base_model(ids).last_hidden_state)
    assert logits.allclose(lm(ids).logits, atol=1e-5), "scaled or capped logits: use a full script"
    speed_up_linear_layers(lm)
    return lm.to(DEVICE)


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
        pair = [encode(tokenizer, prompt, reply) for reply in replies]
        if max(len(x) for x, _ in pair) <= limit and pair[0] != pair[1]:
            kept.append((hash(str(prompt)) if prompts_differ else len(kept), pair))  # (group, pair)
    print(f"Kept {len(kept)} of {len(rows)} rows. Unused columns:", [*set().union(*rows) - columns])
    assert kept, "no row has a `chosen` and a different `rejected`, within --max_length"
    print("First pair, chosen then rejected:", [tokenizer.decode(x) for x, _ in kept[0][1]])
    sizes = Counter(np.random.default_rng([0, 0, 0]).permutation([group for group, _ in kept]))
    wanted = min(args.eval_samples, max(1, len(kept) // 10), len(kept) - 1)  # pairs to hold out
    room, held = max(wanted, min(sizes.values())) if wanted else 0, set()  # at least one group fits
    for group, size in sizes.items():  # hold out whole groups, so that their prompts are unseen
        if size <= room:
            room, held = room - size, held | {group}
    return [pair for x, pair in kept if x not in held], [pair for x, pair in kept if x in held]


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
