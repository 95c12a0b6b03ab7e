"""Supervised fine-tuning (SFT): raise the likelihood of demonstrations. The first stage of RLHF.

    python sft.py --config recipes/tiny/sft.yaml

The loss is the mean of -log pi(token | all before it) over the trained tokens of a batch. Those are all of a plain
text, a prompt's completion, or a conversation's assistant turns, each with the token that ends it. It follows Stiennon
et al. 2020 (arXiv:2009.01325), with dropout off. Huang et al. 2024 (arXiv:2403.17031) also use --train_on_prompt.
"""

from __future__ import annotations

import hashlib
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
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import datasets
import numpy as np
import torch
import transformers
import tyro
import yaml
from torch import Tensor, nn
from tqdm import tqdm

from rlhf_kernels import token_logprobs, tune_for_cpu

SCRIPT = "sft"
SHOWN = ".*/loss"  # all metrics go to metrics.jsonl, and those that match this pattern are also printed


@dataclass
class Args:
    # The method
    train_on_prompt: bool = False  # Take the loss on every token, not only on completions and assistant turns.
    max_length: int | None = None  # Cut a row to this many tokens. By default 1024, and never above the context.
    batch_size: int = 128  # Rows per step.
    num_train_epochs: float = 1.0  # How many times to go through the data.
    max_steps: int | None = None  # Train for this many steps instead. 0 only evaluates.
    learning_rate: float = 3e-6  # The peak learning rate.
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "cosine"  # Linear and cosine decay to 0.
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
    eval_samples: int = 1024  # Evaluate on at most this many rows. 0 turns evaluation off.

    def check(self) -> None:
        require_positive(self, "max_length batch_size num_train_epochs adam_epsilon micro_batch_tokens")
        require_positive(self, "max_steps seed save_steps eval_steps eval_samples", or_zero=True)
        require_positive(self, "learning_rate warmup_steps weight_decay max_grad_norm", or_zero=True)


