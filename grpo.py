"""Group relative policy optimisation (GRPO): PPO without a critic. A response's baseline is its group's mean score.

    python grpo.py --model_name_or_path MODEL --dataset_name prompts.jsonl --reward_fn task.py:reward

It follows Shao et al. 2024 (arXiv:2402.03300), eq. 3 and 4, with one score per response (their section 4.1.2), a fixed
reference and dropout off. The KL penalty is in the loss, so the optimum is not PPO's: see `kl_penalty`. TRL's defaults
depart from the paper: they have no KL penalty, and average over all tokens of the batch at once.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import math
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import datasets
import numpy as np
import torch
import transformers
import tyro
import yaml
from torch import Tensor, nn
from tqdm import tqdm

from rlhf_kernels import output_head, token_logprobs, tune_for_cpu

SCRIPT = "grpo"
SHOWN = ".*/(scores|kl|equal_groups|stop_rate|response_length|unscored.*|reward_fn/.*)"  # the metrics that are printed


@dataclass
class Args:
    # The method
    group_size: int = 8  # G: responses per prompt.
    kl_coef: float = 0.04  # Beta, the weight of the KL penalty.
    cliprange: float = 0.2  # Epsilon: the probability ratio is clipped to within this of 1.
    num_ppo_epochs: int = 1  # Mu: how many times to train on each batch.
    num_mini_batches: int = 1  # Updates of the weights in each pass over a batch.
    batch_size: int = 512  # Responses per step. A step samples one batch, and trains on it.
    total_episodes: int = 1_000_000  # Responses to train on, rounded up to whole batches. 0 only evaluates.

    # Sampling and scoring
    response_length: int = 53  # The most tokens in a response.
    max_prompt_length: int | None = None  # Drop longer prompts. By default, the context minus --response_length.
    temperature: float = 0.7  # It divides the logits, in sampling and in every log-prob.
    stop_token: str = "eos"  # End a response at EOS (`eos`), or only at its full length (`none`).
    reward_fn: str | None = None  # FILE.py:FUNC, called with prompts=, responses= and the other columns as keywords.
    reward_model_path: str | None = None  # A sequence classifier. With --reward_fn too, the scores add up.
    reward_label: str | None = None  # For a classifier with several classes: the one whose raw logit is the score.
    missing_eos_penalty: float | Literal["auto"] | None = "auto"  # Subtracted if cut off. auto: see `cut_off_score`.
    missing_eos_score: float | None = None  # Give such a response this score instead.

    # The optimiser
    learning_rate: float = 3e-6  # The peak learning rate.
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "linear"  # Linear and cosine decay to 0.
    warmup_steps: int = 0  # Steps over which the learning rate rises to its peak.
    weight_decay: float = 0.0  # Decoupled weight decay, on matrices only.
    adam_epsilon: float = 1e-5  # As in the papers' code. PyTorch's default is 1e-8.
    max_grad_norm: float = 0.0  # Clip the gradient to this norm. 0 does not clip.

    # The run
    config: str | None = None  # A YAML file with values for any of these flags. The command line wins.
    model_name_or_path: str = ""  # The model to start from: a Hub id or a folder.
    dataset_name: str = ""  # A .jsonl file, or a Hub id.
    dataset_config: str | None = None  # The configuration of a Hub data set.
    dataset_train_split: str = "train"  # The split to train on.
    output_dir: str = ""  # A new or empty folder. By default, a new one under runs/.
    seed: int = 0  # The seed of all random numbers.
    micro_batch_tokens: int | None = None  # Lower it to save memory. By default 4096 on a GPU, and 512 on a CPU.
    dtype: str | None = None  # float32, or bfloat16 for autocast, which is the default on a GPU.
    save_steps: int = 100  # Save the latest model every N steps, in step-N/. Only a run of `rlhf-run` can be resumed.
    eval_steps: int = 0  # Evaluate every N steps, as well as at the start and the end.
    eval_samples: int = 128  # Evaluate on at most this many rows. 0 turns evaluation off.
    eval_group_size: int = 1  # Responses to sample for each held-out prompt.

    def check(self) -> None:
        require_positive(self, "num_ppo_epochs num_mini_batches batch_size response_length max_prompt_length")
        require_positive(self, "temperature adam_epsilon micro_batch_tokens eval_group_size")
        require_positive(self, "kl_coef cliprange total_episodes missing_eos_penalty seed", or_zero=True)
        require_positive(self, "learning_rate warmup_steps weight_decay max_grad_norm", or_zero=True)
        require_positive(self, "save_steps eval_steps eval_samples", or_zero=True)
        require(self.group_size > 1, "--group_size must be at least 2")
        require(self.batch_size % self.group_size == 0, "--batch_size must be a multiple of --group_size")
        require(self.num_mini_batches <= self.batch_size, "--num_mini_batches must be at most --batch_size")
        require(self.reward_model_path or self.reward_fn, "no reward: give --reward_model_path, --reward_fn or both")
        rules = [x for x in (self.missing_eos_penalty, self.missing_eos_score) if x not in (None, "auto")]
        require(len(rules) < 2, "give --missing_eos_penalty or --missing_eos_score, not both")
        require(not rules or self.stop_token.lower() != "none", "--stop_token none rules out --missing_eos_*")


# ---- The equations. B responses have up to T tokens, and `mask` (B, T) is true at those really sampled. ----


def group_advantages(scores: Tensor) -> Tensor:
    """A = (score - mean) / std within each group (Shao et al., section 4.1.2). Both are (groups, G).

    The paper leaves two things open: here the variance divides by G - 1, and 1e-4 avoids 0 / 0.
    """
    scores = scores - scores[:, :1]  # this changes only rounding: equal scores then give exactly 0
    return (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's surrogate (Schulman et al. 2017, eq. 7) per token, negated for descent. ratio = pi / pi_old."""
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """pi_ref / pi - log(pi_ref / pi) - 1 per token (Shao et al., eq. 4).

    Its mean over samples is KL(pi || pi_ref), but the mean of its gradient is the gradient of KL(pi_ref || pi).
    """
    log_ratio = (ref_logprobs - logprobs).clamp(max=20)  # against overflow. Past it, a token gets no KL gradient
    return log_ratio.expm1() - log_ratio


