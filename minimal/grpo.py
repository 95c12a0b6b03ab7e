"""GRPO: PPO without a critic. A response's baseline is the mean score of its prompt's group.

It follows Shao et al. 2024 (arXiv:2402.03300), eq. 3 and 4, with one score per response, no dropout
and a fixed reference. The KL penalty is in the loss, so the optimum is not PPO's. TRL's defaults
depart from the paper: they have no KL penalty, and average over all tokens of the batch at once.

    python minimal/grpo.py --model_name_or_path runs/sft --reward_model_path runs/reward_model \\
        --dataset_name recipes/tiny/pairs.jsonl --total_episodes 192 --batch_size 16
"""

import itertools
import json
import math
import os
import runpy
import time
from collections import Counter, namedtuple
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import datasets
import numpy as np
import torch
import transformers
import tyro
import yaml
from rlhf_kernels import output_logits, speed_up_linear_layers, token_logprobs
from torch import Tensor, nn
from tqdm import tqdm

DEVICE, TOKENS = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 512)  # per micro-batch
Text = tuple[list[int], int]  # token ids, and where among them the response starts
Prompt = namedtuple("Prompt", ["ids", "text", "row"])  # the row is what the data set holds
SHOWN = "score {scores:.2f}, KL {kl:.2f}, stopped {stop_rate:.0%}"
BAR = "{bar} {n}/{total}, {remaining} left, equal groups {equal_groups:.0%}, " + SHOWN


@dataclass
class Args:
    model_name_or_path: str = ""  # Hub id or folder of a language model, such as sft.py's output.
    dataset_name: str = ""  # A .jsonl file, or a Hub id, of which only the `train` split is read.
    output_dir: str = ""  # A new or empty folder. By default, runs/grpo.
    reward_model_path: str | None = None  # A classifier, such as reward_model.py's output.
    reward_label: str | None = None  # If it has several classes: the one whose logit is the score.
    reward_input: Literal["full", "response"] = "full"  # Whether it reads the prompt too.
    reward_fn: str | None = None  # FILE.py:FUNC, given prompts=, responses= and the other columns.
    missing_eos_penalty: float | None = None  # Taken off the score if a response never stops.
    total_episodes: int = 1_000_000  # Responses to train on, rounded up to whole batches.
    batch_size: int = 512  # Responses per step.
    group_size: int = 8  # G: responses per prompt.
    response_length: int = 53  # Most tokens in a response.
    max_prompt_length: int | None = None  # Drop longer prompts. By default, those that do not fit.
    temperature: float = 0.7  # Above 0. It divides the logits in sampling and in every log-prob.
    stop_token: Literal["eos", "none"] = "eos"  # End a response at EOS, or only at full length.
    num_ppo_epochs: int = 1  # Mu: how many times to go through each batch.
    num_mini_batches: int = 1  # Optimiser steps per epoch. At most --batch_size.
    kl_coef: float = 0.04  # Beta, the weight of the KL penalty.
    cliprange: float = 0.2  # Epsilon: how far the probability ratio may leave 1.
    learning_rate: float = 3e-6  # Adam's peak learning rate. It falls linearly to 0.
    warmup_steps: int = 0  # Steps over which the learning rate rises to its peak.
    max_grad_norm: float = 0.0  # Clip the gradient to this norm. 0 does not clip.
    micro_batch_tokens: int | None = None  # Lower it to save memory. 512 on a CPU, 8192 on a GPU.
    dtype: Literal["float32", "bfloat16"] | None = None  # By default, bfloat16 autocast on a GPU.
    eval_samples: int = 128  # Hold out a tenth of the prompts for evaluation, up to this many.
    seed: int = 0  # Decides all that is random.