def train(run: Run, models: Models, rows: list[Row], args: Args) -> None:
    optimizer = make_optimizer(models.policy, args)
    for step in run.steps(count_steps(rows, args), optimizer):  # which logs, evaluates and saves after each
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, run.total_steps, args)

        # 1. Take the next rows. `row.ids` has a row's tokens, and `row.trained` says which the loss falls on.
        batch = next_batch(rows, step, args)
        run.metrics["train/tokens"] = sum(len(row.ids) for row in batch)

        # 2. Back-propagate the mean loss over the trained tokens.
        share = 1 / sum(sum(row.trained) for row in batch)  # each token's share of that mean
        for part in models.split(batch):  # a few rows at a time, to fit into memory. Their gradients add up
            loss = -models.policy([batch[i] for i in part])  # per token. A new term goes here
            (loss * share).sum().backward()
            run.record({"train/loss": loss}, share)

        # 3. Update the weights.
        run.clip_gradients(args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()


def evaluate(run: Run, models: Models, rows: list[Row], prefix: str) -> dict:
    """The same loss on held-out rows. `prefix` is "initial" before training, and then "eval"."""
    loss = -models.total_logprob(rows) / sum(sum(row.trained) for row in rows)
    return {f"{prefix}/loss": loss, f"{prefix}/perplexity": loss.exp()}


def count_steps(rows: list[Row], args: Args) -> int:
    per_epoch = math.ceil(len(rows) / args.batch_size)
    return math.ceil(args.num_train_epochs * per_epoch) if args.max_steps is None else args.max_steps


def next_batch(rows: list[Row], step: int, args: Args) -> list[Row]:
    """Each epoch has an order of its own, and may end in a smaller batch."""
    epoch, batch = divmod(step - 1, math.ceil(len(rows) / args.batch_size))
    return [rows[i] for i in shuffled(len(rows), args.seed, epoch)[batch * args.batch_size :][: args.batch_size]]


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
    ids: list[int]  # the tokens
    trained: list[bool]  # whether the loss falls on each. It never does on the first, which nothing predicts
    is_cut: bool  # by --max_length
    key: str  # of its prompt, by which it is held out


class Models:
    def __init__(self, args: Args) -> None:
        lm, self.tokenizer = load_lm(args.model_name_or_path)
        self.args, self.policy = args, Policy(lm, args).to(DEVICE)
        self.limit = min(args.max_length or 1024, context_length(lm.config, self.tokenizer))
        tune_for_cpu(self.policy)

    def load_rows(self) -> tuple[list[Row], list[Row]]:
        rows, held_out = load_data(self.encode, self.args)
        print(f"{sum(row.is_cut for row in rows)} rows are cut to {self.limit} tokens. The first row is:")
        for is_trained, stretch in groupby(zip(rows[0].ids, rows[0].trained), key=lambda pair: pair[1]):
            print("  trained" if is_trained else "  context", repr(self.tokenizer.hf.decode([x for x, _ in stretch])))
        return rows, held_out

    def encode(self, row: dict) -> Row:
        """A row with `messages`, or `prompt` and `completion`, or `text`."""
        tokenizer, names = self.tokenizer, {name for name, cell in row.items() if cell is not None}
        name = "messages" if "messages" in names else "completion" if {"prompt", "completion"} <= names else "text"
        response = tokenizer.read(row, name)
        prompt = tokenizer.read(row, "prompt") if name == "completion" else response[:0]  # an empty string or list
        require(type(prompt) is type(response), "a string beside a chat", NeedsRunner)
        if isinstance(response, str):  # a token that holds any part of the completion is trained
            ids = tokenizer.text_ids(prompt + response, end=tokenizer.hf.eos_token)
            start = common_length(ids, tokenizer.text_ids(prompt)) if prompt else 1
            require(start, "a prompt that has no token of its own", NeedsRunner)
            trained = [t >= start for t in range(len(ids))]
        else:
            ids, trained = chat_tokens(tokenizer, prompt + response, max(1, len(prompt)), row)
        trained = [False] + [self.args.train_on_prompt or x for x in trained[1 : self.limit]]
        require(any(trained), f"with nothing to train within {self.limit} tokens (see --max_length)", Dropped)
        return Row(ids[: self.limit], trained, len(ids) > self.limit, prompt_key(prompt or response))

    def split(self, rows: list[Row]) -> Iterator[list[int]]:
        return micro_batches({i: len(row.ids) for i, row in enumerate(rows)}, self.args.micro_batch_tokens)

    @torch.no_grad()
    def total_logprob(self, rows: list[Row]) -> Tensor:
        return torch.cat([self.policy([rows[i] for i in part]) for part in self.split(rows)]).sum()

    def to_save(self, run: Run) -> Any:
        return self.policy.lm


class Policy(nn.Module):
    def __init__(self, lm: Any, args: Args) -> None:
        super().__init__()
        self.lm, self.args = lm, args

    def forward(self, rows: list[Row]) -> Tensor:
        """log pi(token | all before it) at the N trained tokens of the rows, (N,)."""
        ids = pad([row.ids for row in rows])  # (B, L), padded on the right, so a causal model needs no mask
        b, t = pad([row.trained for row in rows]).nonzero().T  # position t - 1 predicts ids[b, t]
        head = self.lm.get_output_embeddings()
        with autocast(self.args):  # the kernel gives head(hidden).log_softmax(1) at each token, but stores no logits
            hidden = self.lm.base_model(ids, use_cache=False).last_hidden_state[b, t - 1]  # (N, D)
            return token_logprobs(hidden, head.weight, ids[b, t], head.bias)[0]


def chat_tokens(tokenizer: Tokenizer, turns: list[dict], first: int, row: dict) -> tuple[list[int], list[bool]]:
    """A chat's tokens. Each response from turn `first` on is trained, up to the token that ends it:

    <start>user Hi<end><start>assistant [Hello<end>]<start>user Thanks<end><start>assistant [Bye<end>]
    """
    wanted = [i for i in range(first, len(turns)) if turns[i]["role"] == "assistant"]
    require(wanted and turns[wanted[-1]]["content"].strip(), "with no response", Dropped)
    ids, trained, text = list[int](), list[bool](), ""
    for i in wanted:
        prompt, response = split_chat(tokenizer, turns[: i + 1], row)
        require(prompt.startswith(text) and turns[i]["content"].strip(), "a turn is rewritten or empty", NeedsRunner)
        context_ids = tokenizer.piece_ids(prompt.removeprefix(text), after=text)
        response_ids = tokenizer.piece_ids(response, after=prompt)
        ids += context_ids + response_ids
        trained += [False] * len(context_ids) + [True] * len(response_ids)
        text = prompt + response
    return ids, trained


def split_chat(tokenizer: Tokenizer, turns: list[dict], row: dict) -> tuple[str, str]:
    """A chat's prompt, and its last turn as it would be sampled after that, up to the token that ends it."""
    require(len(turns) > 1 and turns[-1]["role"] == "assistant", "with no response after another turn", Dropped)
    prompt, whole = tokenizer.render(turns[:-1], row, ask=True), tokenizer.render(turns, row)
    response, end, _ = whole.removeprefix(prompt).partition(tokenizer.end_of_turn)
    is_as_sampled = whole.startswith(prompt) and end and whole.count("</think>") < 2
    require(is_as_sampled, "the chat template does not write a response as it would be sampled", NeedsRunner)
    return prompt, response + end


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