def cut_off_score(scores: Tensor) -> Tensor:
    """Not from a paper: the `auto` score of a response that was cut off, if a model from reward_model.py judged it.

    That model has seen only whole responses. Ziegler et al. 2019 give the others a fixed -1. This is a smooth
    min(score, 0) - 1, which is always below both -1 and the score, but is never constant.
    """
    return nn.functional.logsigmoid(scores) - 1


# ---- The algorithm ----


def train(run: Run, models: Models, rows: list[Row], args: Args) -> None:
    optimizer = make_optimizer(models.policy, args)
    # After each step, `run` logs run.metrics, and evaluates and saves when that is due. To stop early, `break`.
    for step in run.steps(math.ceil(args.total_episodes / args.batch_size), optimizer):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, run.total_steps, args)

        # 1. Sample G responses to each of the next prompts, and score them. The policy that samples is pi_old.
        prompts = next_prompts(rows, step, args.batch_size // args.group_size, args)
        old = roll_out(models, prompts, args.group_size, step, with_reference=args.kl_coef > 0)
        run.metrics |= models.summarise(run, old, "objective") | {"episode": step * args.batch_size}

        # 2. Every token of a response gets its score's standing within its group.
        groups = old.scores.view(-1, args.group_size)
        advantages = group_advantages(groups).view(-1, 1)  # (B, 1)
        run.metrics["objective/equal_groups"] = (groups.amin(1) == groups.amax(1)).float().mean()  # they teach nothing

        # 3. Descend on eq. 3, negated, once for each minibatch of each epoch. In the first update pi is still pi_old,
        # so the ratio is 1 and the mean policy loss is 0. But its gradient is not 0: it is -A times that of log pi.
        for minibatch in minibatches(step, args.batch_size, args):
            for part in models.split(old.texts, minibatch):  # a few responses at a time. Their gradients add up
                mask = old.mask[part]
                logprobs, entropy = models.policy([old.texts[i] for i in part], mask)
                ratio = (logprobs - old.logprobs[part]).exp()
                policy_loss = clipped_policy_loss(ratio, advantages[part], args.cliprange)
                loss = policy_loss  # per token. NaN in its padding would spread

                # Each token's share of the mean: first over its response (eq. 3's 1 / |o|), and then over responses.
                share = mask / mask.sum(1, keepdim=True) / len(minibatch)
                if old.ref_logprobs is not None:
                    kl = kl_penalty(logprobs, old.ref_logprobs[part])
                    loss = loss + args.kl_coef * kl
                    run.record({"loss/kl_avg": kl}, share)
                (loss * share).sum().backward()
                run.record({"train/loss": loss, "loss/policy_avg": policy_loss}, share)
                models.record_policy(run, ratio, entropy, mask, is_clipped=policy_loss > -ratio * advantages[part])

            run.clip_gradients(args.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()


class Rollout(NamedTuple):
    """B responses, as pi_old sampled them. Nothing in it has a gradient."""

    texts: list[Text]  # the tokens of each prompt and its response
    mask: Tensor  # (B, T)
    logprobs: Tensor  # (B, T): log pi_old of each token, and 0 where masked
    ref_logprobs: Tensor | None  # (B, T): likewise log pi_ref, unless there is no KL penalty to use it
    scores: Tensor  # (B,)
    samples: list[dict]  # each response as text, for the log


def roll_out(models: Models, prompts: list[Row], copies: int, step: int, with_reference: bool = True) -> Rollout:
    """Sample and score `copies` responses to each prompt. The step picks the random numbers, and 0 is evaluation."""
    texts, logprobs, mask = models.sample(prompts, copies, step)  # from the whole softmax, with no top-k or top-p
    scores, samples = models.score(prompts, texts)  # the reward model's, the reward function's, or their sum
    ref_logprobs = models.measure(models.reference.logprobs, texts, mask) if with_reference else None
    return Rollout(texts, mask, logprobs, ref_logprobs, scores, samples)


def evaluate(run: Run, models: Models, rows: list[Row], prefix: str) -> dict:
    """Sample and score responses to held-out prompts. `prefix` is "initial" before training, and then "eval"."""
    return models.summarise(run, roll_out(models, rows, run.args.eval_group_size, step=0), prefix)


def next_prompts(rows: list[Row], step: int, count: int, args: Args) -> list[Row]:
    """Prompts come from an endless run of shuffled epochs, so that every batch is full."""
    places = [divmod(i, len(rows)) for i in range((step - 1) * count, step * count)]
    return [rows[shuffled(len(rows), args.seed, epoch)[i]] for epoch, i in places]


def minibatches(step: int, count: int, args: Args) -> Iterator[list[int]]:
    """Each epoch shuffles the numbers of the batch's `count` responses, and cuts them into minibatches."""
    for epoch in range(args.num_ppo_epochs):
        order = np.random.default_rng([args.seed, 2, step, epoch]).permutation(count)
        yield from (rows.tolist() for rows in np.array_split(order, args.num_mini_batches))


def learning_rate(step: int, total_steps: int, args: Args) -> float:
    """A linear warm-up, and then a decay. Steps count from 1, so that none has a rate of 0."""
    warmup = min(1, step / max(1, args.warmup_steps))
    progress = max(0, step - 1 - args.warmup_steps) / max(1, total_steps - args.warmup_steps)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return args.learning_rate * warmup * decay[args.lr_scheduler_type]


def make_optimizer(model: nn.Module, args: Args) -> torch.optim.Optimizer:
    weights = [p for p in model.parameters() if p.requires_grad]
    matrices = {"params": [p for p in weights if p.ndim > 1], "weight_decay": args.weight_decay}
    others = {"params": [p for p in weights if p.ndim <= 1], "weight_decay": 0.0}
    return torch.optim.AdamW([matrices, others], lr=0.0, eps=args.adam_epsilon, fused=True)


# ==== The method ends here. Below are its models, data and logs, for one device. `rlhf-run` substitutes its own. ====


def main(args: Args) -> None:
    require(os.getenv("WORLD_SIZE", "1") == "1", "this script runs in one process", NeedsRunner)
    require(args.dtype in (None, "float32", "bfloat16"), f"this script has no --dtype {args.dtype}", NeedsRunner)
    require(not args.config, "in Python, read a config with parse(['--config', FILE])")
    require(args.model_name_or_path and args.dataset_name, "give --model_name_or_path and --dataset_name")
    args.check()
    has_bf16 = DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    folder = args.output_dir or f"runs/{SCRIPT}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    require(not any(Path(folder).glob("*")), f"{folder} is not empty: choose another --output_dir")
    args = replace(args, output_dir=folder, dtype=args.dtype or ("bfloat16" if has_bf16 else "float32"))

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    seed_globals(args.seed)
    models = Models(args)
    rows, held_out = models.load_rows()
    run = Run(models, rows, held_out, args)
    try:
        train(run, models, rows, args)
        run.finish()
    except BaseException:  # after an error or Ctrl-C, keep what has been learnt
        run.save()
        raise


class Row(NamedTuple):
    ids: list[int]  # the prompt's tokens
    prompt: Any  # its text or turns
    columns: dict  # the row's other cells
    key: str  # by which it is held out


class Text(NamedTuple):
    ids: list[int]  # the tokens of a prompt and its response
    start: int  # where among them the response starts


class Models:
    """The policy, the reference and the scorers, with all that `train` asks of them."""

    def __init__(self, args: Args) -> None:
        self.args = args
        lm, self.tokenizer = load_lm(args.model_name_or_path)
        self.policy, self.reference = Policy(lm, args), Policy(deepcopy(lm), args).requires_grad_(False)
        self.reward_model = RewardModel(self.tokenizer, args) if args.reward_model_path else None
        require(args.stop_token in ("eos", "none"), "this script stops only at `eos` or `none`", NeedsRunner)
        self.stop_ids = lm.generation_config.eos_token_id if args.stop_token == "eos" else []
        room = context_length(lm.config, self.tokenizer) - args.response_length
        self.limit = min(args.max_prompt_length or room, room)
        tune_for_cpu(nn.ModuleList([self.policy, self.reference]).to(DEVICE))

    def load_rows(self) -> tuple[list[Row], list[Row]]:
        rows, held_out = load_data(self.encode, self.args)
        columns = {name for row in rows + held_out for name in row.columns}
        self.reward_fn = RewardFunction(self.args.reward_fn, columns) if self.args.reward_fn else None
        print(f"First prompt: {self.tokenizer.hf.decode(rows[0].ids)!r}")
        return rows, held_out

    def encode(self, row: dict) -> Row:
        """A row's `messages`, or its `prompt` if that is a chat or stands alone. A final assistant turn is left out."""
        name = "prompt" if row.get("messages") is None or isinstance(row.get("prompt"), list) else "messages"
        prompt = self.tokenizer.read(row, name)
        if isinstance(prompt, str):
            ids = self.tokenizer.text_ids(prompt)
        else:
            is_readable = not self.reward_model or self.reward_model.reads_chats
            require(is_readable, "the reward model reads chats in its own way", NeedsRunner)
            prompt = prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt
            ids = self.tokenizer.piece_ids(self.tokenizer.render(prompt, row, ask=True))
        require(len(ids) <= self.limit, f"longer than {self.limit} tokens (see --max_prompt_length)", Dropped)
        return Row(ids, prompt, {column: x for column, x in row.items() if column != name}, prompt_key(prompt))

    @torch.no_grad()
    def sample(self, prompts: list[Row], copies: int, step: int) -> tuple[list[Text], Tensor, Tensor]:
        """The responses, their log-probs and the mask. Each response has its own random numbers, one for a token."""
        starts, size = [row.ids for row in prompts for _ in range(copies)], self.args.response_length
        generators = [np.random.default_rng([self.args.seed, 1, step, i]) for i in range(len(starts))]
        uniforms = 1 - pad([generator.random(size, np.float32).tolist() for generator in generators])  # (B, T)
        tokens, logprobs = torch.zeros_like(uniforms).long(), torch.zeros_like(uniforms)
        budget = 32 * (self.args.micro_batch_tokens or MICRO_BATCH_TOKENS)  # without gradients, many more tokens fit
        for part in micro_batches({i: len(ids) + size for i, ids in enumerate(starts)}, budget):
            with autocast(self.args):
                drawn = self.policy.sample([starts[i] for i in part], uniforms[part], self.stop_ids)
            tokens[part], logprobs[part] = drawn
        texts = [Text(start + ids[ids >= 0].tolist(), len(start)) for start, ids in zip(starts, tokens.cpu())]
        return texts, logprobs, tokens >= 0

    def score(self, prompts: list[Row], texts: list[Text]) -> tuple[Tensor, list[dict]]:
        """Each response's score, (B,), and its record for samples.jsonl."""
        rows = [row for row in prompts for _ in range(len(texts) // len(prompts))]
        samples = [self.decode(row, text.ids[text.start :]) for row, text in zip(rows, texts)]
        stopped = torch.tensor([sample["stopped"] for sample in samples], device=DEVICE)
        scores, penalty = torch.zeros(len(texts), device=DEVICE), self.args.missing_eos_penalty
        if self.reward_model:
            scores = self.reward_model.score(rows, texts, samples)
            if penalty == "auto" and self.stop_ids and self.reward_model.is_ours:
                scores = torch.where(stopped, scores, cut_off_score(scores))
        if self.reward_fn:
            scores = scores + scores.new_tensor(self.reward_fn.score(samples))
        if self.args.missing_eos_score is not None:
            scores = torch.where(stopped, scores, self.args.missing_eos_score)
        elif isinstance(penalty, int | float):
            scores = torch.where(stopped, scores, scores - penalty)
        require(scores.abs().max() <= 1e15, "a score is NaN, or is beyond 1e15")
        return scores, [sample | {"score": x} for sample, x in zip(samples, scores.tolist())]

    def decode(self, row: Row, ids: list[int]) -> dict:
        """The response as text, without its stop token. Decoded apart from its prompt, it could lose a first space."""
        decode, eos_ids = self.tokenizer.hf.decode, self.policy.lm.generation_config.eos_token_id
        before, whole = decode(row.ids), decode(row.ids + [x for x in ids if x not in eos_ids])
        prompt = row.prompt if isinstance(row.prompt, str) else decode(row.ids, skip_special_tokens=True)
        sample = {"prompt": prompt, "response": whole[common_length(before, whole) :], "prompt_id": digest(row.prompt)}
        return sample | {"length": len(ids), "stopped": ids[-1] in self.stop_ids, "row": row.columns}

    def split(self, texts: list[Text], rows: Iterable[int]) -> Iterator[list[int]]:
        return micro_batches({i: len(texts[i].ids) for i in rows}, self.args.micro_batch_tokens)

    @torch.no_grad()
    def measure(self, model: Callable, texts: list[Text], mask: Tensor) -> Tensor:
        """A model's number at each response token, (B, T), in micro-batches and without gradients."""
        results = torch.zeros(mask.shape, device=DEVICE)
        for part in self.split(texts, range(len(texts))):
            results[part] = model([texts[i] for i in part], mask[part])
        return results

    def record_policy(self, run: Run, ratio: Tensor, entropy: Tensor, mask: Tensor, is_clipped: Tensor) -> None:
        """Means per token, however the loss weighs the tokens."""
        terms = {"val/ratio": ratio, "policy/approxkl_avg": ratio.log() ** 2 / 2, "policy/clipfrac_avg": is_clipped}
        run.record(terms | {"policy/entropy_avg": entropy}, mask)
        if run.updated_step < run.step:  # the policy is still pi_old, so the ratio is 1 or else the gradient is wrong
            gap, limit = ratio.log().abs().sum() / mask.sum(), 0.03 if self.args.dtype == "float32" else 1
            require(gap < limit, f"sampling and training must use one distribution, but log-probs differ by {gap:.2g}")

    def summarise(self, run: Run, rollout: Rollout, prefix: str) -> dict:
        """Means per response. `kl` is a sum over its sampled tokens, and so can be negative by chance."""
        samples = rollout.samples
        if rollout.ref_logprobs is not None:
            kl = (rollout.logprobs - rollout.ref_logprobs).sum(1)
            samples = [sample | {"kl": x} for sample, x in zip(samples, kl.tolist())]
        if prefix != "objective":
            run.samples += samples
            print(*(f"  {prefix}: {x['prompt'][-200:]!r} -> {x['response']!r}" for x in samples[:4]), sep="\n")
        names = {"score": "scores", "kl": "kl", "length": "response_length", "stopped": "stop_rate"}
        means = {name: np.mean([sample[key] for sample in samples]) for key, name in names.items() if key in samples[0]}
        return {f"{prefix}/{name}": x for name, x in means.items()}

    def to_save(self, run: Run) -> Any:
        return self.policy.lm


class Policy(nn.Module):
    def __init__(self, lm: Any, args: Args) -> None:
        super().__init__()
        self.lm, self.args = lm, args

    def forward(self, texts: list[Text], mask: Tensor, temperature: float | None = None) -> tuple[Tensor, Tensor]:
        """Each response token's log-prob, and the entropy before it. Both are (B, T), and 0 where masked."""
        head = self.lm.get_output_embeddings()
        options: dict = {"temperature": temperature or self.args.temperature, "differentiable_entropy": True}
        with autocast(self.args):  # the kernel takes (head(hidden) / temperature).log_softmax(1), but stores no logits
            hidden, tokens = states(self.lm, texts)
            logprobs, entropy = token_logprobs(hidden, head.weight, tokens, head.bias, **options)
        return to_grid(logprobs, mask), to_grid(entropy, mask)

    def logprobs(self, texts: list[Text], mask: Tensor, temperature: float | None = None) -> Tensor:
        return self(texts, mask, temperature)[0]

    def sample(self, prompts: list[list[int]], uniforms: Tensor, stop_ids: list[int]) -> tuple[Tensor, Tensor]:
        """Draw y ~ pi(.|x) for each prompt. Gives the tokens, -1 past the end, and their log-probs. Both are (B, T)."""
        tokens, logprobs = torch.full_like(uniforms, -1).long(), torch.zeros_like(uniforms)
        ids, seen = pad(prompts, side="left"), pad([[1] * len(x) for x in prompts], side="left")  # `seen` masks padding
        rows = torch.arange(len(prompts), device=DEVICE)  # those whose responses have not ended
        cache = transformers.DynamicCache(config=self.lm.config)  # the keys and values of all tokens so far
        linear = self.lm.get_output_embeddings()
        head = output_head(linear.weight, linear.bias)  # the same as `linear`, but it rounds as the kernel does
        for t in range(uniforms.shape[1]):
            positions = (seen.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]  # the padding takes none
            outputs = self.lm.base_model(ids, attention_mask=seen, position_ids=positions, cache=cache, use_cache=True)
            distribution = (head(outputs.last_hidden_state[:, -1]) / self.args.temperature).log_softmax(1)  # of a token
            ids = draw(distribution, uniforms[rows, t, None])  # (rows, 1): the next input
            tokens[rows, t] = ids[:, 0]
            logprobs[rows, t] = distribution.gather(1, ids)[:, 0]

            going = (~torch.isin(ids[:, 0], ids.new_tensor(stop_ids))).nonzero()[:, 0]
            if len(going) == 0:
                break
            if len(going) < len(rows):
                cache.reorder_cache(going)
            rows, ids, seen = rows[going], ids[going], nn.functional.pad(seen[going], (0, 1), value=1)
        return tokens, logprobs


def draw(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    """Like torch.multinomial, but from given random numbers in (0, 1]. (B, vocabulary), (B, 1) -> (B, 1)"""
    cdf = logprobs.exp().cumsum_(1)
    return torch.searchsorted(cdf, uniforms * cdf[:, -1:]).clamp(max=cdf.shape[1] - 1)


def to_grid(x: Tensor, mask: Tensor) -> Tensor:
    """(N,) -> (B, T), and 0 where masked."""
    return mask.float().masked_scatter(mask, x.float())


def states(model: Any, texts: list[Text]) -> tuple[Tensor, Tensor]:
    """The last hidden state before each of the N response tokens, (N, D), and those tokens, (N,)."""
    ids = pad([text.ids for text in texts])  # (B, L), padded on the right, so a causal model needs no mask
    is_response = pad([[t >= text.start for t in range(len(text.ids))] for text in texts])
    b, t = is_response.nonzero().T
    hidden = model.base_model(ids[:, :-1], use_cache=False).last_hidden_state  # position t - 1 predicts token t
    return hidden[b, t - 1], ids[b, t]


class RewardFunction:
    """--reward_fn gets a list for each keyword that it takes. It returns a score for each response."""

    def __init__(self, spec: str, columns: set[str]) -> None:
        path, _, name = spec.rpartition(":")
        require(os.path.isfile(path), f"--reward_fn {spec} should read FILE.py:FUNC, and there is no such file")
        module = sys.modules["reward_fn"] = ModuleType("reward_fn")  # a real module, so that it can use a process pool
        module.__file__ = os.path.abspath(path)
        sys.path.insert(0, os.path.dirname(module.__file__))  # and import a file beside it
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
        require(hasattr(module, name), f"{path} has no {name}")
        self.function, offered = getattr(module, name), columns | {"prompts", "responses"}
        parameters = inspect.signature(self.function).parameters
        named = {name for name, x in parameters.items() if x.kind != x.VAR_KEYWORD}
        is_plain = "responses" in named and named <= offered and not inspect.iscoroutinefunction(self.function)
        require(is_plain, f"{spec} is no plain function of `responses`, among {sorted(offered)}", NeedsRunner)
        self.keywords = named if len(named) == len(parameters) else offered

    def score(self, samples: list[dict]) -> list[float]:
        rows = [deepcopy(x["row"]) | {"prompts": x["prompt"], "responses": x["response"]} for x in samples]
        scores = self.function(**{name: [row.get(name) for row in rows] for name in self.keywords})
        with explained("this script needs a list from --reward_fn, with a number for each response"):
            return [float(score) for score, _ in zip(scores, samples, strict=True)]


class RewardModel:
    """A classifier that reads decoded text, so that it may have a tokenizer of its own."""

    def __init__(self, policy_tokenizer: Tokenizer, args: Args) -> None:
        self.policy_tokenizer, self.args, path = policy_tokenizer, args, str(args.reward_model_path)
        self.model, self.tokenizer, missing = load_model(transformers.AutoModelForSequenceClassification, path)
        self.config, self.is_ours = self.model.config, hasattr(self.model.config, "score_mean")
        is_alike = self.tokenizer.hf.chat_template == policy_tokenizer.hf.chat_template
        self.reads_chats = self.is_ours and is_alike and type(self.config) not in ENCODERS
        self.pad_id = self.config.get_text_config().pad_token_id
        require(not missing, f"{path} has no trained head: train it with reward_model.py")
        require(self.pad_id is not None and not self.config.is_encoder_decoder, f"cannot batch {path}", NeedsRunner)
        labels = {key: i for i, name in self.config.id2label.items() for key in (name, str(i))}
        self.label = labels.get(args.reward_label or ("0" if self.config.num_labels == 1 else None))
        require(self.label is not None, f"give --reward_label, one of {list(labels)}")
        tune_for_cpu(self.model.to(DEVICE))

    @torch.no_grad()
    def score(self, rows: list[Row], texts: list[Text], samples: list[dict]) -> Tensor:
        inputs = [self.encode(row, self.escape(x["response"], text)) for row, text, x in zip(rows, texts, samples)]
        scores = torch.zeros(len(inputs), device=DEVICE)
        for part in micro_batches(dict(enumerate(map(len, inputs))), self.args.micro_batch_tokens):
            ids, seen = pad([inputs[i] for i in part], self.pad_id), pad([[1] * len(inputs[i]) for i in part])
            with autocast(self.args):
                scores[part] = self.model(ids, attention_mask=seen).logits[:, self.label].float()
        return (scores - getattr(self.config, "score_mean", 0.0)) / getattr(self.config, "score_std", 1.0)

    def escape(self, response: str, text: Text) -> str:
        """Break up turn marks and spelt-out control tokens, so that no response forges a turn: <end> gives < end>."""
        sampled = self.policy_tokenizer.hf.convert_ids_to_tokens(text.ids[text.start :])
        for token in self.tokenizer.controls.findall(response):
            if token in self.tokenizer.example or token not in sampled:
                response = response.replace(token, f"{token[0]} {token[1:]}")
        return response

    def encode(self, row: Row, response: str) -> list[int]:
        """Prompt + response + an end token, even if the response was cut off. A text that is too long keeps its end."""
        tokenizer, config, is_encoder = self.tokenizer, self.config, type(self.config) in ENCODERS
        if isinstance(row.prompt, list):
            asked = tokenizer.render(row.prompt, row.columns, ask=True)
            ids = tokenizer.piece_ids(asked) + tokenizer.piece_ids(response + tokenizer.end_of_turn, after=asked)
        elif is_encoder or config.num_labels > 1:  # such a classifier was trained on bare text
            ids = tokenizer.hf.encode(row.prompt + response)
        else:
            ids = tokenizer.text_ids(row.prompt + response, end=tokenizer.hf.eos_token)
        kept = 1 if is_encoder else 0  # an encoder is read at its first token, so that stays too
        return ids[:kept] + ids[kept:][kept - context_length(config, tokenizer) :]


def load_lm(path: str) -> tuple[Any, Tokenizer]:
    """A causal language model that stops at EOS and at the end of a turn, and its tokenizer."""
    lm, tokenizer, missing = load_model(transformers.AutoModelForCausalLM, path)
    is_classifier = "Classification" in str(lm.config.architectures)
    require(not (missing or is_classifier or type(lm.config) in ENCODERS), f"{path} is no causal language model")
    with explained(f"cannot train {path}"):
        ids = torch.tensor([[1, 2, 3, 0]])
        logits = lm.get_output_embeddings()(lm.base_model(ids).last_hidden_state)  # as the kernel computes them
        require(logits.allclose(lm(ids).logits, atol=1e-5), "it scales or caps its logits")
        lm.generation_config.validate(strict=True)  # or else saving would fail, after all the training
    stops = tokenizer.hf.convert_tokens_to_ids([tokenizer.hf.eos_token, tokenizer.end_of_turn])
    lm.generation_config.eos_token_id = sorted({*stops, *np.ravel(lm.generation_config.eos_token_id or []).tolist()})
    return lm, tokenizer


def common_length(a: Sequence, b: Sequence) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


# ---- Text and data. From here on, all five scripts are the same. ----


class Tokenizer:
    """A transformers tokenizer, `hf`. Its control tokens are the special ones and those that mark a chat's turns."""

    def __init__(self, path: str) -> None:
        hf = self.hf = transformers.AutoTokenizer.from_pretrained(path)
        if hf.is_fast and transformers.utils.has_file(path, "tokenizer.json"):  # the model's own class may not obey it
            hf = self.hf = transformers.TokenizersBackend.from_pretrained(path, **hf.special_tokens_map)
        self.opening = hf.encode("")  # BOS, if the tokenizer adds that
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "@"}]  # @ stands for a response
        self.example = self.render(turns, {}) if hf.chat_template else f"{hf.decode(self.opening)}@{hf.eos_token}"
        marks = [x.content for x in hf.added_tokens_decoder.values() if x.special or x.content in self.example]
        self.controls = re.compile("|".join(re.escape(x) for x in marks if x.strip() and "think" not in x.lower()))
        self.end_of_turn, *others = self.controls.findall(self.example.split("@")[-1]) or [hf.eos_token]
        require(not others, "its chat template ends a turn with several tokens")

    def text_ids(self, text: str, end: str = "") -> list[int]:
        """Plain text gets the tokenizer's opening and this `end`, but neither of them twice."""
        text = text.rstrip() if end and text.rstrip().endswith(end) else text + end
        ids = self.hf.encode(text, add_special_tokens=False)
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def piece_ids(self, piece: str, after: str = "") -> list[int]:
        """The tokens of a part of a chat, when it follows the text `after`. Alone, it could gain a leading space."""
        after = after[max((x.start() for x in self.controls.finditer(after)), default=0) :]  # from its last control
        head, ids = (self.hf.encode(x, add_special_tokens=False) for x in (after, after + piece))
        if ids[: len(head)] == head:
            return ids[len(head) :]
        return self.piece_ids(piece, after="\ue000")  # the two merged, so follow a character that merges with nothing

    def render(self, turns: list[dict], row: dict, ask: bool = False) -> str:
        """What the chat template makes of the turns. `ask` adds its generation prompt, which opens a response."""
        require(self.hf.chat_template, "the tokenizer has no chat template", NeedsRunner)
        with explained("refused by the chat template"):
            options = row.get("chat_template_kwargs") or {}
            text = self.hf.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask, **options)
        require(all(turn["content"].strip() in text for turn in turns), "the chat template changes a turn", NeedsRunner)
        return text

    def read(self, row: dict, name: str) -> Any:
        """A row's cell, which is a string or a list of turns."""
        cell: Any = row.get(name)
        require(cell not in (None, []) and str(cell).strip(), f"with no {name} among the columns {list(row)}", Dropped)
        is_chat = isinstance(cell, list) and all(map(is_plain_turn, cell))
        is_text = isinstance(cell, str) and name != "messages" and not re.match(r"\[\s*\{", cell)
        require(is_chat or is_text, f"{name} is neither plain text nor a list of plain turns", NeedsRunner)
        require(is_text or not self.controls.search(str(cell)), "with a control token inside a turn", Dropped)
        return cell


def is_plain_turn(turn: Any) -> bool:
    has_fields = isinstance(turn, dict) and turn.keys() == {"role", "content"}
    return has_fields and turn["role"] in ("system", "user", "assistant") and isinstance(turn["content"], str)


def load_data(encode: Callable, args: Args) -> tuple[list[Row], list[Row]]:
    """Rows to train on, and rows to evaluate on: a `validation` split, or else about a tenth of the prompts."""
    with explained(f"cannot read {args.dataset_name}"):
        if args.dataset_name.endswith(".jsonl"):  # `datasets` would guess the cells' types, and add a time to a date
            with open(args.dataset_name, encoding="utf-8-sig") as file:
                splits = {"train": [{**json.loads(line)} for line in file if line.strip()]}
        else:
            require(not os.path.exists(args.dataset_name), "this script reads only a .jsonl file or a Hub data set")
            splits = datasets.load_dataset(args.dataset_name, args.dataset_config)
    rows = encode_split(splits, args.dataset_train_split, encode)
    prompts, apart = Counter(row.key for row in rows), []
    if args.eval_samples:
        require(max(prompts.values()) <= max(16, len(rows) / 10), "very many rows share one prompt", NeedsRunner)
        if "validation" in splits:
            apart = [row for row in encode_split(splits, "validation", encode) if row.key not in prompts]
        else:  # by a prompt's digest alone, so that every script and seed holds out the same ones
            chosen = {key for key in prompts if int(key, 16) < 2**64 / 10} or {min(prompts)}
            rows, apart = [x for x in rows if x.key not in chosen], [x for x in rows if x.key in chosen]
            require(rows, "every prompt would be held out: give --eval_samples 0", NeedsRunner)
            print(f"{len(apart)} rows are held out from training. To train on all, give --eval_samples 0")
    lowest = set(sorted({row.key for row in apart})[: args.eval_samples])
    return rows, [row for row in apart if row.key in lowest][: args.eval_samples]


def encode_split(splits: Any, split: str, encode: Callable) -> list[Row]:
    require(split in splits, f"no split {split!r}, only {list(splits)}: see --dataset_train_split")
    kept, dropped = [], Counter[str]()
    for row in tqdm(splits[split], "Tokenising", leave=False, delay=3, disable=None):
        odd = [x for x in row if x != x.strip().lower() or x.startswith("input_ids") or (x == "tools" and row[x])]
        require(not odd, f"this script does not read the columns {odd}", NeedsRunner)
        text = json.dumps(row, ensure_ascii=False, default=str)
        require(len(text) < 10**6 and not re.search("[\ud800-\ue000]", text), "a 1 MB row, or bad Unicode", NeedsRunner)
        try:
            kept.append(encode(row))
        except Dropped as reason:
            dropped[str(reason)] += 1
    reasons = "".join(f"; dropped {count} {reason}" for reason, count in dropped.items())
    report = f"kept {len(kept)} of {len(splits[split])} rows{reasons}"
    require(len(kept) >= max(1, dropped.total()), report, NeedsRunner)
    print(f"{split}: {report}")
    return kept


def prompt_key(prompt: Any) -> str:
    """The digest by which a prompt is held out. A chat's covers the turns up to the user's first."""
    if isinstance(prompt, list):
        first = next((i for i, turn in enumerate(prompt) if turn["role"] == "user"), len(prompt))
        prompt = "\n".join(turn["content"].strip() for turn in prompt[: first + 1])
    return digest(prompt.strip())


def digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def seed_globals(*key: Any) -> None:
    """The script does not use the global random generators, but a hook or an edit may."""
    transformers.set_seed(int(digest(key)[:8], 16))


@lru_cache(maxsize=1)
def shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch + 1]).permutation(size)


