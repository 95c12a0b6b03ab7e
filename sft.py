"""Supervised fine-tuning: raise the likelihood of demonstrations. The first stage of RLHF.

The loss is the mean of -log pi(token | all before it) over the trained tokens of a batch. Trained are: all of a plain
text, a prompt's completion, or a conversation's assistant turns, each with the token that ends it. This is the first
stage of Stiennon et al. 2020 (arXiv:2009.01325). The N+ code (Huang et al. 2024) trains on prompts too, which is
--train_on_prompt here.

    python sft.py --config recipes/tiny/sft.yaml
"""

import csv
import difflib
import hashlib
import inspect
import json
import math
import os
import re
import runpy
import sys
import tempfile
import textwrap
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TextIO
from unittest import mock

import datasets
import huggingface_hub
import jinja2
import numpy as np
import pyarrow.parquet
import rich
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
import tyro
import yaml
from rich.table import Table
from rich.text import Text
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers import AutoModelForCausalLM
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer

from rlhf_kernels import keep_gradient, kept_gradient, speed_up_linear_layers, token_logprobs

__all__ = ["Args", "main"]


@dataclass
class Args:
    # Presets
    config: str | None = None
    """YAML file with values for any of these flags. The command line wins."""
    sanity_check: bool = False
    """Three small steps on a slice of the data, reported and pushed nowhere."""

    # Model
    model_name_or_path: str = ""
    """Hub id or folder of the model to train. A LoRA adapter is merged into its base on loading."""
    tokenizer_name: str | None = None
    """Hub id or folder of the tokenizer, if not the model's own."""
    model_revision: str | None = None
    """Branch, tag or commit of the model on the Hub."""
    attn_implementation: str | None = None
    """eager, sdpa, flash_attention_2, ... By default transformers chooses."""
    trust_remote_code: bool = False
    """Run the code that comes with a model."""

    # Data
    dataset_name: str = ""
    """Hub id, folder, or a .jsonl .json .csv .tsv .parquet or .txt file."""
    dataset_config: str | None = None
    """Configuration of a Hub data set."""
    dataset_train_split: str = "train"
    """Split to train on. In a folder, a file's name is its split."""
    dataset_eval_split: str | None = None
    """Split to evaluate on. By default `validation`, or else up to a tenth of the rows is held out."""
    eval_dataset_name: str | None = None
    """A separate source to evaluate on."""
    dataset_num_proc: int = 1
    """Processes that tokenise."""
    columns: tuple[str, ...] = ()
    """NEW=OLD ...: rename columns. OLD may be nested, as in prompt=prompt.text."""
    preprocess: str | None = None
    """FILE.py:FUNC, which takes a row and returns a row, or None to drop it. It runs after --columns."""

    # Training
    batch_size: int = 128
    """Rows per step, over all processes."""
    num_train_epochs: float = 1.0
    """Passes over the data."""
    max_steps: int | None = None
    """Train for this many steps instead."""
    max_length: int | None = None
    """Most tokens in a row. By default 1024, or the model's context if that is shorter."""
    overlong: Literal["drop", "keep_start", "keep_end"] = "keep_start"
    """What to do with a longer row: drop, keep_start or keep_end."""
    train_on_prompt: bool = False
    """Take the loss on every token, not only on completions and assistant turns."""

    # Optimiser (AdamW)
    learning_rate: float = 3e-6
    """Peak learning rate."""
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "cosine"
    """linear or cosine decay to 0, or constant."""
    warmup_steps: int = 0
    """Steps over which the rate rises to its peak."""
    weight_decay: float = 0.0
    """Decoupled weight decay, on matrices only."""
    adam_epsilon: float = 1e-5
    """The value in Ziegler's and the N+ code; PyTorch's is 1e-8."""
    max_grad_norm: float = 0.0
    """Clip the gradient to this norm. 0 does not clip."""
    seed: int = 0
    """Decides all that is random."""

    # Memory and scale
    micro_batch_tokens: int | None = None
    """Tokens per forward pass: 512 on a CPU, else 4096. It changes memory and speed, not the result."""
    dtype: Literal["float32", "bfloat16", "bfloat16-pure"] | None = None
    """float32, bfloat16 (autocast over fp32 weights; the default on GPUs that have it) or bfloat16-pure."""
    gradient_checkpointing: bool = False
    """Recompute each layer's activations in backward."""
    use_peft: bool = False
    """Train LoRA adapters, and any new head, instead of all weights."""
    lora_r: int = 16
    """Rank of the adapters."""
    lora_alpha: int = 32
    """Adapters are scaled by alpha / r."""
    lora_target_modules: tuple[str, ...] = ()
    """Names of the modules to adapt. By default, all linear layers but the output head."""
    load_in_4bit: bool = False
    """Hold the frozen weights in NF4."""
    load_in_8bit: bool = False
    """Hold the frozen weights in int8."""
    fsdp: bool = False
    """Under torchrun, shard the models with FSDP2 instead of copying them with DDP."""

    # Evaluation and output
    eval_samples: int = 1024
    """Most rows to evaluate on. 0 turns evaluation off."""
    eval_steps: int = 0
    """Evaluate every so many steps, as well as at the end."""
    output_dir: str = ""
    """A new or empty folder. By default, a new one under runs/."""
    save_steps: int = 100
    """Replace the checkpoint every so many steps, and at the end. 0 writes none."""
    resume: bool = False
    """Go on from the checkpoint in --output_dir."""
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """tensorboard, wandb or both, beside metrics.jsonl."""
    push_to_hub: bool = False
    """Upload the model with a model card. A new repository is private."""
    hub_model_id: str | None = None
    """USER/NAME on the Hub. By default, the name of --output_dir."""


# ---- The algorithm. A row has token `ids` and, in `trained`, whether the loss falls on each. ----


class LanguageModel(nn.Module):
    def __init__(self, lm: Model) -> None:
        super().__init__()
        self.lm, self.softcap = lm, getattr(lm.config.get_text_config(), "final_logit_softcapping", None)
        self.fused = head_is_plain(lm, self.softcap)

    def forward(self, rows: list[dict]) -> Tensor:
        """-log pi of the rows' trained tokens, (N,). The output head sees only the positions that predict one."""
        ids, _ = pad([row["ids"] for row in rows])  # on the right, so a causal model needs no mask
        b, t = tensor([(b, t) for b, row in enumerate(rows) for t, on in enumerate(row["trained"]) if on]).T
        if not self.fused:
            logits = self.lm(ids, use_cache=False).logits[b, t - 1]
            return nn.functional.cross_entropy(logits.float(), ids[b, t], reduction="none")
        hidden = self.lm.base_model(ids, use_cache=False).last_hidden_state[b, t - 1]  # (N, D)
        head = self.lm.get_output_embeddings()
        return -token_logprobs(hidden, head.weight, ids[b, t], head.bias, softcap=self.softcap)[0]


def sft_loss(model: nn.Module, indices: list[int], rows: list[dict]) -> tuple[Tensor, dict[str, Tensor]]:
    """A sum, so that micro-batches add up to the same mean however they are cut."""
    return model([rows[i] for i in indices]).sum(), {}


def trained_tokens(tokenizer: Tokenizer, whole: "Content", skip: int) -> tuple[list[int], list[bool]]:
    """Tokenise it as one, and mark each token that holds part of a reply after `skip` characters or turns."""
    text, is_chat = finished_text(tokenizer, whole), not isinstance(whole, str)
    ids = tokenize(tokenizer, text, is_chat)
    trained = [False] * len(ids)
    spans = [(skip, len(text))] if isinstance(whole, str) else reply_spans(tokenizer, whole, skip, text)
    for start, stop in spans:
        first = common_length(ids, tokenize(tokenizer, text[:start], is_chat)) if start else 0
        last = len(ids) if stop == len(text) else len(tokenize(tokenizer, text[:stop], is_chat))
        trained[first:last] = [True] * (last - first)
    if skip and trained[0]:  # the whole prompt merged into the reply's first token, which needs one to follow
        return [tokenizer.eos_token_id, *ids], [False, *trained]
    return ids, trained