# The equations. B responses have up to T tokens, and `mask` (B, T) is true at the real ones.
def group_advantages(scores: Tensor) -> Tensor:
    """(score - mean) / std within each group (Shao et al., section 4.1.2). Both are (groups, G)."""
    scores = scores - scores[:, :1]  # equal scores then give exactly 0, not scaled-up rounding
    return (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """k3 per token (eq. 4). Its mean is KL(pi || pi_ref), but its gradient is the reverse KL's."""
    log_ratio = (ref_logprobs - logprobs).clamp(max=20)  # exp would overflow
    return log_ratio.expm1() - log_ratio  # pi_ref / pi - log(pi_ref / pi) - 1


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's surrogate (Schulman et al. 2017, eq. 7) per token, negated. ratio = pi / pi_old."""
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


class Policy(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.lm, self.tokenizer = load_policy(args.model_name_or_path)
        self.head, self.temperature = self.lm.get_output_embeddings(), args.temperature

    def forward(self, texts: list[Text], mask: Tensor) -> Tensor:
        """Each response token's log-prob: (B, T), and 0 where masked."""
        ids, _ = pad([x for x, _ in texts], "right")  # (B, L). Right padding needs no mask
        places = [(b, t) for b, (x, start) in enumerate(texts) for t in range(start, len(x))]
        b, t = torch.tensor(places, device=DEVICE).T  # (N,) each. Position t - 1 predicts ids[b, t]
        hidden = self.lm.base_model(ids, use_cache=False).last_hidden_state[b, t - 1]  # (N, D)
        inputs = hidden, self.head.weight, ids[b, t], self.head.bias
        logprobs, _ = token_logprobs(*inputs, temperature=self.temperature)  # and the entropy
        return mask.float().masked_scatter(mask, logprobs)

    def sample(self, prompts: list[Prompt], uniforms: Tensor, stops: Tensor) -> Tensor:
        """Draw (B, T) tokens, as torch.multinomial would, but from given numbers in (0, 1]."""
        ids, real = pad([x.ids for x in prompts], "left")  # (B, P)
        tokens, kwargs = torch.full_like(uniforms, -1).long(), {"use_cache": True}  # -1: not drawn
        for t in range(uniforms.shape[1]):
            positions = (real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]  # padding takes none
            kwargs |= self.lm.base_model(ids, attention_mask=real, position_ids=positions, **kwargs)
            hidden: Any = kwargs.pop("last_hidden_state")  # the KV cache stays, for the next call
            logits = output_logits(hidden[:, -1], self.head.weight, self.head.bias)  # (B, V)
            cdf = (logits / self.temperature).softmax(1).cumsum(1)
            ids = torch.searchsorted(cdf, uniforms[:, t, None] * cdf[:, -1:])  # (B, 1): next input
            tokens[:, t], real = ids[:, 0], nn.functional.pad(real, (0, 1), value=True)
            if torch.isin(tokens, stops).any(1).all():
                break
        return tokens


class Rollout(NamedTuple):
    texts: list[Text]
    mask: Tensor  # (B, T), like the next two
    logprobs: Tensor
    ref_logprobs: Tensor
    scores: Tensor  # (B,)
    samples: dict  # the responses as text, with their statistics


def roll_out(models: tuple, prompts: list[Prompt], step: int, args: Args) -> Rollout:
    # 1. Sample a response to each prompt, from random numbers that depend on (seed, step, row).
    policy, reference, scorers = models
    B, T, eos_ids = len(prompts), args.response_length, policy.lm.generation_config.eos_token_id
    stops = torch.tensor(eos_ids if args.stop_token == "eos" else [], device=DEVICE)
    draws = [np.random.default_rng([args.seed, 1, step, i]).random(T, "float32") for i in range(B)]
    uniforms = 1 - torch.tensor(np.array(draws), device=DEVICE)
    length = max(len(x.ids) for x in prompts) + T
    parts = micro_batches(B, length / 8, args)  # without gradients, eight times as many tokens fit
    tokens = torch.cat([policy.sample(prompts[i], uniforms[i], stops) for i in parts])  # (B, T)
    is_stop = torch.isin(tokens, stops)
    mask, stopped = is_stop.cumsum(1) <= is_stop, is_stop.any(1)  # real if no stop token precedes
    texts = [(x.ids + y[real].tolist(), len(x.ids)) for x, y, real in zip(prompts, tokens, mask)]

    # 2. Score it.
    responses = [decode(policy.tokenizer, text, eos_ids) for text in texts]
    scores: Any = sum(scorer(prompts, responses) for scorer in scorers)  # (B,)
    scores[~stopped] -= args.missing_eos_penalty or 0

    # 3. Take its log-probs under the policy and the reference.
    logprobs, ref_logprobs = torch.zeros(2, B, T, device=DEVICE)
    for i in micro_batches(B, length, args):
        logprobs[i] = policy(texts[i], mask[i])
        ref_logprobs[i] = reference(texts[i], mask[i])

    samples = {"prompt": [x.text for x in prompts], "response": responses, "score": scores.tolist()}
    samples["kl"] = (logprobs - ref_logprobs).sum(1).tolist()  # only logged, never trained on
    samples |= {"length": mask.sum(1).tolist(), "stopped": stopped.tolist()}
    return Rollout(texts, mask, logprobs, ref_logprobs, scores, samples)


def update(policy: Policy, optimizer: Any, old: Rollout, step: int, args: Args) -> dict:
    # 4. Advantages: every token of a response gets its score's standing within its group.
    advantages = group_advantages(old.scores.view(-1, args.group_size)).view(-1, 1)  # (B, 1)

    # 5. For each minibatch of each epoch, take a step of Adam on the mean of the responses' means.
    sums, length = Counter(), max(len(x) for x, _ in old.texts)
    for epoch in range(args.num_ppo_epochs):
        order = np.random.default_rng([args.seed, 2, step, epoch]).permutation(args.batch_size)
        for minibatch in np.array_split(order, args.num_mini_batches):
            optimizer.zero_grad()
            for part in micro_batches(len(minibatch), length, args):  # their gradients add up
                i = minibatch[part]
                with autocast(args):
                    logprobs = policy([old.texts[row] for row in i], old.mask[i])
                ratio = (logprobs - old.logprobs[i]).exp()
                pg_loss = clipped_policy_loss(ratio, advantages[i], args.cliprange)
                kl = kl_penalty(logprobs, old.ref_logprobs[i])
                loss = pg_loss + args.kl_coef * kl  # eq. 3, negated
                share = old.mask[i] / old.mask[i].sum(1, keepdim=True) / len(minibatch)  # 1/(G |o|)
                (loss * share).sum().backward()
                terms = {"train/loss": loss, "policy/approxkl_avg": ratio.log() ** 2 / 2}
                terms |= {"loss/policy_avg": pg_loss, "loss/kl_avg": kl}
                sums.update({name: (x * share).sum().item() for name, x in terms.items()})
            clip = args.max_grad_norm or math.inf
            norm = nn.utils.clip_grad_norm_(policy.parameters(), clip, error_if_nonfinite=True)
            sums.update({"train/grad_norm": norm.item()})
            optimizer.step()
    return {name: x / (args.num_ppo_epochs * args.num_mini_batches) for name, x in sums.items()}


def main(args: Args) -> None:
    folder = Path(args.output_dir or "runs/grpo")
    assert not any(folder.glob("*")), f"{folder} is not empty: choose another --output_dir"
    assert args.group_size > 1, "--group_size must be at least 2"
    assert args.batch_size % args.group_size == 0, "--batch_size must be a multiple of --group_size"
    policy, reference = Policy(args), Policy(args)  # the reference is never trained
    scorers = [load_reward_fn(args.reward_fn)] if args.reward_fn else []
    scorers += [RewardModel(args.reward_model_path, args)] if args.reward_model_path else []
    assert scorers, "give --reward_model_path, --reward_fn or both"
    models = policy, reference, scorers
    optimizer = torch.optim.Adam(policy.parameters(), args.learning_rate, eps=1e-5, fused=True)
    train, held_out = load_prompts(policy.tokenizer, policy.lm, args)
    epochs = (np.random.default_rng([args.seed, 0, epoch]) for epoch in itertools.count(1))
    feed = (train[i] for rng in epochs for i in rng.permutation(len(train)).repeat(args.group_size))
    before = evaluate(models, held_out, 0, folder, args) if held_out else {}
    policy.tokenizer.save_pretrained(folder)
    (folder / "args.yaml").write_text(yaml.safe_dump(vars(args)))
    steps, began = math.ceil(args.total_episodes / args.batch_size), time.time()
    try:
        for step in range(1, steps + 1):
            corners = [0, args.warmup_steps, args.warmup_steps + 1, steps + 1]  # up, then down
            rate = args.learning_rate * np.interp(step, corners, [0, 1, 1, 0])
            optimizer.param_groups[0]["lr"] = rate
            prompts = list(itertools.islice(feed, args.batch_size))  # each one G times in a row
            with torch.no_grad(), autocast(args):
                rollout = roll_out(models, prompts, step, args)  # steps 1 to 3
            metrics = update(policy, optimizer, rollout, step, args)  # steps 4 and 5

            # 6. Log, and at the end see how it does on prompts that it has not trained on.
            means = average(rollout.samples)
            low, high = rollout.scores.view(-1, args.group_size).aminmax(dim=1)
            means["equal_groups"] = (low == high).float().mean().item()  # they teach it nothing
            metrics |= {f"objective/{name}": x for name, x in means.items()}
            bar = tqdm.format_meter(step, steps, time.time() - began, bar_format=BAR, **means)
            print(bar, end="  \r" if os.isatty(1) and step < steps else "\n", flush=True)
            if held_out and step == steps:
                after = evaluate(models, held_out, step, folder, args)
                metrics |= {f"eval/{name}": x for name, x in after.items()}
                print(f"Before: {SHOWN.format(**before)}\nAfter:  {SHOWN.format(**after)}")
            with open(folder / "metrics.jsonl", "a") as file:
                print(json.dumps({"step": step, "learning_rate": rate} | metrics), file=file)
    finally:  # also after Ctrl-C
        policy.lm.save_pretrained(folder)
        print(f"The model is in {folder}.")


def evaluate(models: tuple, prompts: list[Prompt], step: int, folder: Path, args: Args) -> dict:
    with torch.no_grad(), autocast(args):
        samples = roll_out(models, prompts, 0, args).samples  # the same random numbers each time
    os.makedirs(folder, exist_ok=True)
    with open(folder / "samples.jsonl", "a") as file:
        for cells in zip(*samples.values()):
            print(json.dumps(dict(zip(samples, cells), step=step)), file=file)
    for prompt, response in zip(samples["prompt"], samples["response"][:4]):
        print(f"Held out, step {step}: {prompt!r} -> {response!r}")
    return average(samples)


def average(samples: dict) -> dict:
    names = {"score": "scores", "kl": "kl", "length": "response_length", "stopped": "stop_rate"}
    return {name: np.mean(samples[key]) for key, name in names.items()}


class RewardModel:  # it reads decoded text, so that it may have a tokenizer of its own
    def __init__(self, path: str, args: Args) -> None:
        auto = transformers.AutoModelForSequenceClassification
        model, info = auto.from_pretrained(path, dtype="float32", output_loading_info=True)
        assert not info["missing_keys"], f"{path} is not a reward model: see reward_model.py"
        speed_up_linear_layers(model)
        self.model, self.config, self.args = model.to(DEVICE), model.config, args
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path, truncation_side="left")
        context = getattr(self.config, "max_position_embeddings", 2**31)
        self.tokenizer.model_max_length = min(context, self.tokenizer.model_max_length)
        print(f"The reward model reads the last {self.tokenizer.model_max_length} tokens.")
        labels = {label: i for i, label in self.config.id2label.items()}
        assert len(labels) == 1 or args.reward_label in labels, f"no --reward_label from {labels}"
        self.label = labels.get(args.reward_label, 0)

    def __call__(self, prompts: list[Prompt], responses: list[str]) -> Tensor:
        texts = [self.encode(x.row["prompt"], y) for x, y in zip(prompts, responses)]
        filler, logits = self.config.pad_token_id, []  # without one, it takes one text at a time
        length = math.inf if filler is None else max(map(len, texts))
        for i in micro_batches(len(texts), length, self.args):
            ids, real = pad(texts[i], "right", filler or 0)
            logits.append(self.model(ids, attention_mask=real).logits[:, self.label].float())
        mean, std = getattr(self.config, "score_mean", 0), getattr(self.config, "score_std", 1)
        return (torch.cat(logits) - mean) / std

    def encode(self, prompt: Any, response: str) -> list:
        prompt = prompt if self.args.reward_input == "full" else ""
        if isinstance(prompt, str):  # a decoder with one output is trained to score at an EOS
            is_encoder = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
            end = "" if is_encoder or self.config.num_labels > 1 else self.tokenizer.eos_token
            return self.tokenizer.encode(prompt + response + end, truncation=True)
        turns = [*prompt, {"role": "assistant", "content": response}]
        text = self.tokenizer.apply_chat_template(turns, tokenize=False)
        text = text.rstrip() if hasattr(self.config, "score_mean") else text  # as ours are trained
        return self.tokenizer.encode(text, add_special_tokens=False, truncation=True)


def load_reward_fn(spec: str) -> Any:
    path, _, name = spec.rpartition(":")
    function = runpy.run_path(path)[name]

    def score(prompts: list[Prompt], responses: list) -> Tensor:
        keys = {key for x in prompts for key in x.row} - {"prompt"}
        columns = {key: [x.row.get(key) for x in prompts] for key in keys}
        result = function(prompts=[x.text for x in prompts], responses=responses, **columns)
        scores = np.array(result, np.float32)
        is_sound = scores.shape == (len(responses),) and np.isfinite(scores).all()
        assert is_sound, f"{spec} must return a finite number for each response"
        return torch.tensor(scores, device=DEVICE)

    return score


def load_policy(path: str) -> tuple:
    assert not transformers.AutoConfig.from_pretrained(path).is_encoder_decoder, "decoders only"
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    lm = transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32")  # no dropout
    ids = torch.tensor([[1, 2]])  # a check that `token_logprobs` gives this model's logits
    logits = lm.get_output_embeddings()(lm.base_model(ids).last_hidden_state)
    assert logits.allclose(lm(ids).logits, atol=1e-5), "scaled or capped logits: use a full script"
    speed_up_linear_layers(lm)
    ends = {tokenizer.eos_token_id, *np.ravel(lm.generation_config.eos_token_id or []).tolist()}
    if tokenizer.chat_template:  # it may end a reply with a token of its own
        turns = [{"role": role, "content": "?"} for role in ("user", "assistant")]
        text = tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
        ends |= {i for token, i in tokenizer.get_added_vocab().items() if text.endswith(token)}
    lm.generation_config.eos_token_id = sorted(ends)
    return lm.to(DEVICE), tokenizer


def load_prompts(tokenizer: Any, lm: Any, args: Args) -> tuple:  # training, held out
    rows, kept = read_rows(args.dataset_name), []
    room = getattr(lm.config, "max_position_embeddings", 2**31) - args.response_length
    limit = min(args.max_prompt_length or room, room)
    for row in tqdm(rows, disable=None):
        text = row.get("prompt") or ""
        if isinstance(text, list):
            assert text[-1]["role"] == "user", "only a full script reads this chat"
            ids = tokenizer.apply_chat_template(text, add_generation_prompt=True).input_ids
            text = tokenizer.decode(ids, skip_special_tokens=True)
        else:
            ids = tokenizer.encode(text)
        if text.strip() and len(ids) <= limit:
            kept.append(Prompt(ids, text, row))
    print(f"Kept {len(kept)} of {len(rows)} rows: those with a prompt of at most {limit} tokens.")
    print("Columns for --reward_fn or a full script:", set().union(*rows) - {"prompt"} or "none")
    assert kept, "no row has a `prompt` that fits: see --max_prompt_length and --response_length"
    print(f"First prompt: {tokenizer.decode(kept[0].ids)!r}")
    order = np.random.default_rng([0, 0, 0]).permutation(len(kept))  # the same for every --seed
    size = min(args.eval_samples, max(1, len(kept) // 10), len(kept) - 1)
    return [kept[i] for i in sorted(order[size:])], [kept[i] for i in order[:size]]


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


def decode(tokenizer: Any, text: Text, eos_ids: list[int]) -> str:
    ids, start = text  # without its prompt, a response could lose a leading space
    whole = tokenizer.decode(ids[:start] + [x for x in ids[start:] if x not in eos_ids])
    return whole[len(os.path.commonprefix([whole, tokenizer.decode(ids[:start])])) :]


def pad(rows: list[list], side: str, filler: int = 0) -> tuple:
    ids = nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, -1, side).to(DEVICE)
    return ids.where(ids >= 0, filler), ids >= 0  # with its attention mask


def micro_batches(count: int, length: float, args: Args) -> list:
    size = max(1, int((args.micro_batch_tokens or TOKENS) / length))
    return [slice(i, i + size) for i in range(0, count, size)]


def autocast(args: Args) -> torch.autocast:
    is_bf16 = args.dtype == "bfloat16" if args.dtype else DEVICE == "cuda"
    return torch.autocast(DEVICE, torch.bfloat16, is_bf16)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))