# ---- Models, the device and the run ----

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MICRO_BATCH_TOKENS = 4096 if DEVICE.type == "cuda" else 512
ENCODERS = transformers.MODEL_FOR_MASKED_LM_MAPPING


def load_model(auto: Any, path: str, **options: Any) -> tuple[Any, Tokenizer, set[str]]:
    """A model with dropout off, its tokenizer, and the weights that its files lack."""
    with explained(f"cannot load {path}" if os.path.isdir(path) else f"no folder {path}, and no usable Hub model"):
        require(not transformers.utils.find_adapter_config_file(path), "it is a LoRA adapter")
        model, info = auto.from_pretrained(path, dtype=torch.float32, output_loading_info=True, **options)
        require(not hasattr(model.config, "quantization_config"), "it is quantised")
        tokenizer = Tokenizer(path)
        hf = tokenizer.hf
        require(hf.vocab_size <= model.config.get_text_config().vocab_size, "it has tokens without embeddings")
        is_plain = hf.encode(f"a{hf.eos_token}") == [*tokenizer.text_ids("a"), hf.eos_token_id]
        require(is_plain or type(model.config) in ENCODERS, "its tokenizer adds, splits or lacks EOS")
    return model, tokenizer, info["missing_keys"]


def context_length(config: Any, tokenizer: Tokenizer) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", 2**31)
    return min(positions - 2 if "roberta" in config.model_type else positions, tokenizer.hf.model_max_length)