def reply_spans(tokenizer: Tokenizer, messages: list[dict], skip: int, text: str) -> Iterator[tuple[int, int]]:
    """Where in the text each reply starts, and where its terminator ends. The template needs no markers for this."""
    end = turn_end(tokenizer)[0]
    for i in (i for i, message in enumerate(messages) if i >= max(skip, 1) and message["role"] == "assistant"):
        before = chat(tokenizer, messages[:i], add_generation_prompt=True)
        if not text.startswith(before):
            raise Unusable("rendered unlike its own prompt by the chat template (--train_on_prompt takes it)")
        if i == len(messages) - 1:
            yield len(before), len(text)
        else:
            yield len(before), min(text.index(end, len(before)) + len(end), len(chat(tokenizer, messages[: i + 1])))


# ---- The training loop ----


def train(run: "Run", model: LanguageModel, tokenizer: Tokenizer, data: "Data", args: Args) -> None:
    held_out = data.eval.to_list()
    initial = evaluate(model, held_out, "initial", args) if held_out and run.step == 0 else {}
    for step in run.steps(show={"loss": "train/loss"}):
        # 1. Take the next rows.
        rows = data.train.select(rows_of_epoch_step(len(data.train), step, args)).to_list()
        sizes = {i: len(row["ids"]) for i, row in enumerate(rows)}

        # 2. Descend the mean loss of all their trained tokens.
        metrics = run.descend(partial(sft_loss, rows=rows), sizes, count=sum(sum(row["trained"]) for row in rows))

        # 3. Now and then, see how it does on rows that it does not train on.
        if held_out and run.due(args.eval_steps):
            metrics |= evaluate(model, held_out, "eval", args)
            samples = write_samples(model, tokenizer, held_out[:3], args)
            run.log_samples(samples, show=samples)
        run.log(metrics | {"train/tokens": sum(sizes.values())} | (initial if step == 1 else {}))


def evaluate(model: LanguageModel, rows: list[dict], prefix: str, args: Args) -> dict[str, float]:
    def row_losses(indices: list[int]) -> list[Tensor]:
        losses = model([rows[i] for i in indices]).split([sum(rows[i]["trained"]) for i in indices])
        return [torch.stack([loss.sum() for loss in losses])]

    (losses,) = infer(row_losses, [len(row["ids"]) for row in rows], args)
    loss = losses.sum() / sum(sum(row["trained"]) for row in rows)
    return {f"{prefix}/loss": loss.item(), f"{prefix}/perplexity": loss.exp().item()}