def pad(rows: list[list], filler: int = 0, side: str = "right") -> Tensor:
    return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, filler, side).to(DEVICE)


def autocast(args: Args) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=args.dtype == "bfloat16")


def micro_batches(lengths: dict[int, int], budget: int | None) -> Iterator[list[int]]:
    """Rows of similar length, as many at a time as fit into a budget of tokens when they are padded."""
    rows = sorted(lengths, key=lambda row: -lengths[row])
    while rows:
        size = max(1, (budget or MICRO_BATCH_TOKENS) // lengths[rows[0]])
        yield rows[:size]
        del rows[:size]


class Run:
    """Counts the steps. After each it evaluates, logs and saves, as far as each of these is due."""

    def __init__(self, models: Models, rows: list[Row], held_out: list[Row], args: Args) -> None:
        self.models, self.rows, self.held_out, self.args = models, rows, held_out, args
        self.folder, self.source = Path(args.output_dir), Path(__file__).read_bytes()
        self.step = self.updated_step = 0  # the current step, and the last that has changed the weights
        self.state: dict[str, Any] = {"logged": {}}  # what lasts from step to step
        self.metrics: dict[str, Any] = {}  # of the current step
        self.sums: dict[str, Any] = {}  # what `record` has gathered in it
        self.samples: list[dict] = []  # what it adds to samples.jsonl
        self.folder.mkdir(parents=True, exist_ok=True)

    def steps(self, total_steps: int, *optimizers: torch.optim.Optimizer) -> Iterator[int]:
        require(total_steps or self.held_out, "nothing to train, and no rows to evaluate: see --eval_samples")
        self.total_steps, self.optimizers, self.began = total_steps, optimizers, time.perf_counter()
        self.initial = self.evaluate("initial") if total_steps else {}
        for step in range(1, total_steps + 1):
            self.step = step
            seed_globals(self.args.seed, step)
            yield step
            if step < total_steps:  # `finish` ends the last step, even if a `break` makes that an earlier one
                if self.args.eval_steps and step % self.args.eval_steps == 0:
                    self.evaluate("eval")
                self.log()
                if self.args.save_steps and step % self.args.save_steps == 0:
                    self.save()

    def finish(self) -> None:
        final = self.evaluate("eval")
        self.log()
        for name in filter(re.compile(SHOWN).fullmatch, final if self.initial else []):
            print(f"  {name:<24}{self.initial[name.replace('eval/', 'initial/')]:10.4g} -> {final[name]:.4g}")
        self.save(is_finished=True)

    def evaluate(self, prefix: str) -> dict:
        seed_globals(self.args.seed, "evaluation")
        results = evaluate(self, self.models, self.held_out, prefix) if self.held_out else {}
        self.metrics |= results
        return results

    def clip_gradients(self, max_norm: float) -> None:
        weights = [p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]]
        norm = nn.utils.clip_grad_norm_(weights, max_norm or math.inf)
        require(norm.isfinite(), "the gradient is not finite: lower --learning_rate, or use --dtype float32")
        self.record({"train/grad_norm": norm}, 1.0)
        self.updated_step = self.step

    def record(self, terms: dict[str, Tensor], share: Tensor | float) -> None:
        """Log each term's mean, weighted by `share`, over all of this step's micro-batches."""
        for name, x in terms.items():
            weights = torch.ones_like(x, dtype=torch.float32) * share
            self.sums[name] = self.sums.get(name, 0) + torch.stack([(x * weights).sum(), weights.sum()]).detach()

    def mean(self, name: str) -> float:
        return torch.div(*self.sums[name]).item()

    def log(self) -> None:
        if not self.state["logged"]:  # only now, so that a command that fails at once can be given again
            with open(self.folder / "args.yaml", "x") as file:
                yaml.safe_dump(asdict(self.args), file, sort_keys=False)
            (self.folder / "script.py").write_bytes(self.source)
        elapsed, rate = time.perf_counter() - self.began, self.optimizers[0].param_groups[0]["lr"]
        metrics = {"elapsed": elapsed, "learning_rate": rate} | {name: float(x) for name, x in self.metrics.items()}
        metrics |= {name: self.mean(name) for name in self.sums}
        for name, records in {"metrics.jsonl": [metrics], "samples.jsonl": self.samples}.items():
            with open(self.folder / name, "a") as file:
                file.writelines(json.dumps({"step": self.step} | x, default=str) + "\n" for x in records)
        self.state["logged"], self.metrics, self.sums, self.samples = metrics, {}, {}, []
        shown = [f"{name} {x:.4g}" for name, x in metrics.items() if re.fullmatch(SHOWN, name)]
        print(f"step {self.step}/{self.total_steps}, {tqdm.format_interval(elapsed)}: {', '.join(shown)}", flush=True)

    def save(self, is_finished: bool = False) -> None:
        """An unfinished model gets a folder of its own, where no later stage will take it for the finished one."""
        if self.updated_step and self.state["logged"]:  # the first log has made sure that the folder is this run's
            folder = self.folder if is_finished else self.folder / f"step-{self.updated_step}"
            model = self.models.to_save(self)
            require(all(p.isfinite().all() for p in model.parameters()), "the weights are not finite, so are not saved")
            self.models.tokenizer.hf.save_pretrained(folder)
            model.save_pretrained(folder)
            for older in set(self.folder.glob("step-*")) - {folder}:
                shutil.rmtree(older)
            print(f"Saved to {folder}")


# ---- Flags and errors ----

RUNNER_FLAGS = """use_peft load_in_.bit fsdp compile gradient_checkpointing resume export_steps report_to demo
    push_to_hub hub_model_id sanity_check preprocess columns overlong dataset_eval_split dataset_num_proc reward_input
    eval_dataset_name eval_temperature tokenizer_name model_revision attn_implementation trust_remote_code
    ref_model_path num_shared_layers prompt_prefix_tokens min_response_length lora_r lora_alpha lora_target_modules"""


class InputError(Exception):
    """The user's mistake, which `cli` prints as one line."""


class NeedsRunner(InputError):
    """Input that this script leaves to `rlhf-run`. `cli` prints the command to give."""


class Dropped(InputError):
    """The row is left out and counted, and the run goes on."""


def require(condition: object, reason: str, kind: type[InputError] = InputError) -> None:
    if not condition:
        raise kind(reason)


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """Turn a library's complaint into one line. The runner may do better, unless a file is missing."""
    try:
        yield
    except Exception as error:
        kind = InputError if isinstance(error, OSError) else NeedsRunner
        raise kind(f"{problem}: {' '.join(str(error).split()):.300}") from error


def require_positive(args: Args, flags: str, or_zero: bool = False) -> None:
    for name, x in asdict(args).items():
        if name in flags.split() and isinstance(x, int | float):
            require(0 < x < math.inf or (or_zero and x == 0), f"--{name} cannot be {x}")