def write_samples(model: LanguageModel, tokenizer: Tokenizer, rows: list[dict], args: Args) -> list[dict]:
    """Greedy replies to the rows' prompts. A row that is trained throughout gives its first half as the prompt."""
    samples, context = [], context_length(model.lm.config, tokenizer)
    with gathered(model), forward_pass(args):
        for row in rows:
            start = row["trained"].index(True)
            ids, mask = pad([row["ids"][: start if start > 1 else len(row["ids"]) // 2]])
            output = model.lm.generate(ids, attention_mask=mask, max_new_tokens=min(48, context - ids.shape[1]))
            prompt, response = (tokenizer.decode(x.tolist()) for x in (ids[0], output[0, ids.shape[1] :]))
            samples.append({"prompt": prompt, "response": response})
    return samples


def main(args: Args) -> None:
    with launch(args) as args:
        config = load_config(args.model_name_or_path, args, causal=True)
        tokenizer = load_tokenizer(args.tokenizer_name or args.model_name_or_path, args, config)
        limit = length_limit(config, tokenizer, args)
        encode = partial(encode_row, tokenizer, limit, args.overlong, args.train_on_prompt)
        data = on_main(lambda: load_data(encode, args))
        model = shard(LanguageModel(make_trainable(load_causal_lm(tokenizer, args), args)), args)
        run = Run(model, steps_to_take(len(data.train), args), data.digest, args)
        train(run, model, tokenizer, data, args)
        run.finish(AutoModelForCausalLM, model.lm, tokenizer)


# ---- Rows ----

ROW_FORMS = [("messages",), ("prompt", "completion"), ("text",)]
COLUMNS = {"messages", "prompt", "completion", "text"}
FEATURES = {"ids": datasets.List(datasets.Value("int32")), "trained": datasets.List(datasets.Value("bool"))}


def encode_row(tokenizer: Tokenizer, limit: int, overlong: str, train_on_prompt: bool, row: dict, form: tuple) -> dict:
    parts = [content(row, name) for name in form]
    whole = join(*parts) if len(parts) == 2 else parts[0]
    skip = len(parts[0]) if len(parts) == 2 and type(parts[0]) is type(whole) else 0
    while isinstance(whole, list) and len(whole) > 1 and whole[-1]["role"] != "assistant":
        whole = whole[:-1]  # a last question that nobody answered
    if train_on_prompt:
        ids = finished_ids(tokenizer, whole, encoder=False)
        trained = [True] * len(ids)
    else:
        ids, trained = trained_tokens(tokenizer, whole, skip)
    note = f"cut to --max_length {limit}" if len(ids) > limit else None
    ids, trained = cut(ids, limit, overlong), [False, *cut(trained, limit, overlong)[1:]]  # nothing predicts the first
    if not any(trained):
        raise Unusable("no trained token" + " left after the cut" * bool(note))
    return {"ids": ids, "trained": trained, "note": note}


def length_limit(config: transformers.PreTrainedConfig, tokenizer: Tokenizer, args: Args) -> int:
    context = context_length(config, tokenizer)
    if args.max_length is not None and not 2 <= args.max_length <= context:
        fail(f"--max_length must be between 2 and the model's context of {context} tokens")
    return args.max_length or min(1024, context)


def steps_to_take(size: int, args: Args) -> int:
    return args.max_steps or math.ceil(args.num_train_epochs * math.ceil(size / args.batch_size))


def rows_of_epoch_step(size: int, step: int, args: Args) -> np.ndarray:
    """An epoch takes each row once, so its last batch may be short. The order is a function of (seed, epoch)."""
    epoch, batch = divmod(step - 1, math.ceil(size / args.batch_size))
    return epoch_order(size, args.seed, epoch)[batch * args.batch_size : (batch + 1) * args.batch_size]


# ---- Flags ----

SCRIPT = "sft"
PRESETS: dict[str, dict] = {}
BUILT_IN_ROWS: list[dict] = []
RUN_LENGTH = POSITIVE = ["num_train_epochs", "max_steps"]
NEEDS: dict[str, str] = {}


def own_mistakes(args: Args) -> dict[str, Any]:
    """Each message, with whether it applies."""
    return {"give --max_steps or --num_train_epochs, not both": args.max_steps and args.num_train_epochs != 1}


# ---- Plumbing. From here on, a name that also appears in another of the three scripts means the same code. ----

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
MAX_ROW_CHARACTERS = 1_000_000
CHECKPOINT_FORMAT = "1"
FILE_TYPES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt")
FREE_ON_RESUME = {"output_dir", "resume", "micro_batch_tokens", "fsdp", "gradient_checkpointing", "dataset_num_proc"}
FREE_ON_RESUME |= {"save_steps", "eval_steps", "report_to", "push_to_hub", "hub_model_id", "attn_implementation"}
CLASSIFIER_HEADS = ("score", "classifier", "pre_classifier", "pooler")
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' and eos_token else '' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)
Content = str | list[dict]  # plain text or a conversation


def printable(text: str) -> str:
    """Users' text must not steer the terminal: spell out control and direction characters."""
    return re.sub("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], text)


def say(message: str) -> None:
    if RANK == 0:
        tqdm.write(printable(message))


def fail(message: str) -> NoReturn:
    sys.exit("error: " + printable(message))


@contextmanager
def explained(context: str) -> Iterator[None]:
    """Turn an exception from a library or a hook into one line. Running out of GPU memory has its own message."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        fail(f"{context}: {type(error).__name__}: {' '.join(str(error).split()):.400}")


def as_flags(values: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in values.items():
        if isinstance(getattr(Args, name), bool) and isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list | tuple):
            flags += [f"--{name}", *map(str, value)]
        elif value is not None or getattr(Args, name) is None:
            flags.append(f"--{name}={value}")
    return flags


def parse(flags: list[str]) -> Args:
    """The command line over --config over a preset. All pass through tyro, so `3e-6` is a number in YAML too."""

    def refuse(unknown: list[str], source: str) -> None:
        for name in unknown:
            close = difflib.get_close_matches(name.strip("-").split("=")[0], asdict(Args()), 1, 0.75)
            hint = f"did you mean {close[0]}? See" if close else "see"
            fail(f"unknown {source} {name}: {hint} --help, and docs/trl.md for TRL's flags")

    args, unknown = tyro.cli(Args, args=flags, return_unknown_args=True, use_underscores=True)
    refuse(unknown, "flag")
    values: dict[str, Any] = {}
    if args.config:
        with explained(f"cannot read --config {args.config}"):
            data = Path(args.config).read_bytes()
            spelt = yaml.load(data, yaml.BaseLoader)  # all strings: YAML would turn 007 into 7, and `no` into False
            for key, value in (yaml.safe_load(data) or {}).items():
                name = str(key).lstrip("-").replace("-", "_")
                values[name] = value if value is None or type(getattr(Args, name, None)) is bool else spelt[key]
            if len(values) < len(getattr(yaml.compose(data), "value", [])):
                raise ValueError("a key appears twice")
        refuse([name for name in values if name not in asdict(Args())], f"key in {args.config}:")
    presets = [name for name in PRESETS if getattr(args, name) or values.get(name)]
    values = {key: value for name in presets for key, value in PRESETS[name].items()} | values
    args = tyro.cli(Args, args=as_flags(values) + flags, use_underscores=True)
    applied: dict = dict.fromkeys(presets, False) | {"config": None}
    return replace(args, **applied)


def check_flags(args: Args) -> None:
    flags, quantised = asdict(args), args.load_in_4bit or args.load_in_8bit
    for name, value in flags.items():
        positive = name in [*POSITIVE, "batch_size", "micro_batch_tokens", "dataset_num_proc", "lora_r", "adam_epsilon"]
        lowest = -math.inf if name == "missing_eos_score" else 0
        if type(value) in (int, float) and not (lowest <= value < math.inf and (value or not positive)):
            fail(f"--{name} must be {'above 0' if positive else 'finite and 0 or more'}, not {value}")
    needs = dict.fromkeys(["lora_r", "lora_alpha", "lora_target_modules", "load_in_4bit", "load_in_8bit"], "use_peft")
    needs |= dict.fromkeys(["eval_steps", "eval_dataset_name", "dataset_eval_split"], "eval_samples")
    for name, other in (NEEDS | needs | {"hub_model_id": "push_to_hub", "resume": "output_dir"}).items():
        if flags[name] not in (getattr(Args, name), []) and not flags[other]:
            fail(f"--{name} has no effect without --{other}: set that, or leave --{name} at its default")
    mistakes = {
        "no model: give --model_name_or_path, or a --config": not args.model_name_or_path,
        "no data: give --dataset_name, or a --config": not args.dataset_name,
        "give --load_in_4bit or --load_in_8bit, not both": args.load_in_4bit and args.load_in_8bit,
        "--fsdp cannot shard quantised weights: drop one of the two": args.fsdp and quantised,
        "--fsdp needs several processes: start with torchrun --nproc-per-node N": args.fsdp and WORLD == 1,
        "--model_revision is for Hub models only": args.model_revision and Path(args.model_name_or_path).is_dir(),
    }
    extras = [("lora", "peft", args.use_peft), ("quant", "bitsandbytes", quantised)]
    for extra, package, wanted in extras + [(name, name, True) for name in args.report_to]:
        if wanted and not find_spec(package):
            fail(f"{package} is missing: pip install {package}, or the [{extra}] extra")
    for message, applies in (mistakes | own_mistakes(args)).items():
        if applies:
            fail(message)


def check_output(args: Args) -> str:
    """Settle the output folder and the credentials. Nothing is written yet, so a refused start leaves no trace."""
    folder = Path(args.output_dir or f"runs/{SCRIPT}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")
    with explained(f"cannot write to {folder}; choose another --output_dir"):
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.absolute().parents) if path.exists())).close()
    if {path.name for path in folder.glob("*")} - {"args.yaml.partial"}:
        if not args.resume:
            fail(f"{folder} is not empty: add --resume to go on with its run, or choose another --output_dir")
        if (folder / "config.json").exists() and not (folder / "checkpoint.safetensors").exists():
            fail(f"{folder} holds a finished model and no checkpoint to resume: choose another --output_dir")
        with explained(f"{folder} holds no run to resume"):
            saved, now = dict(yaml.safe_load((folder / "args.yaml").read_bytes())), json.loads(json.dumps(asdict(args)))
        free = FREE_ON_RESUME | set(RUN_LENGTH if args.lr_scheduler_type == "constant" else [])
        changed = [f"--{name} (was {old})" for name, old in saved.items() if name not in free and now.get(name) != old]
        if changed:
            fail(f"--resume would change the experiment: {', '.join(changed)}. Use --config {folder / 'args.yaml'}")
    if args.push_to_hub:
        with explained("--push_to_hub needs a valid --hub_model_id and a token with write access (hf auth login)"):
            huggingface_hub.whoami()
            huggingface_hub.create_repo(args.hub_model_id or folder.resolve().name, private=True, exist_ok=True)
    if "wandb" in args.report_to:
        import wandb

        with explained("--report_to wandb needs `wandb login`, or WANDB_MODE=offline"):
            if wandb.setup().settings.mode == "online" and not wandb.login():
                raise PermissionError("no API key")
    return str(folder)


@contextmanager
def launch(args: Args) -> Iterator[Args]:
    """Resolve and check the flags, and join the other processes."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: a fresh CPU tensor takes far fewer page faults
    args = parse(as_flags({name: value for name, value in asdict(args).items() if value != getattr(Args, name)}))
    check_flags(args)
    if args.sanity_check:
        small = min(args.batch_size, max(8, getattr(args, "num_mini_batches", 1)))
        args = replace(args, batch_size=small, eval_samples=min(args.eval_samples, 8), report_to=())
        args = replace(args, push_to_hub=False, hub_model_id=None)
    has_bf16 = device().type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    args.dtype = args.dtype or ("bfloat16" if has_bf16 else "float32")
    if args.dtype == "bfloat16-pure" and 0 < args.learning_rate < 2e-5:
        say(f"warning: bf16 weights round most steps of {args.learning_rate:g} away; --dtype bfloat16 keeps them")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()  # downloads only
    if device().type == "cuda":
        torch.cuda.set_device(device())
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours change at every pass
    if WORLD > 1:  # the timeout is long because the others wait while the first process prepares the data
        dist.init_process_group("nccl" if device().type == "cuda" else "gloo", timeout=timedelta(hours=2))
    try:
        args.output_dir = on_main(lambda: check_output(args))
        yield args
    except torch.OutOfMemoryError:
        fail("out of GPU memory: lower --micro_batch_tokens, or try --gradient_checkpointing, --use_peft or --fsdp")
    except (OSError, safetensors.SafetensorError) as error:
        fail(f"{error}. Once that is mended, --resume goes on from the last checkpoint")
    if WORLD > 1:
        dist.destroy_process_group()


def cli() -> None:
    if {"-h", "--help"} & set(sys.argv):  # tyro would list a flat dataclass as one block; show it by its sections
        print(__doc__)
        for title, name, text in re.findall(r'(?:# (.*)\n +)?(\w+): .*\n +"""(.*)"""', inspect.getsource(Args)):
            default = getattr(Args, name)
            shown = "" if default in (None, "", ()) or default is False else f" [{default}]"
            entry = textwrap.fill(f"  --{name:<27}{text}{shown}", 110, subsequent_indent=" " * 31)
            print(f"\n{title}\n{entry}" if title else entry)
        return
    torch.set_flush_denormal(True)  # sharp attention gives gradients below 1e-38, on which Intel CPUs are slow
    main(parse(sys.argv[1:]))


# Devices and processes


@cache
def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("mps" if torch.backends.mps.is_available() and WORLD == 1 else "cpu")


def tensor(values: Any) -> Tensor:
    """Python numbers on the device, without waiting for it."""
    return torch.tensor(values, device="cpu").to(device(), non_blocking=device().type == "cuda")


def pad(rows: list[list[int]], filler: int = 0, left: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and attention mask, both (B, L)."""
    width = max(map(len, rows))
    ids = [[filler] * (width - len(row)) + row if left else row + [filler] * (width - len(row)) for row in rows]
    mask = (tensor(range(width)) < tensor([[len(row)] for row in rows])).long()
    return tensor(ids), mask.flip(1) if left else mask


def on_main(work: Callable[[], Any]) -> Any:
    """Do the work in the first process, and hand its result or its refusal to all."""
    try:
        result = [work() if RANK == 0 else None]
    except SystemExit as refusal:
        result = [refusal]
    if WORLD > 1:
        dist.broadcast_object_list(result)
    if isinstance(result[0], SystemExit):
        raise result[0]
    return result[0]


def micro_batches(sizes: dict[int, int], args: Args, headroom: int = 1) -> list[tuple[list[int], bool]]:
    """This process's share of the rows (`sizes` gives their tokens), sorted by length and cut by the token budget.

    Every process must make as many passes as the others, so a share may end with a filler: (rows, real=False).
    """
    cpu = device().type == "cpu"
    budget = headroom * (args.micro_batch_tokens or (512 if cpu else 4096))
    batches: list[list[int]] = []
    for row in sorted(sizes, key=lambda row: -sizes[row]):
        width = sizes[batches[-1][0]] if batches else 0
        wasteful = cpu and width - sizes[row] > max(64, budget // 16)  # so much padding costs more than another pass
        if not batches or wasteful or len(batches[-1]) >= min(budget // width, math.ceil(len(sizes) / WORLD)):
            batches.append([])
        batches[-1].append(row)
    fillers = [(batches[-1][-1:], False)] * (-len(batches) % WORLD)
    return ([(rows, True) for rows in batches] + fillers)[RANK::WORLD]


@contextmanager
def forward_pass(args: Args) -> Iterator[None]:
    """Autocast, and answers to two questions for which transformers would wait on the device at every pass."""
    answers: dict[str, Any] = {
        "find_packed_sequence_indices": lambda position_ids: None,  # no row here is packed
        "fast_all": lambda mask: mask.is_cpu and mask.all(),  # may the mask be left out? "No" is always safe
    }
    autocast = torch.autocast(device().type, torch.bfloat16, enabled=args.dtype == "bfloat16")
    with autocast, mock.patch.multiple("transformers.masking_utils", create=True, **answers):
        yield


@torch.no_grad()
def infer(
    work: Callable[[list[int]], Sequence[Tensor]], sizes: list[int], args: Args, headroom: int = 1
) -> list[Tensor]:
    """Run `work` on micro-batches of row numbers. Every process gets its tensors for all rows, in the rows' order."""
    results: list[Tensor] = []
    for rows, real in micro_batches(dict(enumerate(sizes)), args, headroom):
        with forward_pass(args):
            parts = work(rows)
        results = results or [part.new_zeros(len(sizes), *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts if real else []):
            result[tensor(rows)] = part
    for result in results if WORLD > 1 else []:
        dist.all_reduce(result)
    return results


def blocks(model: nn.Module) -> nn.ModuleList:
    """A transformer's layers."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList())


def shard(root: Any, args: Args) -> Any:
    """FSDP2, layer by layer. The output head belongs to the root, so it is whole throughout the root's forward."""
    if args.fsdp:
        mesh = dist.device_mesh.init_device_mesh(device().type, (WORLD,))
        models = [root] if isinstance(root, Model) else [child for child in root.children() if isinstance(child, Model)]
        for module in [*chain(*map(blocks, models)), root]:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return root


@contextmanager
def gathered(root: Any) -> Iterator[None]:
    """Keep a sharded language model whole, so that each process can sample for as long as its own rows need."""
    modules = [module for module in (root, *root.lm.modules()) if isinstance(module, FSDPModule)]
    for module in modules:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    yield
    for module in modules:
        module.set_reshard_after_forward(True, recurse=False)
        module.reshard()


def whole(x: Tensor) -> Tensor:
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Every process helps to gather the tensors, one at a time, and the first keeps them."""
    return {name: x.cpu().contiguous() for name, x in zip(tensors, map(whole, tensors.values())) if RANK == 0}


# Loading models


def hub_options(path: str, args: Args) -> dict[str, Any]:
    revision = args.model_revision if path == args.model_name_or_path else None
    return {"revision": revision, "trust_remote_code": args.trust_remote_code}


def adapter_base(path: str, args: Args) -> str | None:
    """The model under a LoRA adapter, or None if `path` is a whole model."""
    file = transformers.utils.find_adapter_config_file(path, revision=hub_options(path, args)["revision"])
    if file and (args.load_in_4bit or args.load_in_8bit or not find_spec("peft")):
        fail(f"{path} is an adapter, and merging it needs peft and unquantised weights: give the merged model")
    return json.loads(Path(file).read_bytes())["base_model_name_or_path"] if file else None


def load_config(path: str, args: Args, causal: bool = False) -> transformers.PreTrainedConfig:
    with explained(f"no model at {path!r} (check the Hub id or the folder)"):
        if base := adapter_base(path, args):
            return load_config(base, args, causal)
        config = transformers.AutoConfig.from_pretrained(path, **hub_options(path, args))
    if causal and is_encoder(config):
        fail(f"{path} is a {config.model_type} model: decoder-only models only")
    return config


def is_encoder(config: transformers.PreTrainedConfig) -> bool:
    return bool(config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING)


def context_length(config: transformers.PreTrainedConfig, tokenizer: Tokenizer) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    return min(positions - 2 * ("roberta" in config.model_type), tokenizer.model_max_length)  # RoBERTa counts from 2


def load_tokenizer(path: str, args: Args, config: transformers.PreTrainedConfig | None = None) -> Tokenizer:
    with explained(f"no tokenizer at {path!r}"):
        if Path(path).is_dir() and not Path(path, "tokenizer_config.json").exists():
            path = adapter_base(path, args) or path
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, **hub_options(path, args))
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
        fail(f"no tokenizer at {path!r}: save one there, or give the model's with --tokenizer_name")
    if config and tokenizer.vocab_size > config.get_text_config().vocab_size:
        fail(f"the tokenizer at {path!r} has more tokens than the model: check --tokenizer_name")
    if config and not is_encoder(config) and tokenizer.eos_token is None:
        fail(f"the tokenizer at {path!r} has no EOS token: give one that has with --tokenizer_name")
    tokenizer.chat_template = tokenizer.chat_template or "{{ bos_token }}" * len(bos_ids(tokenizer)) + CHAT_TEMPLATE
    return tokenizer


def trained_dtype(args: Args) -> torch.dtype:
    return torch.bfloat16 if args.dtype == "bfloat16-pure" else torch.float32


def frozen_dtype(args: Args) -> torch.dtype:
    return torch.float32 if args.dtype == "float32" else torch.bfloat16


def load_pretrained(
    auto: Any, path: str, args: Args, frozen: bool = False, for_export: bool = False, **settings: Any
) -> tuple[Model, set[str]]:
    """A model with dropout off, and the names of the weights that its files did not hold."""
    if base := adapter_base(path, args):
        import peft

        model, fresh = load_pretrained(auto, base, args, frozen, for_export, **settings)
        with explained(f"cannot merge the adapter {path} (give the merged model)"):
            revision = hub_options(path, args)["revision"]
            lora = replace(peft.PeftConfig.from_pretrained(path, revision=revision), task_type=None)
            model = peft.PeftModel.from_pretrained(model, path, config=lora, revision=revision).merge_and_unload()
        vars(model).pop("peft_config", None)
        saved = set(lora.modules_to_save or [])
        return model.requires_grad_(True).eval(), {name for name in fresh if not saved & set(name.split("."))}
    options = hub_options(path, args) | {"attn_implementation": args.attn_implementation}
    options["dtype"] = frozen_dtype(args) if frozen or (args.use_peft and not for_export) else trained_dtype(args)
    if quantised := (args.load_in_4bit or args.load_in_8bit) and not for_export:
        options["device_map"] = device()
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=args.load_in_4bit,
            load_in_8bit=args.load_in_8bit,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=options["dtype"],
            llm_int8_skip_modules=["lm_head", "embed_out", *CLASSIFIER_HEADS],
        )
    new_pad = settings.get("pad_token_id", 0) >= load_config(path, args).get_text_config().vocab_size
    options |= settings | ({"pad_token_id": None} if new_pad else {})
    torch.manual_seed(args.seed)
    with explained(f"cannot load {path}"):
        model, info = auto.from_pretrained(path, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    if auto is not AutoModelForCausalLM:  # a KV cache wastes memory there, and checkpointing would fill it twice
        model.config.get_text_config().use_cache = False
    if new_pad:
        model.resize_token_embeddings(settings["pad_token_id"] + 1, mean_resizing=False)
        model.config.update(settings)
    for name, module in list(model.named_modules()):
        if isinstance(module, transformers.activations.NewGELUActivation):  # the same function, in one pass for eight
            model.set_submodule(name, nn.GELU("tanh"))
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack 4-bit weights for inference only
            module.support_avx512bf16_for_cpu = False
    if device().type == "cpu":
        speed_up_linear_layers(model)
    fresh = {*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])}
    body = {name for name in fresh if name.startswith(model.base_model_prefix + ".") and ".pooler." not in name}
    if body:
        fail(f"{path} has no trained {min(body)}: its weights are not those of the model in its config.json")
    return (model if for_export or quantised or args.fsdp else model.to(device())).eval(), fresh  # FSDP moves shards


def load_causal_lm(tokenizer: Tokenizer, args: Args) -> Model:
    """Its generation config is replaced by one that only says where a reply ends."""
    lm, fresh = load_pretrained(AutoModelForCausalLM, args.model_name_or_path, args)
    if fresh:
        fail(f"{args.model_name_or_path} has no trained {min(fresh)}: give a causal language model")
    terminator = tokenizer.convert_tokens_to_ids(turn_end(tokenizer)[0])
    stops = {tokenizer.eos_token_id, terminator, *np.ravel(lm.generation_config.eos_token_id or []).tolist()}
    if max(tokenizer.eos_token_id, terminator) >= lm.get_input_embeddings().num_embeddings:
        fail("the tokenizer has special tokens that the model has no embedding for: check --tokenizer_name")
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    lm.generation_config = transformers.GenerationConfig(
        bos_token_id=tokenizer.bos_token_id, eos_token_id=sorted(stops), pad_token_id=pad_id
    )
    return lm


@torch.no_grad()
def head_is_plain(lm: Model, softcap: float | None) -> bool:
    """Whether the model's logits are a linear head and perhaps a soft cap, which is all the fused path computes."""
    head, ids = lm.get_output_embeddings(), tensor([[1, 2, 3, 0]]).to(lm.device)
    if type(head) is nn.Linear:
        if flash := "flash" in (attention := lm.config._attn_implementation):  # it cannot run in fp32 or on a CPU
            lm.set_attn_implementation("eager")
        logits, own = head(lm.base_model(ids).last_hidden_state), lm(ids).logits
        if flash:
            lm.set_attn_implementation(attention)
        logits = torch.tanh(logits / softcap) * softcap if softcap else logits
        if torch.allclose(logits.float(), own.float(), rtol=1e-4, atol=1e-5):
            return True
    say("This model does more to its logits than the fused path does. Using its own logits, which take more memory.")
    return False


def lora_config(model: Model, args: Args) -> Any:
    import peft

    causal = model.get_output_embeddings() is not None
    return peft.LoraConfig(
        r=args.lora_r,
        lora_alpha=args.lora_alpha,
        target_modules=list(args.lora_target_modules) or "all-linear",
        modules_to_save=None if causal else list(CLASSIFIER_HEADS),
        task_type="CAUSAL_LM" if causal else "SEQ_CLS",
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in model.modules()),
    )


def make_trainable(model: Model, args: Args) -> Model:
    if args.use_peft:
        with explained("cannot add LoRA (check --lora_target_modules)"):
            model.add_adapter(lora_config(model, args))
        for parameter in trainable(model).values():
            parameter.data = parameter.data.to(trained_dtype(args))
    if args.gradient_checkpointing:  # transformers' own switch needs training mode, which turns dropout on
        for block in blocks(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()] if WORLD == 1 else []):
        keep_gradient(layer)
    return model.eval()


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


# From text to tokens


class Unusable(Exception):
    """A row to drop, with the reason to count it under."""


def content(row: dict, name: str) -> Content:
    value = row[name]
    if not value or (isinstance(value, str) and value.isspace()):
        raise Unusable(f"empty {name}")
    if isinstance(value, str) and re.match(r"""\[\s*\{\s*['"](role|content)['"]\s*:""", value):
        raise Unusable("a conversation written as one string (save it as .jsonl, or parse it with --preprocess)")
    if isinstance(value, str) and name != "messages":
        return value
    if name != "text" and isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        turns = [{key: x for key, x in turn.items() if x is not None} for turn in value]  # Arrow fills in nulls
        if all(type(t.get("role")) is str and (type(t.get("content")) is str or "tool_calls" in t) for t in turns):
            return turns
    raise Unusable(f"{name} of the wrong type (text must be a string, and messages a list of role and content)")


def join(prompt: Content, reply: Content) -> Content:
    """Text goes on from text. Beside a conversation, a string is one turn."""
    if isinstance(prompt, str) and isinstance(reply, str):
        return prompt + reply
    prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return prompt + ([{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply)


@cache
def bos_ids(tokenizer: Tokenizer) -> list[int]:
    """[BOS] if the tokenizer puts one before a text, else []."""
    bos = [tokenizer.bos_token_id]
    return bos if tokenizer.encode("a")[:1] == bos != tokenizer.encode("a", add_special_tokens=False)[:1] else []


def tokenize(tokenizer: Tokenizer, text: str, from_template: bool = False) -> list[int]:
    """Exactly one BOS where the tokenizer wants one. In a conversation that is the template's business."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    return ids if from_template or ids[:1] == bos_ids(tokenizer) else bos_ids(tokenizer) + ids


def chat(tokenizer: Tokenizer, messages: list[dict], add_generation_prompt: bool = False) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise Unusable(f"refused by the chat template ({error!s:.80})") from None


@cache
def turn_end(tokenizer: Tokenizer) -> tuple[str, str]:
    """The token that ends an assistant turn (EOS, if the template has none), and all that the template puts there."""
    tail = chat(tokenizer, [{"role": "user", "content": "?"}, {"role": "assistant", "content": "@@"}]).split("@@")[-1]
    found = [token for token in tokenizer.get_added_vocab() if token.strip() and token in tail]
    return min(found, key=tail.index, default=tokenizer.eos_token or ""), tail


def finished_text(tokenizer: Tokenizer, whole: Content) -> str:
    """The text up to and including the one token that ends it, as a sampled reply would end."""
    if isinstance(whole, str):
        return whole.removesuffix(tokenizer.eos_token or "") + (tokenizer.eos_token or "")
    if whole[-1]["role"] != "assistant":
        raise Unusable("no assistant turn at the end")
    end, tail = turn_end(tokenizer)
    gap = tail[: tail.index(end)] if end in tail else ""
    return chat(tokenizer, whole).removesuffix(tail).removesuffix(end) + gap + end


def finished_ids(tokenizer: Tokenizer, whole: Content, encoder: bool) -> list[int]:
    text = finished_text(tokenizer, whole)
    if encoder:  # the tokenizer frames the text itself, as in [CLS] text [SEP]
        return tokenizer.encode(text.removeprefix(tokenizer.bos_token or "").removesuffix(tokenizer.eos_token or ""))
    return tokenize(tokenizer, text, from_template=not isinstance(whole, str))


def common_length(a: Sequence, b: Sequence) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def cut(ids: list, limit: int, overlong: str, framed: bool = False) -> list:
    """At most `limit` tokens. A framed text keeps its first and last."""
    if len(ids) <= limit:
        return ids
    if overlong == "drop":
        raise Unusable(f"longer than --max_length {limit}")
    start = limit - framed if overlong == "keep_start" else framed
    return ids[:start] + ids[len(ids) - (limit - start) :]


# From files to rows


@cache
def run_file(path: str, source: bytes) -> dict[str, Any]:
    return runpy.run_path(path)


def load_hook(spec: str) -> Callable:
    path, _, name = spec.rpartition(":")
    with explained(f"cannot load {spec!r}, which should read FILE.py:FUNC"):
        return run_file(path, Path(path).read_bytes())[name]


def json_rows(file: TextIO, path: Path) -> Iterator[tuple[int, dict]]:
    """JSON objects one after another: JSON Lines, or an array, whatever the file is called."""
    text, at, line, decode, between = "", 0, 1, json.JSONDecoder().raw_decode, re.compile(r"[\s\ufeff\[\],]*")
    while True:
        if len(text) - at <= MAX_ROW_CHARACTERS and (more := file.read(MAX_ROW_CHARACTERS)):
            text, at = text[at:] + more, 0
        elif gap := between.match(text, at)[0]:  # type: ignore[index]
            at, line = at + len(gap), line + gap.count("\n")
        elif at == len(text):
            return
        else:
            try:
                row, end = decode(text, at)
            except json.JSONDecodeError as error:
                fail(f"{path}, line {line}: broken JSON ({error.msg}), or over {MAX_ROW_CHARACTERS:,} characters")
            if not isinstance(row, dict):
                fail(f"{path}, line {line}: each row must be a JSON object")
            yield line, row
            at, line = end, line + text.count("\n", at, end)


def short_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            fail(f"{path}, line {number}: over {MAX_ROW_CHARACTERS:,} characters; remove or split that row")
        yield line


def table_rows(file: TextIO, path: Path) -> Iterator[tuple[int, dict]]:
    """CSV or TSV under a header line, which also shows the separator. Cells stay text."""
    first = next((line for line in short_lines(file, path) if line.strip()), "")
    separator = max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=re.sub('"[^"]*"', "", first).count)
    if separator + " " in first:
        say(f"warning: {path} has spaces after {separator!r}. In the rows, such a space is read as part of the text")
    file.seek(0)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(short_lines(file, path), delimiter=separator, strict=True)
    rows = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = [name.strip() for name in next(rows, [])]
        if twice := [name for name, n in Counter(name.lower() for name in header).items() if name and n > 1]:
            raise csv.Error(f"the header names {twice[0]!r} twice")
        for cells in rows:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under the header {header!s:.200}")
            yield reader.line_num, {name: cell for name, cell in zip(header, cells) if name}
    except csv.Error as error:
        fail(f'{path}, line {reader.line_num}: {error}. Put the header first, and "quote" cells with {separator!r}')


def file_rows(path: Path) -> Iterator[tuple[int, dict]]:
    """Line numbers and rows. The readers in `datasets` would turn 007 into 7, and give no line for an error."""
    kind = path.suffix.lower()
    if kind == ".parquet":
        with explained(f"cannot read {path}"), path.open("rb") as binary:
            batches = pyarrow.parquet.ParquetFile(binary).iter_batches(256)
            yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)
        return
    with path.open("rb") as binary:
        start = binary.read(4096)
    marks = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
    encoding = next((name for mark, name in marks.items() if start.startswith(mark)), "utf-8-sig")
    try:
        if encoding == "utf-8-sig" and b"\0" in start:
            raise UnicodeError
        with path.open(encoding=encoding) as file:
            if kind == ".txt":
                lines = enumerate(short_lines(file, path), 1)
                yield from ((n, {ROW_FORMS[-1][0]: line.rstrip("\n")}) for n, line in lines if line.strip())
            else:
                yield from (table_rows if kind in (".csv", ".tsv") else json_rows)(file, path)
    except UnicodeError:
        fail(f"cannot tell the encoding of {path}: save it as UTF-8, without NUL characters")


def find_splits(name: str, config: str | None) -> dict[str, Any]:
    """Each split's files, or its Dataset. A lone file is the split `train`."""
    path = Path(name)
    if name == "built-in" and BUILT_IN_ROWS:
        return {"train": datasets.Dataset.from_list(BUILT_IN_ROWS)}
    if path.is_file() != (path.suffix.lower() in FILE_TYPES):
        fail(f"{name}: " + (f"the file must be one of {' '.join(FILE_TYPES)}" if path.is_file() else "no such file"))
    if path.is_file() and not config:
        return {"train": [path]}
    files = sorted(file for file in path.glob("*") if file.suffix.lower() in FILE_TYPES)
    if files and not config and not (path / "dataset_dict.json").exists() and not (path / "state.json").exists():
        return {file.stem.lower(): [f for f in files if f.stem.lower() == file.stem.lower()] for file in files}
    with explained(f"cannot load the data set {name!r}" + f" with --dataset_config {config}" * bool(config)):
        loaded = datasets.load_from_disk(name) if files and not config else datasets.load_dataset(name, config)
    return loaded if isinstance(loaded, dict) else {"train": loaded}


def reshape(row: dict, args: Args, hook: Callable | None) -> dict | None:
    """Apply --columns and --preprocess. The names that the script knows match in any case."""
    row, renamed = {key.strip(): value for key, value in row.items()}, {}
    for new, _, old in (pair.partition("=") for pair in args.columns):
        value: Any = row
        for part in [old] if old in row else old.split("."):
            names = {key.lower(): key for key in value} if isinstance(value, dict) else {}
            value = value.get(part, value.get(names.get(part.strip().lower()))) if names else None
        renamed[new] = value
    gone = {name.strip().lower() for pair in args.columns for name in pair.split("=", 1)}
    row = {key: value for key, value in row.items() if key.lower() not in gone} | renamed
    result = hook(row) if hook else row
    return None if result is None else {(k.lower() if k.lower() in COLUMNS else k): v for k, v in result.items()}


def plain(value: Any) -> Any:
    """What JSON has no form for: arrays become lists, bytes null, and the rest (such as dates) text."""
    return value.tolist() if hasattr(value, "tolist") else None if isinstance(value, bytes) else str(value)


def encode_lines(shards: list[range], file: str, encode: Callable, forms: list[tuple]) -> Iterator[dict]:
    """One record for each line of the file. A dropped row keeps only its note."""
    with open(file, encoding="utf-8") as lines:
        for text in islice(lines, shards[0].start, shards[-1].stop):
            line, row = json.loads(text)
            try:
                if isinstance(row, str):
                    raise Unusable(row)
                form = next((form for form in forms if all(row.get(name) is not None for name in form)), None)
                if form is None:
                    raise Unusable("missing or null column")
                record = encode(row, form)
            except Unusable as reason:
                record = dict.fromkeys(FEATURES) | {"note": f"dropped: {reason}"}
            yield {"note": None, "line": line} | record


def prepare(name: str, splits: dict[str, Any], split: str, encode: partial, args: Args) -> tuple[datasets.Dataset, str]:
    """A split as a memory-mapped table of tokens, and a digest of its rows.

    The rows are read and the hook is run every time, and the cache is keyed on the outcome. So it cannot be stale.
    """
    source = splits.get(split, splits.get(split.lower()))
    if source is None:
        fail(f"{name} has no split {split!r}, only {list(splits)}: see --dataset_train_split and --dataset_eval_split")
    if isinstance(source, list) and len(source) > 1:
        fail(f"{' and '.join(map(str, source))} are the same split: name the one file that you mean")
    name = str(source[0]) if isinstance(source, list) else f"{name} ({split})"
    rows = file_rows(source[0]) if isinstance(source, list) else enumerate(source, 1)
    hook, digest, total = load_hook(args.preprocess) if args.preprocess else None, hashlib.sha256(), 0
    found: list[str] = []  # the first row's columns
    os.makedirs(datasets.config.HF_DATASETS_CACHE, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=datasets.config.HF_DATASETS_CACHE) as scratch:
        with open(f"{scratch}/rows.jsonl", "w", encoding="utf-8") as file:
            for line, row in islice(rows, 256 if args.sanity_check else None):
                total, found = total + 1, found or list(row)
                with explained(f"{name}, line {line}: --preprocess failed") if hook else nullcontext():
                    row = reshape(row, args, hook)
                text = json.dumps("by --preprocess" if row is None else row, ensure_ascii=False, default=plain)
                if len(text) > MAX_ROW_CHARACTERS or re.search("[\ud800-\udfff]", text):
                    text = f'"broken Unicode or over {MAX_ROW_CHARACTERS:,} characters"'
                digest.update(text.encode())
                file.write(f"[{line},{text}]\n")
        if total == 0:
            fail(f"{name} has no rows")
        mapped = {pair.partition("=")[0] for pair in args.columns}
        forms = [form for form in ROW_FORMS if mapped & set(form)] or ROW_FORMS  # what --columns names is meant
        tokenizer, *settings = encode.args
        tokenizer.save_pretrained(f"{scratch}/tokenizer")
        code = [file.read_bytes() for file in [Path(__file__), *sorted(Path(scratch, "tokenizer").glob("*.*"))]]
        key = datasets.fingerprint.Hasher.hash([digest.hexdigest(), code, settings, forms, transformers.__version__])
        size = math.ceil(total / args.dataset_num_proc)
        shards = [range(start, start + size) for start in range(0, total, size)]
        with explained(f"cannot tokenise {name}"):
            table = datasets.Dataset.from_generator(
                encode_lines,
                datasets.Features(FEATURES | {"note": datasets.Value("string"), "line": datasets.Value("int64")}),
                gen_kwargs={"shards": shards, "file": file.name, "encode": encode, "forms": tuple(forms)},
                num_proc=len(shards) if len(shards) > 1 else None,
                fingerprint=key,
            )
    by_note = table.data.table.group_by("note", use_threads=False)
    notes = by_note.aggregate([("line", "count"), ("line", "min")]).to_pylist()
    counts = "".join(f"; {n['line_count']} {n['note']} (first at line {n['line_min']})" for n in notes if n["note"])
    kept = np.flatnonzero(table.data[next(iter(FEATURES))].is_valid())
    if len(kept) == 0:
        wanted = ", or ".join(" + ".join(form) for form in ROW_FORMS)
        fail(f"{name}: no usable rows{counts}. Found {found!s:.300}; need {wanted} (--columns NEW=OLD maps them)")
    say(f"{name}: kept {len(kept)} of {total} rows{counts}")
    return table.select(kept), digest.hexdigest()


class Data(NamedTuple):
    train: datasets.Dataset
    eval: datasets.Dataset
    digest: str


def load_data(encode: partial, args: Args) -> Data:
    if not all(re.fullmatch(".+=.+", pair) for pair in args.columns):
        fail(f"--columns takes pairs NEW=OLD, not {' '.join(args.columns)}")
    splits = find_splits(args.dataset_name, args.dataset_config)
    name = args.eval_dataset_name or args.dataset_name
    others = find_splits(name, None) if args.eval_dataset_name else splits
    default = next(iter(others)) if args.eval_dataset_name and len(others) == 1 else "validation"
    split = args.dataset_eval_split or default
    named = args.eval_dataset_name or args.dataset_eval_split
    separate = args.eval_samples and (named or (split in others and split != args.dataset_train_split))
    held_out = prepare(name, others, split, encode, args)[0] if separate else None
    train, digest = prepare(args.dataset_name, splits, args.dataset_train_split, encode, args)
    order = epoch_order(len(train if held_out is None else held_out), 0, -1)  # the same rows for every seed
    if held_out is not None:
        return Data(train, held_out.select(np.sort(order[: args.eval_samples])), digest)
    size = min(args.eval_samples, max(1, len(train) // 10), len(train) - 1)
    if args.eval_samples:
        say(f"holding out {size} of them for evaluation")
    return Data(train.select(np.sort(order[size:])), train.select(order[:size]), digest)


@lru_cache(maxsize=1)
def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch + 1]).permutation(size)


# Optimiser, checkpoints and logs


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write beside the file and rename, so that a kill or a full disk leaves the old one whole."""
    new = path.with_name(path.name + ".partial")
    try:
        yield new
        with new.open("rb+") as file:
            os.fsync(file.fileno())
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


class Run:
    """The optimiser, the step count and everything that is written to --output_dir."""

    def __init__(self, model: nn.Module, total_steps: int, data_digest: str, args: Args) -> None:
        self.args, self.folder, self.weights = args, Path(args.output_dir), trainable(model)
        self.total_steps = min(total_steps, 3) if args.sanity_check else total_steps
        self.model = DistributedDataParallel(model) if WORLD > 1 and not args.fsdp else model
        matrices, rest = ([p for p in self.weights.values() if (p.ndim > 1) == wanted] for wanted in (True, False))
        groups: list[dict] = [{"params": matrices}, {"params": rest, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, eps=args.adam_epsilon, weight_decay=args.weight_decay, fused=True)
        self.step = 0
        self.tensorboard: Any = None
        self.wandb: Any = None
        self.state: dict[str, Any] = {"elapsed": 0.0, "data": data_digest}  # saved with the checkpoint
        if args.resume and (self.folder / "checkpoint.safetensors").exists():
            self.load_checkpoint()
        say(f"Training steps {self.step + 1} to {self.total_steps} on {device()}, in {self.folder}")
        if RANK == 0:
            self.open_logs()

    def steps(self, show: dict[str, str]) -> Iterator[int]:
        """The steps that remain, counted from 1, under a progress bar that shows some of the metrics."""
        self.began = time.perf_counter() - self.state["elapsed"]
        with tqdm(total=self.total_steps, initial=self.step, disable=RANK > 0, unit="step") as bar:
            while self.step < self.total_steps:
                self.step += 1
                yield self.step
                bar.set_postfix({label: f"{self.metrics[name]:.3f}" for label, name in show.items()}, refresh=False)
                bar.update()
                if self.args.save_steps and self.due(self.args.save_steps):
                    self.save_checkpoint()

    def due(self, every: int) -> bool:
        return self.step == self.total_steps or (every > 0 and self.step % every == 0)

    def learning_rate(self) -> float:
        warmup = self.args.warmup_steps
        progress = (self.step - 1 - warmup) / max(1, self.total_steps - warmup)
        decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        factor = self.step / warmup if self.step <= warmup else decay[self.args.lr_scheduler_type]
        return self.args.learning_rate * factor

    def descend(self, loss_of: Callable, sizes: dict[int, int], count: int) -> dict[str, float]:
        """One optimiser step. `loss_of(model, rows)` gives sums, a loss and statistics, to divide by `count`."""
        batches, totals = micro_batches(sizes, self.args), tensor(0.0)
        hold_gradients = getattr(self.model, "no_sync", nullcontext)  # DDP exchanges them after the last pass
        for i, (rows, real) in enumerate(batches, 1):
            with hold_gradients() if i < len(batches) else nullcontext():
                with forward_pass(self.args):
                    loss, stats = loss_of(self.model, rows)
                (loss * (real * WORLD / count)).backward()  # DDP and FSDP average over processes
            totals = totals + torch.stack([loss, *stats.values()]).detach() * (real / count)
        if WORLD > 1:
            dist.all_reduce(totals)
        norm = nn.utils.get_total_norm([p.grad for p in self.weights.values() if p.grad is not None])
        numbers = torch.cat([totals, whole(norm).float()[None]]).tolist()  # the step's one wait for the device
        if not all(map(math.isfinite, numbers)):
            fail(f"loss or gradient not finite at step {self.step}: lower --learning_rate, or use --dtype float32")
        if 0 < self.args.max_grad_norm < numbers[-1]:
            nn.utils.clip_grads_with_norm_(self.weights.values(), self.args.max_grad_norm, norm)
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate()
        self.optimizer.step()
        for p in self.weights.values():
            p.grad = None if (kept := kept_gradient(p)) is None else kept.zero_()
        return dict(zip(["train/loss", *stats, "train/grad_norm"], numbers))

    def save_checkpoint(self) -> None:
        tensors = {f"{name}/weight": p for name, p in self.weights.items()}
        for name, p in self.weights.items():
            tensors |= {f"{name}/{key}": x for key, x in self.optimizer.state[p].items()}
        tensors = on_host(tensors)
        if RANK == 0:
            metadata = {"format_version": CHECKPOINT_FORMAT, "step": str(self.step), "state": json.dumps(self.state)}
            with replacing(self.folder / "checkpoint.safetensors") as path:
                safetensors.torch.save_file(tensors, path, metadata)

    def load_checkpoint(self) -> None:
        path = self.folder / "checkpoint.safetensors"
        with explained(f"cannot resume from {path}"), safetensors.safe_open(path, "pt") as file, torch.no_grad():
            metadata, keys = file.metadata(), set(file.keys())
            if metadata["format_version"] != CHECKPOINT_FORMAT:
                fail(f"{path} has format {metadata['format_version']}, which needs a later release of this script")
            self.step, digest, self.state = int(metadata["step"]), self.state["data"], json.loads(metadata["state"])
            if self.state["data"] != digest:
                fail("--resume would change the experiment: the rows of --dataset_name are not those it trained on")
            if self.step > self.total_steps:
                fail(f"the checkpoint is already at step {self.step}: raise --{' or --'.join(RUN_LENGTH)}")
            for name, p in self.weights.items():
                for key in ["weight", "step", "exp_avg", "exp_avg_sq"] if f"{name}/step" in keys else ["weight"]:
                    x = file.get_tensor(f"{name}/{key}").to(device(), copy=True)
                    if isinstance(p, DTensor) and key != "step":
                        x = distribute_tensor(x, p.device_mesh, p.placements)
                    self.optimizer.state[p][key] = x
                p.copy_(self.optimizer.state[p].pop("weight"))

    def open_logs(self) -> None:
        if (self.folder / "args.yaml").exists() and not self.args.resume:
            fail(f"another run has just taken {self.folder}: choose another --output_dir")
        self.folder.mkdir(parents=True, exist_ok=True)
        flags = json.loads(json.dumps(asdict(replace(self.args, resume=False))))
        with replacing(self.folder / "args.yaml") as path:
            path.write_text(yaml.safe_dump(flags, sort_keys=False))
        for path in filter(Path.exists, [self.folder / "metrics.jsonl", self.folder / "samples.jsonl"]):
            with path.open("rb") as file:  # steps after the checkpoint will be taken again
                size = sum(len(x) for x in file if x.endswith(b"\n") and json.loads(x)["step"] <= self.step)
            os.truncate(path, size if self.step else 0)
        if "tensorboard" in self.args.report_to:
            from torch.utils.tensorboard import SummaryWriter

            self.tensorboard = SummaryWriter(self.folder / "tensorboard", purge_step=self.step + 1)
        if "wandb" in self.args.report_to:
            import wandb

            if not (path := self.folder / "wandb_run_id").exists():
                path.write_text(uuid.uuid4().hex)
            options: dict = {"project": os.environ.get("WANDB_PROJECT", "plain-rlhf"), "name": self.folder.name}
            self.wandb = wandb.init(id=path.read_text(), resume="allow", dir=self.folder, config=flags, **options)

    def append(self, name: str, records: list[dict]) -> None:
        with (self.folder / name).open("a") as file:
            file.writelines(json.dumps({"step": self.step} | record) + "\n" for record in records)

    def log(self, metrics: dict[str, float]) -> None:
        self.state["elapsed"] = time.perf_counter() - self.began
        self.metrics = {"elapsed": self.state["elapsed"], "learning_rate": self.learning_rate()} | metrics
        if evaluation := [f"{name} {x:.4g}" for name, x in metrics.items() if name.startswith(("eval/", "initial/"))]:
            say(f"step {self.step}: {', '.join(evaluation)}")
        if RANK == 0:
            self.append("metrics.jsonl", [self.metrics])
        if self.tensorboard:
            for name, value in self.metrics.items():
                self.tensorboard.add_scalar(name, value, self.step)
            self.tensorboard.flush()
        if self.wandb:
            self.wandb.log(self.metrics, step=self.step, commit=True)

    def log_samples(self, samples: list[dict], show: list[dict]) -> None:
        """Store all the samples, and print the first few of `show`."""
        if RANK > 0 or not samples:
            return
        self.append("samples.jsonl", samples)
        if show:
            table = Table(*show[0], title=f"step {self.step}", show_lines=True)
            for row in show[:6]:
                cells = (x if isinstance(x, str) else f"{x:.2f}" for x in row.values())
                table.add_row(*(Text(printable(x if len(x) < 300 else f"{x[:140]} … {x[-140:]}")) for x in cells))
            with tqdm.external_write_mode():
                rich.print(table)
        if self.tensorboard:  # indented, Markdown shows it as it is
            self.tensorboard.add_text("samples", textwrap.indent(json.dumps(samples[:6], indent=1), "    "), self.step)
        if self.wandb:
            import wandb

            cells_of = [list(sample.values()) for sample in samples]
            self.wandb.log({"samples": wandb.Table(list(samples[0]), cells_of)}, step=self.step)

    def finish(self, auto: Any, model: Model, tokenizer: Tokenizer, **settings: Any) -> None:
        """Save a model that plain transformers loads, with `settings` in its config, and push it if asked."""
        args, weights = self.args, on_host(trainable(model)) if self.args.use_peft or self.args.fsdp else None
        self.optimizer.state.clear()
        self.model = getattr(self.model, "module", self.model)  # DDP can deadlock if it outlives its process group
        if RANK > 0:
            return
        if weights is not None:  # put them into a fresh copy, which is neither sharded nor quantised
            trained, known = model, {key: x for key, x in settings.items() if hasattr(model.config, key)}
            model, _ = load_pretrained(auto, args.model_name_or_path, args, for_export=True, **known)
            if model.can_generate():
                model.generation_config = trained.generation_config
            if args.use_peft:
                import peft

                model.name_or_path = os.path.abspath(name) if Path(name := args.model_name_or_path).is_dir() else name
                adapted = peft.get_peft_model(model, lora_config(model, args), revision=args.model_revision)
            assert not model.load_state_dict(weights, strict=False).unexpected_keys
            if args.use_peft:
                adapted.save_pretrained(self.folder / "adapter", save_embedding_layers=False)
                tokenizer.save_pretrained(self.folder / "adapter")
                model = adapted.merge_and_unload()
        model.config.update(settings)
        model.save_pretrained(self.folder)
        tokenizer.save_pretrained(self.folder)
        if self.tensorboard:
            self.tensorboard.close()
        if self.wandb:
            self.wandb.finish()
        say(f"Saved to {self.folder}")
        if args.push_to_hub:
            self.push()

    def push(self) -> None:
        args, last = self.args, json.loads((self.folder / "metrics.jsonl").read_text().splitlines()[-1])
        base = None if Path(args.model_name_or_path).exists() else args.model_name_or_path
        header = huggingface_hub.ModelCardData(base_model=base, library_name="transformers", tags=["plain-rlhf"])
        figures = "".join(f"| {name} | {value:.4g} |\n" for name, value in last.items())
        card = f"---\n{header}\n---\n\nTrained with plain-rlhf's `{SCRIPT}.py`; `args.yaml` has the settings.\n\n"
        if not (self.folder / "README.md").exists():
            (self.folder / "README.md").write_text(f"{card}| Last step | |\n|---|---|\n{figures}", encoding="utf-8")
        private = ["checkpoint.*", "samples.jsonl", "wandb*", "tensorboard/*"]
        with explained(f"the upload failed, but the model is safe in {self.folder}"):
            name = args.hub_model_id or self.folder.resolve().name
            repo = huggingface_hub.create_repo(name, private=True, exist_ok=True)
            huggingface_hub.upload_folder(repo_id=repo.repo_id, folder_path=self.folder, ignore_patterns=private)
        say(f"Pushed to {repo}")


if __name__ == "__main__":
    cli()