def parse(flags: list[str]) -> Args:
    """The command line wins over --config. Its values stay text for tyro to read, since YAML misreads 3e-6 and 007."""
    read = partial(tyro.cli, Args, description=__doc__, use_underscores=True)
    config, stored = read(args=flags, return_unknown_args=True)[0].config, list[str]()
    with explained(f"cannot read --config {config}"):
        for name, value in (yaml.load(Path(config).read_bytes(), yaml.BaseLoader) if config else {}).items():
            words = {"true": [f"--{name}"], "false": [f"--no-{name}"], "null": [f"--{name}=None"]}
            stored += words.get(str(value).lower(), [f"--{name}", *map(os.path.expanduser, np.ravel(value))])
    for unknown in reversed(read(args=stored + flags, return_unknown_args=True)[1]):  # name a typed flag first
        name = unknown.split("=")[0].removeprefix("--").removeprefix("no-").replace("-", "_")
        require(not re.fullmatch("|".join(RUNNER_FLAGS.split()), name), f"this script has no --{name}", NeedsRunner)
    return read(args=[*stored, *flags, "--config=None"])


def cli() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # with huge pages, a new CPU tensor is much quicker to get
    torch.set_flush_denormal(True)  # some CPUs are very slow on numbers below 1e-38
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as for Ctrl-C, save the model and stop
    try:
        main(parse(sys.argv[1:]))
    except NeedsRunner as error:
        processes = os.getenv("LOCAL_WORLD_SIZE")
        runner = f"torchrun --nproc-per-node {processes} -m rlhf_run" if processes else "rlhf-run"
        sys.exit(f"error: {error}. Use: {runner} {shlex.join(sys.argv)}")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped early. Only a run that began with `rlhf-run` can be resumed")


if __name__ == "__main__":
    cli()
