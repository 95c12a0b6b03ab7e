"""Supervised fine-tuning: raise the likelihood of demonstrations. The first stage of RLHF.

The loss is the mean of -log pi(token | all before it) over the trained tokens of a batch. Trained are: all of a plain
text, a prompt's completion, or a conversation's assistant turns, each with the token that ends it. It follows Stiennon
et al. 2020 (arXiv:2009.01325), with dropout off. Huang et al. 2024 (arXiv:2403.17031) also use --train_on_prompt.

    python sft.py --config recipes/tiny/sft.yaml
"""

import csv
import hashlib
import io
import json
import math
import os
import re
import runpy
import shutil
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import cache, lru_cache, partial
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TextIO

import datasets
import filelock
import huggingface_hub
import jinja2
import numpy as np
import pyarrow.parquet
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
import tyro
import yaml
from datasets import Dataset, Value
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm, trange
from transformers import GenerationConfig
from transformers import PreTrainedConfig as Config
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer

from rlhf_kernels import keep_gradient, speed_up_linear_layers, token_logprobs

__all__ = ["Args", "main"]
Ids = list[int]  # token ids
Tensors = dict[str, Tensor]


@dataclass
class Args:
    config: str | None = None  # YAML file with values for any of these flags. The command line wins.
    sanity_check: bool = False  # Try the set-up with three small steps, without trackers or upload.

    # Model
    model_name_or_path: str = ""  # Hub id or folder. A LoRA adapter is merged into its base on loading.
    tokenizer_name: str | None = None  # Hub id or folder of the tokenizer, if not the model's own.
    model_revision: str | None = None  # Branch, tag or commit of the model on the Hub.
    attn_implementation: str | None = None  # eager, sdpa, flash_attention_2, ... By default transformers chooses.
    trust_remote_code: bool = False  # Allow the custom code that comes with a model to run.

    # Data
    dataset_name: str = ""  # Hub id, folder, or a .jsonl .json .csv .tsv .parquet or .txt file (may be compressed).
    dataset_config: str | None = None  # Configuration of a Hub data set.
    dataset_train_split: str = "train"  # Split to train on. In a folder, a file's name is its split.
    dataset_eval_split: str | None = None  # By default `validation`, or else up to a tenth of the rows is held out.
    eval_dataset_name: str | None = None  # A separate data set to evaluate on.
    dataset_num_proc: int = 1  # Number of processes for tokenising.
    columns: tuple[str, ...] = ()  # NEW=OLD ...: rename columns. OLD may be nested, as in prompt=prompt.text.
    preprocess: str | None = None  # FILE.py:FUNC, run after --columns. It returns the new row, or None to drop it.

    # Training
    batch_size: int = 128  # Rows per step, summed over all processes.
    num_train_epochs: float = 1.0  # How many times to go through the data.
    max_steps: int | None = None  # Train for this many steps instead. 0 only evaluates.
    max_length: int | None = None  # Maximum tokens in a row. By default 1024, or the model's context if shorter.
    overlong: Literal["drop", "keep_start", "keep_end"] = "keep_start"  # What to do with a longer row.
    train_on_prompt: bool = False  # Take the loss on every token, not only on completions and assistant turns.

    # Optimiser (AdamW)
    learning_rate: float = 3e-6  # Peak learning rate.
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "cosine"  # Linear and cosine decay to 0.
    warmup_steps: int = 0  # Steps over which the learning rate rises to its peak.
    weight_decay: float = 0.0  # Decoupled weight decay, on matrices only.
    adam_epsilon: float = 1e-5  # As in the papers' code. PyTorch's default is 1e-8.
    max_grad_norm: float = 0.0  # Clip the gradient to this norm. 0 does not clip.
    seed: int = 0  # Seed of all random numbers.

    # Memory and speed
    micro_batch_tokens: int | None = None  # Tokens per micro-batch, by default what fits. Lower it to save memory.
    dtype: Literal["float32", "bfloat16", "bfloat16-pure"] | None = None  # bfloat16 is autocast, the default on GPUs.
    compile: bool = False  # Use torch.compile for training.
    gradient_checkpointing: bool = False  # Save memory by recomputing activations in the backward pass.
    use_peft: bool = False  # Train LoRA adapters instead of all weights.
    lora_r: int = 16  # Rank of the adapters.
    lora_alpha: int = 32  # Adapters are scaled by alpha / r.
    lora_target_modules: tuple[str, ...] = ()  # Modules to adapt. By default, all linear layers but the output head.
    load_in_4bit: bool = False  # With --use_peft, hold the frozen weights in NF4.
    load_in_8bit: bool = False  # With --use_peft, hold the frozen weights in int8.
    fsdp: bool = False  # Under torchrun, shard the weights with FSDP2 instead of copying them with DDP.

    # Evaluation and output
    eval_samples: int = 1024  # Evaluate on at most this many rows. 0 turns evaluation off.
    eval_steps: int = 0  # Evaluate every N steps, as well as at the end.
    output_dir: str = ""  # A new or empty folder. By default, a new one under runs/.
    save_steps: int = 100  # Replace the checkpoint every N steps, and at the end. 0 writes none.
    export_steps: int = 0  # Also save the model every N steps, in step-N/.
    resume: bool = False  # Continue from the checkpoint in --output_dir.
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()  # Log to these as well as to metrics.jsonl.
    push_to_hub: bool = False  # Upload the model with a model card. A new repository is private.
    hub_model_id: str | None = None  # USER/NAME on the Hub. By default, the name of --output_dir.


# ---- The algorithm. A row has token `ids` and, in `trained`, whether the loss falls on each. ----


class LanguageModel(nn.Module):
    def __init__(self, lm: Model, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.lm, self.tokenizer = lm, tokenizer
        self.softcap = getattr(lm.config.get_text_config(), "final_logit_softcapping", None)  # Gemma 2 bounds logits
        self.fused = can_fuse_head(lm, self.softcap)

    def forward(self, rows: list[dict]) -> Tensor:
        """log pi(token | all before it) for the N trained tokens of the rows, (N,)."""
        ids = pad([row["ids"] for row in rows])  # (B, L), padded on the right, so a causal model needs no mask
        places = [(b, t) for b, row in enumerate(rows) for t, is_trained in enumerate(row["trained"]) if is_trained]
        b, t = tensor(places).T  # (N,) each. Position t - 1 predicts ids[b, t]; no row marks t = 0 as trained
        if not self.fused:
            logits = self.lm(ids, use_cache=False).logits[b, t - 1]  # (N, V)
            return -nn.functional.cross_entropy(logits.float(), ids[b, t], reduction="none")

        # The same numbers, without ever storing the (N, V) logits.
        hidden = self.lm.base_model(ids, use_cache=False).last_hidden_state[b, t - 1]  # (N, D)
        head = self.lm.get_output_embeddings()
        logprobs, _ = token_logprobs(hidden, head.weight, ids[b, t], head.bias, softcap=self.softcap)
        return logprobs

    def write_sample(self, row: dict) -> dict:
        """A greedy reply, for an evaluation to show. A row that is trained throughout gives its first half."""
        start = row["trained"].index(True)
        prompt = row["ids"][: start if start > 1 else len(row["ids"]) // 2]
        ids, length = tensor([prompt]), min(48, context_length(self.lm.config, self.tokenizer) - len(prompt))
        output = self.lm.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length)[0].tolist()
        return {"prompt": self.tokenizer.decode(prompt), "response": decode_from(self.tokenizer, output, len(prompt))}


def train(run: "Run", model: LanguageModel, data: "Data", args: Args) -> None:
    if run.step == 0:
        evaluate(run, model, data, "initial" if run.total_steps else "eval")
    for step in run.steps():  # which sets each step's learning rate
        # 1. Take the next rows.
        rows = next_rows(data.train, step, args)
        lengths = {i: len(row["ids"]) for i, row in enumerate(rows)}
        trained_tokens = sum(sum(row["trained"]) for row in rows)

        # 2. Back-propagate their mean loss per trained token, accumulating the gradient over micro-batches.
        total = tensor(0.0)
        for indices, weight in run.micro_batches(lengths):  # `weight` undoes the mean over processes; with one it is 1
            with autocast(args):
                logprobs = run.model([rows[i] for i in indices])  # run.model is `model`, in DDP under torchrun
            loss = -logprobs.sum() * (weight / trained_tokens)
            loss.backward()
            total += loss.detach()

        # 3. Take a step of AdamW.
        grad_norm = clip_gradient(model, args)
        run.optimizer.step()
        run.optimizer.zero_grad(set_to_none=False)  # large gradients add up in place

        # 4. Now and then, see how it does on rows that it does not train on.
        run.metrics["train/loss"] = mean_over_processes(total).item()
        run.metrics |= {"train/grad_norm": grad_norm, "train/tokens": sum(lengths.values())}
        try:
            if run.due(args.eval_steps):
                evaluate(run, model, data, "eval")
        finally:
            run.end_step()  # logs and saves, even if the evaluation fails


def main(args: Args) -> None:
    with launch(args) as args:
        config = load_config(args.model_name_or_path, args)
        tokenizer = load_tokenizer(args.tokenizer_name or args.model_name_or_path, args)
        generation = generation_config(config, tokenizer, args)
        context = context_length(config, tokenizer)
        limit = args.max_length or min(1024, context)
        require(2 <= limit <= context, f"--max_length must be between 2 and the model's context of {context} tokens")
        stops = tuple(filter(None, tokenizer.convert_ids_to_tokens(generation.eos_token_id)))
        encode = partial(encode_row, config, tokenizer, stops, limit, args)
        data = on_main(lambda: load_data(find_splits, encode, hold_out_rows, args))
        show_row(tokenizer, data.train[0])

        lm = load_lm(args.model_name_or_path, args, **storage(args, frozen=args.use_peft))
        lm.generation_config.eos_token_id = generation.eos_token_id
        model = LanguageModel(make_trainable(placed(lm, args), args, task_type="CAUSAL_LM"), tokenizer)
        budget = tokens_per_pass(args, trained=[lm])
        distribute(model, [lm], args)
        fsdp.register_fsdp_forward_method(model, "write_sample")

        save = partial(save_lm, lm, tokenizer, generation, args)
        steps = math.ceil(args.num_train_epochs * math.ceil(len(data.train) / args.batch_size))
        run = Run(model, data, steps if args.max_steps is None else args.max_steps, budget, save, args)
        train(run, model, data, args)


def evaluate(run: "Run", model: LanguageModel, data: "Data", prefix: str) -> None:
    rows, total = data.eval.to_list(), tensor(0.0)
    if not rows:
        return
    with torch.no_grad(), autocast(run.args), torch.compiler.set_stance("force_eager"):  # only training is compiled
        for indices, weight in run.micro_batches({i: len(row["ids"]) for i, row in enumerate(rows)}):
            total -= weight * model([rows[i] for i in indices]).sum()
        if prefix == "eval":
            run.log_samples([model.write_sample(row) for row in rows[:3]])
    loss = mean_over_processes(total) / sum(sum(row["trained"]) for row in rows)
    run.metrics |= {f"{prefix}/loss": loss.item(), f"{prefix}/perplexity": loss.exp().item()}


# ---- Which tokens are trained ----

ROW_FORMS = [("messages",), ("prompt", "completion"), ("text",)]
COLUMNS = set(chain(*ROW_FORMS))
OPTIONAL_COLUMNS: set[str] = set()
FEATURES = {"ids": [Value("int32")], "trained": [Value("bool")]}


def encode_row(config: Config, tokenizer: Tokenizer, stops: Any, limit: int, args: Args, row: dict, form: Any) -> dict:
    reply = content(row, form[-1])
    prompt, reply = alike(content(row, "prompt") if "prompt" in form else reply[:0], reply)
    if isinstance(reply, list):
        first = len(prompt) if args.train_on_prompt else max(1, len(prompt))  # an opening turn answers nothing
        ids, trained = chat_tokens(tokenizer, prompt + reply, first, row, stops)
    else:  # tokenised as one text, in which a token that holds any part of the completion is trained
        ids = text_ids(tokenizer, ended(prompt + reply, (tokenizer.eos_token,)))
        start = common_length(ids, text_ids(tokenizer, prompt)) if prompt else 0
        if prompt and start == 0 and not args.train_on_prompt:  # that is the first token, which needs one to follow
            ids, start = [tokenizer.eos_token_id, *ids], 1
        trained = [i >= start for i in range(len(ids))]
    require_embeddings(ids, config)
    if args.train_on_prompt:
        trained = [True] * len(ids)
    if len(ids) > limit:
        usable(args.overlong != "drop", f"longer than --max_length {limit}")
        kept = slice(limit) if args.overlong == "keep_start" else slice(-limit, None)
        ids, trained = ids[kept], trained[kept]
        NOTES.add(f"cut to --max_length {limit}")
    trained[0] = False  # nothing predicts the first token
    usable(any(trained), f"no trained token within --max_length {limit}")
    return {"ids": ids, "trained": trained}


def chat_tokens(tokenizer: Tokenizer, turns: list[dict], first: int, row: dict, stops: tuple) -> tuple:
    """The last reply after its prompt. An earlier one is trained too if it appears there as it would be sampled."""
    if any(turn.get("weight", 1) not in (0, 1) for turn in turns):
        NOTES.add("with a weight other than 0 or 1, which is not used")
    replies = [i for i in range(first, len(turns)) if turns[i]["role"] == "assistant" and turns[i].get("weight") != 0]
    usable(replies, "no assistant turn to train")
    turns = turns[: replies[-1] + 1]
    prompt, reply = prompt_text(tokenizer, turns[:-1], row), reply_text(tokenizer, turns, row, stops)

    cuts, any_stop = [0], re.compile("|".join(map(re.escape, stops)))
    for i in replies[:-1]:
        before = chat(tokenizer, turns[:i], row, ask=True)
        stop = any_stop.search(prompt, len(before)) if prompt.startswith(before) else None
        if stop and prompt[len(before) : stop.start()] in reply_text(tokenizer, turns[: i + 1], row, stops):
            cuts += [len(before), stop.end()]
    pieces = [prompt[start:end] for start, end in pairwise([*cuts, len(prompt)])] + [reply]  # every second is a reply

    ids, trained = [], []
    for i, (before, piece) in enumerate(pairwise(["", *pieces])):
        piece_ids = tokenize(tokenizer, piece, after=before)
        ids += piece_ids
        trained += [i % 2 == 1] * len(piece_ids)
    if len(pieces) < 2 * len(replies):
        NOTES.add("with earlier replies that the chat template rewrites, so that only --train_on_prompt trains them")
    note_lost_text(prompt + reply, turns, row)
    return ids, trained


def decode_from(tokenizer: Tokenizer, ids: Ids, start: int) -> str:
    """The text that ids[start:] add. Decoded alone, it could lose a leading space."""
    whole = tokenizer.decode(ids)
    return whole[common_length(tokenizer.decode(ids[:start]), whole) :]


def show_row(tokenizer: Tokenizer, row: dict) -> None:
    text, end = "", 0
    for is_trained, stretch in groupby(row["trained"]):
        start, end = end, end + len(list(stretch))
        words = decode_from(tokenizer, row["ids"][:end], start)
        text += f"⟦{words}⟧" if is_trained else words
    say(f"First row, trained inside the brackets: {text}")


SCRIPT, SHOWN = "sft", ".*/loss"  # the pattern picks the metrics that are printed
RUN_LENGTH = {"num_train_epochs", "max_steps"}
POSITIVE = {"batch_size", "num_train_epochs", "max_length", "micro_batch_tokens", "dataset_num_proc", "adam_epsilon"}


# ---- Plumbing. From here on, a name that also appears in another of the three scripts means the same code. ----

# From text to tokens. A reply is trained and scored as it would be sampled: after its prompt, up to its stop token.

Content = str | list[dict]  # plain text or a conversation
MARK = "\ue000"  # a private-use character, to find a turn again in what a chat template makes of it


def tokenize(tokenizer: Tokenizer, text: str, after: str = "") -> Ids:
    """The text's ids where it follows `after`, whose own ids stay as they are. Alone, it could gain a leading space."""
    head, ids = (tokenizer.encode(x, add_special_tokens=False) for x in (after, after + text))
    if ids[: len(head)] == head:
        return ids[len(head) :]
    return tokenize(tokenizer, text, after="" if after == MARK else MARK)  # the two merged, so follow something else


def text_ids(tokenizer: Tokenizer, text: str) -> Ids:
    """Plain text gets exactly one BOS, if the tokenizer wants one. In a conversation that is the template's task."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    return ids if ids[:1] == bos_ids(tokenizer) else bos_ids(tokenizer) + ids


@cache
def bos_ids(tokenizer: Tokenizer) -> Ids:
    bos = [tokenizer.bos_token_id]
    return bos if tokenizer.encode("a")[:1] == bos != tokenize(tokenizer, "a")[:1] else []


def ended(text: str, stops: tuple) -> str:
    return text.rstrip() if text.rstrip().endswith(stops) else text + stops[0]


def chat(tokenizer: Tokenizer, turns: list[dict], row: dict, ask: bool = False) -> str:
    """What the template makes of the turns. `ask` adds its generation prompt."""
    if not turns:
        return ""
    try:
        options = {"tools": tool_schemas(row) or None, "tokenize": False, "add_generation_prompt": ask}
        options |= parsed(row.get("chat_template_kwargs")) or {}
        with suppress(TypeError):
            return tokenizer.apply_chat_template(turns, **options)
        turns = deepcopy(turns)  # some templates take a call's arguments only as a string
        for function in functions([call for turn in turns for call in turn.get("tool_calls", [])]):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return tokenizer.apply_chat_template(turns, **options)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise Unusable(f"refused by the chat template ({error!s:.80})") from None


@cache
def turn_end(tokenizer: Tokenizer) -> tuple[str, str]:
    """The token that ends an assistant turn (EOS, if the template has none), and what the template puts after it."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
    tail = chat(tokenizer, turns, {}).split(MARK)[-1]
    found = [token for token in tokenizer.get_added_vocab() if token.strip() and token in tail]
    terminator = min(found, key=tail.index, default=tokenizer.eos_token or "")
    return terminator, tail.partition(terminator)[2] if found else tail


def prompt_text(tokenizer: Tokenizer, turns: list[dict], row: dict) -> str:
    """The turns with the generation prompt. Templates skip what they do not know, so look for each turn and call."""
    marked = [turn | {"content": f"{turn['content']}{MARK}{i}."} for i, turn in enumerate(turns)]
    text = chat(tokenizer, marked, row, ask=True)
    for i, turn in enumerate(turns):
        require_calls(text, turn)
        usable(f"{MARK}{i}." in text or "tool_calls" in turn, f"the chat template skips a turn of {turn['role']!r}")
    return chat(tokenizer, turns, row, ask=True)


def reply_text(tokenizer: Tokenizer, turns: list[dict], row: dict, stops: tuple = ()) -> str:
    """The last turn, as it would be sampled after `prompt_text` of the others."""
    terminator, tail = turn_end(tokenizer)
    if len(turns) == 1:  # a reply to nothing
        return ended(chat(tokenizer, turns, row).removesuffix(tail), (terminator,))
    *earlier, question, answer = turns
    earlier.append(question | {"content": question["content"] + MARK})
    opening = chat(tokenizer, earlier, row, ask=True).split(MARK)[-1]
    rendered = chat(tokenizer, [*earlier, answer], row).split(MARK)[-1]

    # Both begin with the turn's header. The generation prompt may continue with a prefill, such as <think>.
    asked, written = (re.findall("<[^<>]+>|.", text, re.DOTALL) for text in (opening, rendered))  # or characters
    header = "".join(asked[: common_length(asked, written)])
    prefill, reply = opening.removeprefix(header).strip(), rendered.removeprefix(header)
    usable(not prefill or prefill not in reply, "reasoning that the prompt rules out (see chat_template_kwargs)")
    require_calls(reply, answer)
    if "tool_calls" not in answer and not has_text(opening + reply, answer["content"]):  # it cut the reasoning out
        reply = answer["content"].lstrip().removeprefix(prefill).lstrip()
    return ended(reply.removesuffix(tail).replace(2 * terminator, terminator), (terminator, *stops))


def require_calls(text: str, turn: dict) -> None:
    for function in functions(turn.get("tool_calls", [])):
        usable(str(function.get("name", "")) in text, "the chat template skips a tool call")


def has_text(text: str, part: str) -> bool:
    return "".join(part.split()) in "".join(text.split())


def note_lost_text(text: str, turns: list[dict], row: dict) -> None:
    """Some templates have no place for tools, for words beside a call, or for the last turn's reasoning field."""
    parts = [tool.get("name", "") for tool in functions(tool_schemas(row))]
    parts += [turn["content"] for turn in turns if "tool_calls" in turn]
    parts += [turns[-1].get(field, "") for field in REASONING_FIELDS]
    if not all(has_text(text, str(part)) for part in parts):
        NOTES.add("with text or tools that the chat template leaves out")


def common_length(a: Any, b: Any) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071 (it compares any two sequences, not only paths)


# From rows to plain text or messages

CHAT_COLUMNS = {"tools", "chat_template_kwargs"}
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
ROLES |= {"human": "user", "prompter": "user", "gpt": "assistant", "model": "assistant", "chatbot": "assistant"}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TURN_FIELDS = {"role", "content", "from", "value", "weight", "name", "tool_calls", "tool_call_id", *REASONING_FIELDS}
NOTES: set = set()  # what the user should know about the row that is being encoded. Each note is counted


class Unusable(Exception):
    """Raised to drop a row. The user sees how many were dropped for each reason."""


def usable(condition: object, reason: str) -> None:
    if not condition:
        raise Unusable(reason)


def content(row: dict, name: str) -> Content:
    value = row[name]
    if isinstance(value, list) and value and name != "text":
        return [plain_turn(turn) for turn in value]
    text = plain_text(value)
    usable(text.strip(), f"empty {name}")
    is_conversation = name == "messages" or re.match(r"""\[\s*\{\s*['"](role|content)['"]\s*:""", text)
    usable(not is_conversation, "a conversation written as one string (parse it with --preprocess)")
    if re.fullmatch(r"""(?s)\s*\[\s*(["'{]|null).*\]\s*""", text):
        NOTES.add(f"with a JSON list in {name}, which is read as text (if it holds turns, parse it with --preprocess)")
    return text


def plain_turn(turn: Any) -> dict:
    """A turn with a standard role, string content and parsed tool arguments. ShareGPT has `from` and `value`."""
    usable(isinstance(turn, dict), "a turn that is not a JSON object")
    turn = turn | {"tool_calls": parsed(turn.get("tool_calls")) or None}
    turn = {key: x for key, x in turn.items() if x not in (None, [])}
    role, text = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    usable(isinstance(role, str) and (text is not None or "tool_calls" in turn), "a turn without role or content")
    for function in functions(turn.get("tool_calls", [])):
        function["arguments"] = parsed(function.get("arguments", {}))
    role = ROLES.get(role.strip().lower(), role)
    if role not in ROLES:
        NOTES.add(f"with the unknown role {role!r}, which is not taken for the assistant")
    NOTES.update(f"with the unknown field {key!r} in a turn" for key in turn.keys() - TURN_FIELDS)
    return turn | {"role": role, "content": plain_text(text)}


def tool_schemas(row: dict) -> list[dict]:
    tools = parsed(row.get("tools")) or []
    if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        return tools
    NOTES.add("with tools that are not used, as they are not a list of JSON schemas")
    return []


def functions(tools_or_calls: Any) -> list[dict]:
    usable(isinstance(tools_or_calls, list), "tool calls that are not a list")
    found = [x.get("function", x) if isinstance(x, dict) else x for x in tools_or_calls]
    usable(all(isinstance(function, dict) for function in found), "a tool or call that is not a JSON object")
    return found


def plain_text(value: Any) -> str:
    """From a string, a number, or a list of parts like {"type": "text", "text": ...}."""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(plain_text(part.get("text", part)) for part in value)
    is_number = type(value) in (int, float) and math.isfinite(value)
    usable(is_number or isinstance(value, str | None), "a value that is not text")
    return "" if value is None else str(value)


def parsed(value: Any) -> Any:
    """Tools and their arguments are often stored as strings of JSON."""
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def alike(prompt: Content, reply: Content) -> tuple:
    """Both as text, or both as conversations, in which a string is one turn."""
    if type(prompt) is type(reply):
        return prompt, reply
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}], reply
    return prompt, [{"role": "assistant", "content": reply}]


# From files to rows. pandas and datasets would guess types, and so turn 007 into 7 or add a time to a date.

DATA_FILE = re.compile(r"(.+)\.(jsonl|json|csv|tsv|parquet|txt)(\.gz|\.bz2|\.zst)?", re.IGNORECASE)
LONGEST_ROW = 1_000_000  # characters


class Data(NamedTuple):
    train: Dataset
    eval: Dataset
    digest: str  # of the training rows, to know them again on --resume


def load_data(find: Callable, encode: Callable, hold_out: Callable, args: Args) -> Data:
    """Evaluation uses a separate source, else a split, else rows held out of training (the same for every seed)."""
    splits, eval_split = find(args.dataset_name, args.dataset_config, args), args.dataset_eval_split
    train, digest = prepare(splits, args.dataset_train_split, encode, args)
    others = splits.keys() - {args.dataset_train_split.lower()}
    if args.eval_dataset_name:
        splits = find(args.eval_dataset_name, None, args)
        eval_split = eval_split or ("validation" if len(splits) > 1 else next(iter(splits)))
    elif "validation" in others:
        eval_split = eval_split or "validation"
    if eval_split and args.eval_samples:
        held_out, _ = prepare(splits, eval_split, encode, args)
        held_out = held_out.select(np.sort(shuffled(len(held_out), 0, -1)[: args.eval_samples]))
        others.discard(None if args.eval_dataset_name else eval_split.lower())
    else:
        train, held_out = hold_out(train, min(args.eval_samples, max(1, len(train) // 10), len(train) - 1))
    say(f"{len(train)} rows to train on, {len(held_out)} to evaluate on. Unused splits: {sorted(others) or 'none'}")
    return Data(train, held_out, digest)


def hold_out_rows(rows: Dataset, size: int) -> tuple[Dataset, Dataset]:
    order = shuffled(len(rows), 0, -1)
    return rows.select(np.sort(order[size:])), rows.select(order[:size])


@lru_cache(maxsize=1)
def shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    """An epoch's order of rows. Evaluation picks its rows in the order of seed 0 and epoch -1."""
    return np.random.default_rng([seed, 0, epoch + 1]).permutation(size)


def next_rows(rows: Dataset, step: int, args: Args) -> list[dict]:
    """An epoch takes each row once, so its last batch may be short. The order is a function of (seed, epoch)."""
    epoch, batch = divmod(step - 1, math.ceil(len(rows) / args.batch_size))
    return rows.select(shuffled(len(rows), args.seed, epoch)[batch * args.batch_size :][: args.batch_size]).to_list()


def find_splits(name: str, config: str | None, args: Args) -> dict:
    """Each split's files, which are read here, or else its Dataset. A lone file is the split `train`."""
    path = Path(name)
    if path.is_file() or DATA_FILE.fullmatch(path.name):
        require(path.is_file(), f"{name}: no such file")
        return {"train": [path]}
    with explained(f"cannot load the data set {name!r}"):
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            saved = datasets.load_from_disk(name)
            return saved if isinstance(saved, dict) else {"train": saved}
        splits = files_by_split(path)
        if not config and any(file.suffix not in (".gz", ".bz2", ".zst") for file in chain(*splits.values())):
            return splits
        if (splits or (path / "data").is_dir()) and "version" in saved_state(args):  # older runs keep their rows
            builder = datasets.load_dataset_builder(name, config)  # it knows which file is which split
            layout, files = builder.config, builder.config.data_files
            is_plain = layout == type(layout)(name=layout.name, data_dir=layout.data_dir, data_files=files)
            if is_plain and builder.name != "text" and all(map(DATA_FILE.fullmatch, chain(*files.values()))):
                return {str(split): [*map(Path, paths)] for split, paths in files.items()}
        return datasets.load_dataset(name, config)  # the Hub, plain text, or files whose card says how to read them


def files_by_split(folder: Path) -> dict:
    """A file's name is its split. Shards make up one split, unless that is there whole as well."""
    stems = {file: match[1] for file in sorted(folder.glob("*")) if (match := DATA_FILE.fullmatch(file.name.lower()))}
    splits: dict = {}
    for file, stem in stems.items():
        whole = re.sub(r"-\d+-of-\d+.*", "", stem)
        if stem != "dataset_infos" and file.with_suffix("") not in stems:  # unpacked too, it is read once
            splits.setdefault(stem if whole in stems.values() else whole, []).append(file)
    return splits


def prepare(splits: dict, split: str, encode: Callable, args: Args) -> tuple[Dataset, str]:
    """A split as a table of tokens, and a digest of its rows. Rows are kept as JSON, or Arrow would change types."""
    one_shard = [file for files in splits.values() if isinstance(files, list) for file in files if file.stem == split]
    source = splits.get(split) or splits.get(split.lower(), one_shard)
    require(source, f"no split {split!r}, only {list(splits)}: see --dataset_train_split and --dataset_eval_split")
    name, rows, is_arrow = split, iter(source), True
    if isinstance(source, list):
        stems = {DATA_FILE.sub(r"\1", str(file)).lower() for file in source}
        require(len(stems) == len(source), f"several files are the split {split!r}: name one of them")
        name, rows, is_arrow = source[0], chain(*map(file_rows, source)), source[0].suffix.lower() == ".parquet"
    hook, limit = load_hook(args.preprocess) if args.preprocess else dict, 256 if args.sanity_check else None
    lines = ({"text": as_json(hook(renamed(row, args)))} for row in islice(rows, limit))
    texts = on_disk(lines, {"text": Value("string")}, args)
    require(texts, f"{name} has no rows")
    digest, notes = hashlib.sha256(), Counter[str]()
    for text in texts.data["text"]:
        digest.update(text.as_buffer())
    table = on_disk(tokenised(texts, partial(encode_or_drop, encode, is_arrow, args), notes, args), FEATURES, args)
    report = f"{name}: kept {len(table)} of {len(texts)} rows" + "".join(f"; {n} {note}" for note, n in notes.items())
    advice = f"Rename columns with --columns {' '.join(args.columns) or 'NEW=OLD'}, or reshape rows with --preprocess"
    require(table, f"{report}. The first row is {texts[0]['text']:.500}. {advice}")
    say(report)
    return table, digest.hexdigest()


def tokenised(texts: Dataset, encode: Callable, notes: Counter, args: Args) -> Iterator[dict]:
    """Progress shows as a bar, or as plain lines in a log file or a pipe."""
    workers = args.dataset_num_proc if args.dataset_num_proc > 1 else 0
    batches = torch.utils.data.DataLoader(texts, 256, num_workers=workers, collate_fn=encode)
    plain: dict = {} if os.isatty(2) else {"file": io.StringIO(), "ncols": 0, "mininterval": 3}
    with tqdm(desc="Tokenising", total=len(batches), leave=False, **plain) as bar:
        for records, new_notes in batches:
            notes.update(new_notes)
            yield from records
            if bar.update() and plain:
                say(str(bar))


def on_disk(rows: Iterator[dict], features: dict, args: Args) -> Dataset:
    path, schema = f"{args.output_dir}/{SCRATCH}/{uuid.uuid4()}", datasets.Features(features).arrow_schema
    with pyarrow.ipc.new_stream(path, schema) as file:
        while batch := list(islice(rows, 256)):
            file.write_table(pyarrow.Table.from_pylist(batch, schema))
    return Dataset.from_file(path)  # memory-mapped


def encode_or_drop(encode: Callable, is_arrow: bool, args: Args, lines: list[dict]) -> tuple:
    """The tokens of the usable rows, and the notes on all rows, such as why one was dropped."""
    mapped, records, notes = {pair.partition("=")[0] for pair in args.columns}, [], []
    forms = [form for form in ROW_FORMS if mapped & set(form)] or ROW_FORMS  # a form that --columns names is meant
    for line in lines:
        row = json.loads(line["text"])
        NOTES.clear()
        try:
            usable(isinstance(row, dict), row)
            form = next((form for form in forms if None not in map(row.get, form)), ())
            is_chat = any(isinstance(row.get(name), list) for name in ("prompt", *form))
            used = {*form, *OPTIONAL_COLUMNS, *(CHAT_COLUMNS if is_chat else ())}
            if row.keys() - used and not getattr(args, "reward_fn", None):  # a reward function gets them all
                NOTES.add(f"with unused columns: {', '.join(sorted(row.keys() - used))}")
            usable(form, f"no {' or '.join(map(' + '.join, forms))}")
            if is_arrow:  # Arrow gives each object the keys of all the others in its column, as nulls
                bare = json.loads(line["text"], object_hook=lambda x: {key: x[key] for key in x if x[key] is not None})
                row |= {name: bare[name] for name in used & bare.keys()}
            records.append(encode(row, form))
        except Unusable as reason:
            NOTES.add(f"dropped: {reason}")
        notes += sorted(NOTES)
    return records, notes


def renamed(row: dict, args: Args) -> dict:
    row = {key.strip(): value for key, value in row.items()}
    pairs = [pair.split("=", 1) for pair in args.columns]
    replaced = {name.strip().lower() for name in chain(*pairs)}
    result = {key: value for key, value in row.items() if key.lower() not in replaced}
    for new, old in pairs:
        value: Any = row
        for part in [old] if old in row else old.split("."):  # a.b is the field b of the column a, in any case
            fields = value if isinstance(value, dict) else {}
            value = fields.get(part, {key.lower(): x for key, x in fields.items()}.get(part.strip().lower()))
        result[new] = value
    return result


def as_json(row: dict | None) -> str:
    """A dropped row becomes its reason. Checkpoints hold a digest of these texts, so they must stay as they are."""
    if row is None:
        return '"by --preprocess"'
    require(hasattr(row, "items"), f"--preprocess must return one row as a dict, or None, not a {type(row).__name__}")
    row = {key.lower() if key.lower() in COLUMNS else key: value for key, value in row.items()}
    text = json.dumps(row, ensure_ascii=False, default=jsonable)
    is_broken = len(text) > LONGEST_ROW or re.search("[\ud800-\udfff]", text)
    return f'"broken Unicode or over {LONGEST_ROW:,} characters"' if is_broken else text


def jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if isinstance(value, bytes) else str(value)


@cache
def run_file(path: str, source: bytes) -> dict:
    """Once for each `source`, so that two hooks in one file share its state."""
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))  # it may import a file beside it
    return runpy.run_path(path)


def load_hook(spec: str) -> Callable:
    path, _, name = spec.rpartition(":")
    require(os.path.isfile(path), f"{spec!r} should read FILE.py:FUNC, and there is no such file")
    return run_file(path, Path(path).read_bytes()).get(name) or fail(f"{spec!r} should read FILE.py:FUNC: no {name}")


def file_rows(path: Path) -> Iterator[dict]:
    match = DATA_FILE.fullmatch(path.name.lower()) or fail(f"{path} must be .jsonl .json .csv .tsv .parquet or .txt")
    with explained(f"cannot read {path}"), pyarrow.input_stream(path) as stream:  # which also decompresses
        if match[2] == "parquet":
            for batch in pyarrow.parquet.ParquetFile(stream).iter_batches(256):
                yield from batch.to_pylist()
            return
        binary = io.BufferedReader(stream)
        file = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)))
        if match[2] == "txt":
            yield from ({ROW_FORMS[-1][0]: line.rstrip("\n")} for line in bounded_lines(file, path) if line.strip())
        else:
            yield from json_rows(file, path) if "json" in match[2] else table_rows(bounded_lines(file, path), path)


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(10 * LONGEST_ROW):
        require(len(line) < 10 * LONGEST_ROW, f"{path} has a line far over the limit of {LONGEST_ROW:,} characters")
        yield line


def header_signs(line: str) -> tuple:
    """Whether a line names a column that this script reads, and whether it has several cells."""
    cells = re.findall(r'"[^"]+"|[^,;|"\s][^,;|\t\n]*', line.lower())
    return any(cell.strip('" ') in COLUMNS for cell in cells), len(cells) > 1


def table_rows(lines: Iterator[str], path: Path) -> Iterator[dict]:
    """A first line like `sep=;` gives the separator, or else the header does. csv.Sniffer misreads a single column."""
    top = [next(lines, "") for _ in range(100)]
    start, *below = [i for i, line in enumerate(top) if not re.fullmatch(r'("?sep=.)?[\s,;|"]*', line)] or [0]
    if below and below[0] > start + 1 and header_signs(top[below[0]]) > header_signs(top[start]):
        start = below[0]  # the first was a title, with an empty row under it
    choices = re.findall('^"?sep=(.)', top[0]) or ("\t,;|" if ".tsv" in path.name.lower() else ",;\t|")
    separator = max(choices, key=re.sub('"[^"]*"', "", top[start]).count)
    if separator + " " in top[start]:
        say(f"warning: {path} has spaces after {separator!r}, which are read as part of the text")
    csv.field_size_limit(LONGEST_ROW)
    reader = csv.reader(chain(top[start:], lines), delimiter=separator, strict=True)
    rows = (cells for cells in reader if "".join(cells).strip())
    header, long_cells = [name.strip() for name in next(rows, [])], 0
    names = [name.lower() for name in header if name]
    require(len(set(names)) == len(names), f"{path}: the header names a column twice")
    for cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            fail(f"{path}, line {start + reader.line_num}: {len(cells)} cells under the header {header!s:.200}")
        long_cells += sum("\n" in cell for cell in cells)
        yield {name: cell for name, cell in zip(header, cells) if name}
    if long_cells:
        say(f"warning: in {path}, a quoted cell spans lines ({long_cells} in all). Check for stray quotes")


def json_rows(file: TextIO, path: Path) -> Iterator[dict]:
    """Objects one after another or in an array, whatever the file is called."""
    text, decoder = file.read(2 * LONGEST_ROW), json.JSONDecoder()
    start, line, open_arrays = 0, 1, 0
    while start < len(text):
        if text[start] == "{":
            try:
                row, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                fail(f"{path}, line {line}: broken JSON ({error.msg}), or over {LONGEST_ROW:,} characters")
            yield row
        else:
            require(text[start].strip() in ",[]\ufeff", f"{path}, line {line}: each row must be a JSON object")
            end, open_arrays = start + 1, open_arrays + {"[": 1, "]": -1}.get(text[start], 0)
        start, line = end, line + text.count("\n", start, end)
        if start > LONGEST_ROW:
            text, start = text[start:] + file.read(start), 0
    require(open_arrays <= 0, f"{path} is cut off: its array never closes")


# Loading and saving models

CHAT_TEMPLATE = "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
CHAT_TEMPLATE += "{{ eos_token if m.role == 'assistant' and eos_token else '' }}{{ '\n\n' }}{% endfor %}"
CHAT_TEMPLATE += "{{ 'Assistant:\n' if add_generation_prompt else '' }}"


def hub(path: str, args: Args) -> dict:
    revision = args.model_revision if path == args.model_name_or_path else None
    return {"revision": revision, "trust_remote_code": args.trust_remote_code}


def lineage(path: str, args: Args) -> list[str]:
    """A whole model, and then the LoRA adapters on it, if `path` is one."""
    file = transformers.utils.find_adapter_config_file(path, revision=hub(path, args)["revision"])
    return [*lineage(json.loads(Path(file).read_bytes())["base_model_name_or_path"], args), path] if file else [path]


def load_config(path: str, args: Args) -> Config:
    with explained(f"no model at {path!r}"):
        base = lineage(path, args)[0]
        return transformers.AutoConfig.from_pretrained(base, **hub(base, args))


def is_encoder(config: Config) -> bool:
    return config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING


def context_length(config: Config, tokenizer: Tokenizer) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
    return min(positions - 2 if "roberta" in config.model_type else positions, tokenizer.model_max_length)


def load_tokenizer(path: str, args: Args) -> Tokenizer:
    if Path(path).is_dir() and not Path(path, "tokenizer_config.json").exists():
        path = lineage(path, args)[0]
    with explained(f"no tokenizer at {path!r}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, **hub(path, args))
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
        fail(f"no tokenizer at {path!r}: save one there, or give the model's with --tokenizer_name")
    if not tokenizer.chat_template:
        tokenizer.chat_template = "{{ bos_token }}" + CHAT_TEMPLATE if bos_ids(tokenizer) else CHAT_TEMPLATE
    return tokenizer


def require_embeddings(ids: Ids, config: Config) -> None:
    if max(ids) >= config.get_text_config().vocab_size:
        fail(f"the model has no embedding for token {max(ids)}: resize it, or check --tokenizer_name")


def generation_config(config: Config, tokenizer: Tokenizer, args: Args) -> GenerationConfig:
    """The publisher's settings, which also stop at EOS and at the end of a turn."""
    source = config.name_or_path
    require(not is_encoder(config), f"{source} is a {config.model_type}: decoder-only models only")
    require(tokenizer.eos_token, "the tokenizer has no EOS token: choose another with --tokenizer_name")
    try:
        settings = GenerationConfig.from_pretrained(source, revision=hub(source, args)["revision"])
    except OSError:  # there is no such file
        settings = GenerationConfig(eos_token_id=getattr(config.get_text_config(), "eos_token_id", None))
    stops = tokenizer.convert_tokens_to_ids([tokenizer.eos_token, turn_end(tokenizer)[0]])
    require_embeddings([*stops, tokenizer.vocab_size - 1], config)
    settings.eos_token_id = sorted({*stops, *np.ravel(settings.eos_token_id or []).tolist()})
    settings.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return settings


def trained_dtype(args: Args) -> torch.dtype:
    return torch.bfloat16 if args.dtype == "bfloat16-pure" else torch.float32


def storage(args: Args, frozen: bool, **quantising: Any) -> dict:
    """The dtype and quantisation options of `from_pretrained`. Under autocast, frozen weights can be bf16."""
    dtype = torch.bfloat16 if frozen and args.dtype == "bfloat16" else trained_dtype(args)
    if args.load_in_4bit or args.load_in_8bit:
        quantising |= {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        bits = transformers.BitsAndBytesConfig(args.load_in_8bit, args.load_in_4bit, **quantising)
        return {"dtype": dtype, "device_map": device(), "quantization_config": bits}
    return {"dtype": dtype}


def load_pretrained(auto: Any, path: str, args: Args, **options: Any) -> tuple[Model, set, set]:
    """A model with dropout off, the weights that its files lack, and those in its files that it has no place for."""
    base, *adapters = lineage(path, args)
    require(not adapters or "quantization_config" not in options, f"{path} is an adapter: to quantise, merge it first")
    options |= {"attn_implementation": args.attn_implementation, "ignore_mismatched_sizes": True}
    torch.manual_seed(args.seed)
    with explained(f"cannot load {path}"):
        model, info = auto.from_pretrained(base, output_loading_info=True, **hub(base, args), **options)
        fresh = info["missing_keys"] | {name for name, *_ in info["mismatched_keys"]}
        for adapter in adapters:
            import peft

            lora = replace(peft.PeftConfig.from_pretrained(adapter, **hub(adapter, args)), task_type=None)
            adapted = peft.PeftModel.from_pretrained(model, adapter, config=lora, **hub(adapter, args))
            require_mergeable(model)
            model = adapted.merge_and_unload().requires_grad_(True).eval()
            fresh = {name for name in fresh if set(name.split(".")).isdisjoint(lora.modules_to_save or [])}
    return model, fresh, info["unexpected_keys"]


def require_mergeable(model: Model) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head and head.weight is embedding.weight and (hasattr(embedding, "lora_A") or hasattr(head, "lora_A")):
        fail("LoRA on a tied embedding or output head (lm_head) cannot be merged, as that would change both")


def load_lm(path: str, args: Args, **options: Any) -> Model:
    lm, fresh, _ = load_pretrained(transformers.AutoModelForCausalLM, path, args, **options)
    require(not fresh, f"{path} has no trained {min(fresh, default='')}: give a causal language model")
    lm.generation_config = GenerationConfig()  # the publisher's settings are for the saved model only
    return lm


def fingerprint(path: str, args: Args) -> str:
    """A digest of a model's weights, an adapter's base included, and then one of its local config and tokenizer."""
    weights, settings = hashlib.sha256(), hashlib.sha256()
    for i, source in enumerate(lineage(path, args)):
        config = "adapter_config.json" if i else "config.json"
        folder = Path(transformers.utils.cached_file(source, config, revision=hub(source, args)["revision"])).parent
        for file in sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("*model*.bin")):
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: weights)
        for file in sorted(Path(source).glob("*")):
            if file.name.endswith(("config.json", "tokenizer.json", ".jinja")):
                settings.update(file.read_bytes())
    return weights.hexdigest() + settings.hexdigest()


def placed(model: Model, args: Args) -> Model:
    for name, module in list(model.named_modules()):
        if isinstance(module, transformers.activations.NewGELUActivation):  # GPT-2's: torch has it as one operation
            model.set_submodule(name, nn.GELU("tanh"))
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack 4-bit weights for inference only
            module.support_avx512bf16_for_cpu = False
    if device().type == "cpu" and not args.compile:
        speed_up_linear_layers(model)
    return model if args.fsdp or args.load_in_4bit or args.load_in_8bit else model.to(device())  # FSDP moves its shards


def add_lora(model: Model, args: Args, **options: Any) -> Any:
    """This changes the model in place. The wrapper that comes back saves and merges the adapter."""
    source = args.model_name_or_path
    model.name_or_path = os.path.abspath(source) if os.path.isdir(source) else source  # a saved adapter records it
    options |= {"r": args.lora_r, "lora_alpha": args.lora_alpha, "fan_in_fan_out": model.config.model_type == "gpt2"}
    with explained("cannot add LoRA (install peft, and check --lora_target_modules)"):
        import peft

        config = peft.LoraConfig(target_modules=list(args.lora_target_modules) or "all-linear", **options)
        return peft.get_peft_model(model, config, revision=args.model_revision)


def make_trainable(model: Model, args: Args, **lora_options: Any) -> Model:
    source = args.model_name_or_path
    if getattr(model, "is_quantized", False) and hasattr(load_config(source, args), "quantization_config"):
        fail(f"{source} is stored quantised, so the result could not be saved: give the unquantised model")
    if args.use_peft:
        add_lora(model, args, **lora_options)
        require_mergeable(model)
        for weight in trainable(model).values():
            weight.data = weight.data.to(trained_dtype(args))
    if args.gradient_checkpointing:  # transformers' own switch needs training mode, which turns dropout on
        for block in blocks(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if WORLD == 1:
        keep_gradient(model.get_input_embeddings())
        keep_gradient(model.get_output_embeddings())
    return model.eval()


@torch.no_grad()
def can_fuse_head(lm: Model, softcap: float | None) -> bool:
    """Whether the model's logits are a linear head and perhaps a soft cap, which is all that the kernel computes."""
    if lm.base_model is lm:  # as in Llama 4, whose hidden states cannot be had apart from its logits
        return False
    head, ids = lm.get_output_embeddings(), torch.tensor([[1, 2, 3, 0]], device=lm.device)
    attention = lm.config._attn_implementation
    lm.set_attn_implementation("eager")  # flash attention runs neither in fp32 nor on a CPU
    logits, own = head(lm.base_model(ids).last_hidden_state), lm(ids).logits
    lm.set_attn_implementation(attention)
    logits = torch.tanh(logits / softcap) * softcap if softcap else logits
    return type(head) is nn.Linear and torch.allclose(logits.float(), own.float(), rtol=1e-4, atol=1e-5)


def trainable(model: nn.Module) -> Tensors:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def blocks(model: nn.Module) -> nn.ModuleList:
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]  # the largest is its layers
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList())


def save_lm(lm: Model, tokenizer: Tokenizer, generation: GenerationConfig, args: Args, folder: Path) -> list[str]:
    """Save a model that plain transformers loads, and return the names of its files."""
    weights = on_host(trainable(lm)) if args.use_peft or args.fsdp else None
    if RANK > 0:
        return []
    with staged(folder, args) as stage:
        if weights:  # put them into a fresh copy, which is neither sharded nor quantised
            lm = load_lm(args.model_name_or_path, args, dtype=trained_dtype(args))
            adapted = add_lora(lm, args, task_type="CAUSAL_LM") if args.use_peft else None
            assert not lm.load_state_dict(weights, strict=False).unexpected_keys
            if adapted:  # save the adapter on its own, and then merge it
                adapted.save_pretrained(stage / "adapter", save_embedding_layers=False)
                tokenizer.save_pretrained(stage / "adapter")
                lm = adapted.merge_and_unload()
        lm.save_pretrained(stage)
        tokenizer.save_pretrained(stage)
        generation.to_json_file(stage / "generation_config.json")
        return os.listdir(stage)


@contextmanager
def staged(folder: Path, args: Args) -> Iterator[Path]:
    """Write files aside and then move them into the folder, so that a kill or a full disk leaves none half written."""
    advice = f"cannot save in {folder}. Once that is fixed, {how_to_resume(args)}"
    with explained(advice), tempfile.TemporaryDirectory(dir=Path(args.output_dir, SCRATCH)) as stage:
        yield Path(stage)
        files = filter(Path.is_file, Path(stage).rglob("*"))
        for path in sorted(files, key=lambda path: path.name.startswith("model")):  # weights last: they mark success
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            target = folder / path.relative_to(stage)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)


def hub_repository(args: Args) -> str:
    name = args.hub_model_id or Path(args.output_dir).resolve().name
    with explained("--push_to_hub needs a valid --hub_model_id and a token with write access (hf auth login)"):
        name = huggingface_hub.create_repo(name, private=True, exist_ok=True).repo_id
        huggingface_hub.auth_check(name, write=True)  # if the repository exists, a read-only token gets this far
    return name


def push(model_files: list, args: Args) -> None:
    """Upload the model, its metrics and a card. args.yaml and the adapter stay, as they can hold local paths."""
    folder, base = Path(args.output_dir), None if os.path.isdir(args.model_name_or_path) else args.model_name_or_path
    if not (folder / "README.md").exists():
        header = huggingface_hub.ModelCardData(base_model=base, library_name="transformers", tags=["plain-rlhf"])
        settings = {name: x for name, x in asdict(args).items() if not re.search("path|name|dir|preprocess|fn", name)}
        text = f"---\n{header}\n---\n\nTrained with plain-rlhf's `{SCRIPT}.py`:\n\n    {json.dumps(settings)}\n"
        (folder / "README.md").write_text(text)
    names = [*model_files, "additional_chat_templates/*.jinja", "README.md", "metrics.jsonl"]
    with explained(f"the upload failed, but the model is safe in {folder}"):
        huggingface_hub.upload_folder(repo_id=hub_repository(args), folder_path=folder, allow_patterns=names)


# Devices, processes and micro-batches

RANK, WORLD = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))


@cache
def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.getenv("LOCAL_RANK", 0)))
    return torch.device("mps" if torch.backends.mps.is_available() and WORLD == 1 else "cpu")


def tensor(values: Any) -> Tensor:
    """Copy Python numbers to the device, without waiting for the GPU."""
    return torch.tensor(values, device="cpu").to(device(), non_blocking=device().type == "cuda")


def pad(rows: list[Ids], filler: int = 0) -> Tensor:
    width = max(map(len, rows))
    return tensor([row + [filler] * (width - len(row)) for row in rows])


def autocast(args: Args) -> torch.autocast:
    return torch.autocast(device().type, torch.bfloat16, enabled=args.dtype == "bfloat16")


def on_main(work: Callable) -> Any:
    """Do the work in the first process, and hand its result to all."""
    results = [None]
    try:
        results = [work() if RANK == 0 else None]
    finally:
        if WORLD > 1:
            dist.broadcast_object_list(results)
    if results[0] is None:
        sys.exit()  # the first process has failed, and says why. An error here would make torchrun end it too soon
    return results[0]


def mean_over_processes(x: Tensor) -> Tensor:
    if WORLD > 1:
        dist.all_reduce(x)
    return x / WORLD


def token_bytes(model: Model, args: Args) -> int:
    """Roughly what one token's activations take until backward, from the widths of the linear layers."""
    widths = sum(x.in_features + x.out_features for x in model.base_model.modules() if isinstance(x, nn.Linear))
    widths += sum(x.nx + x.nf for x in model.base_model.modules() if isinstance(x, transformers.Conv1D))
    return widths * (6 if args.dtype == "float32" else 3)


def free_bytes(models: list, args: Args) -> int:
    """GPU memory left after weights, gradients, Adam's state and casts. From the total, so that processes agree."""
    held = sum(p.nbytes + 14 * p.numel() if p.requires_grad else p.nbytes for p in nn.ModuleList(models).parameters())
    total = torch.cuda.get_device_properties(device()).total_memory
    return int(0.85 * total - (held / WORLD if args.fsdp else held))


def tokens_per_pass(args: Args, trained: list[Model], frozen: Any = ()) -> int:
    """The most tokens in a micro-batch. A CPU gains nothing from larger ones."""
    if tokens := args.micro_batch_tokens or {"cpu": 512, "mps": 4096}.get(device().type):
        return tokens
    fitting = free_bytes([*trained, *frozen], args) // sum(token_bytes(model, args) for model in trained)
    return min(max(512, fitting), 16384)


def micro_batches(sizes: dict, budget: int) -> list[tuple]:
    """This process's micro-batches of similar rows, each with a loss weight that undoes the mean over processes."""
    rows, parts = sorted(sizes, key=lambda row: -sizes[row]), []
    filler = (rows[-1:], 0)  # all processes must run equally many micro-batches, so one may have the weight 0
    while rows:
        count = max(1, min(budget // sizes[rows[0]], math.ceil(len(sizes) / WORLD)))
        parts.append((rows[:count], WORLD))
        del rows[:count]
    return (parts + [filler] * (-len(parts) % WORLD))[RANK::WORLD]


def distribute(root: nn.Module, models: list[Model], args: Args) -> None:
    """Compile and shard the layers, as asked. The output head belongs to the root, so it is whole in its forward."""
    layers = [layer for model in models for layer in blocks(model)]
    if args.compile:
        for layer in layers:
            layer.compile(dynamic=True)
    if args.fsdp:  # it makes the casts to bf16: autocast would keep a cast copy of every whole layer
        dtypes = (torch.bfloat16, torch.float32) if args.dtype == "bfloat16" else (None, None)
        mesh = dist.init_device_mesh(device().type, (WORLD,))
        for part in [*layers, root]:
            fsdp.fully_shard(part, mesh=mesh, reshard_after_forward=True, mp_policy=fsdp.MixedPrecisionPolicy(*dtypes))


def unsharded(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def on_host(tensors: Tensors) -> Tensors:
    """Every process helps to gather the tensors, one at a time, and the first keeps them."""
    wholes = ((name, unsharded(x.detach())) for name, x in tensors.items())
    return {name: x.cpu().contiguous() for name, x in wholes if RANK == 0}


# The run: its optimiser, checkpoint and logs


def learning_rate(step: int, total_steps: int, args: Args) -> float:
    """Steps count from 1. transformers' schedules would spend the first step of a warm-up at learning rate 0."""
    if step <= args.warmup_steps:
        return args.learning_rate * (step / args.warmup_steps)
    progress = (step - 1 - args.warmup_steps) / (total_steps - args.warmup_steps)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return args.learning_rate * decay[args.lr_scheduler_type]


def clip_gradient(model: nn.Module, args: Args) -> float:
    norm = unsharded(nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)).item()
    require(math.isfinite(norm), "the gradient is not finite: lower --learning_rate, or use --dtype float32")
    return norm  # as it was before clipping


def save_checkpoint(run: "Run") -> None:
    tensors: Tensors = {}
    for name, p in run.weights.items():
        tensors |= on_host({f"{name}/{key}": x for key, x in {"weight": p, **run.optimizer.state[p]}.items()})
    if RANK == 0:
        metadata = {"format_version": "1", "step": str(run.state["step"]), "state": json.dumps(run.state)}
        with staged(run.folder, run.args) as stage:
            safetensors.torch.save_file(tensors, stage / CHECKPOINT, metadata)


def saved_state(args: Args) -> dict:
    """What the checkpoint holds beside its tensors. It has no `version` if the first release began the run."""
    if not (path := Path(args.output_dir, CHECKPOINT)).exists():
        return {"step": 0, "version": "0.3", "elapsed": 0.0}
    with explained(f"cannot resume from {path}"), safetensors.safe_open(path, "pt") as file:
        require(file.metadata()["format_version"] == "1", f"{path} needs a later release of this script")
        return json.loads(file.metadata()["state"]) | {"step": int(file.metadata()["step"])}


@torch.no_grad()
def load_checkpoint(run: "Run") -> None:
    for full_name, saved in safetensors.torch.load_file(run.folder / CHECKPOINT).items():
        name, key = full_name.split("/")
        p, x = run.weights[name], saved.to(device(), copy=True)
        if isinstance(p, DTensor) and key != "step":
            x = distribute_tensor(x, p.device_mesh, p.placements)
        run.optimizer.state[p][key] = x
    for p in run.weights.values():
        p.copy_(run.optimizer.state[p].pop("weight"))


def checked_state(data: Data, args: Args) -> dict:
    """The saved state, with digests of all that the run reads. Older checkpoints lack some, or their second halves."""
    state, split = saved_state(args), json.dumps([len(data.train), data.train[0]["ids"], data.eval[:]])
    digests = {flag: fingerprint(path, args) for flag, path in asdict(args).items() if flag.endswith("_path") and path}
    digests |= {"data": data.digest, "split": hashlib.sha256(split.encode()).hexdigest()}
    for key, digest in digests.items():
        name = DATA_NAMES.get(key) or f"--{key} {getattr(args, key)}"
        require(digest.startswith(state.get(key, "")), f"cannot resume: {name} has changed since the checkpoint")
    return state | digests


class Run:
    """Counts the steps, logs each one, and saves when that is due. Only the first process writes."""

    def __init__(self, model: Any, data: Data, steps: int, budget: int, save: Callable, args: Args) -> None:
        require(steps or data.eval, "nothing to train, and no rows to evaluate on: see --eval_samples")
        self.args, self.folder, self.tokens_per_pass, self.save_model = args, Path(args.output_dir), budget, save
        self.total_steps = min(steps, 3) if args.sanity_check else steps
        self.model, self.weights = model, trainable(model)
        matrices = {"params": [p for p in self.weights.values() if p.ndim > 1], "weight_decay": args.weight_decay}
        others = {"params": [p for p in self.weights.values() if p.ndim <= 1], "weight_decay": 0.0}
        self.optimizer = torch.optim.AdamW([matrices, others], lr=0.0, eps=args.adam_epsilon, fused=True)
        if WORLD > 1 and not args.fsdp:  # without the option, DDP keeps a second copy of the gradients
            self.model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

        self.state = on_main(lambda: checked_state(data, args))
        self.step = self.state["step"]
        require(self.step <= self.total_steps, f"the checkpoint is already at step {self.step}: make the run longer")
        if self.step:
            load_checkpoint(self)

        self.metrics: dict = {}  # of the current step
        self.at_end, self.tensorboard, self.wandb, self.stopping = ExitStack(), None, None, False
        if RANK == 0:
            self.open_logs(args)
        self.began = time.perf_counter() - self.state["elapsed"]
        say(f"At step {self.step}/{self.total_steps} in {self.folder}, on {device()}, {budget} tokens per micro-batch")

    def open_logs(self, args: Args) -> None:
        with staged(self.folder, args) as stage:
            (stage / "args.yaml").write_text(yaml.safe_dump(asdict(args) | {"resume": False}, sort_keys=False))
            for name in ("metrics.jsonl", "samples.jsonl"):  # keep the whole lines, up to the checkpoint's step
                path = self.folder / name
                records = map(parsed, path.read_bytes().splitlines() if self.step and path.exists() else [])
                kept = [record for record in records if isinstance(record, dict) and record["step"] <= self.step]
                (stage / name).write_text("".join(f"{json.dumps(record)}\n" for record in kept))
        if "tensorboard" in args.report_to:
            with explained("--report_to tensorboard needs the package"):
                from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(self.folder / "tensorboard", purge_step=self.step + 1)
            self.tensorboard = self.at_end.enter_context(writer)
        if "wandb" in args.report_to:
            if not (run_id := self.folder / "wandb_run_id").exists():
                run_id.write_text(uuid.uuid4().hex)
            options: dict = {"name": self.folder.name, "dir": self.folder, "config": asdict(args), "resume": "allow"}
            with explained("--report_to wandb needs the package, and `wandb login` or WANDB_MODE=offline"):
                import wandb

                run = wandb.init(project=os.getenv("WANDB_PROJECT", "plain-rlhf"), id=run_id.read_text(), **options)
            run.define_metric("*", step_metric="step")  # on its own axis, W&B drops the steps that a resume repeats
            self.wandb = self.at_end.enter_context(run)

    def steps(self) -> Iterator[int]:
        """The steps that remain, counted from 1, each at its learning rate."""
        signals = [signal.SIGTERM, signal.SIGINT]
        if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup must keep working
            signals.append(signal.SIGHUP)
        with self.at_end:
            if self.step:
                self.export()  # in case that was what failed
            elif not self.total_steps:
                self.log_metrics()  # of an evaluation without training
            with suppress(ValueError):  # only the main thread can take signals
                for number in signals:
                    self.at_end.callback(signal.signal, number, signal.signal(number, self.stop_soon))
            for _ in trange(self.step, self.total_steps, leave=False, disable=RANK > 0 or None):  # None: on a terminal
                self.step += 1
                for group in self.optimizer.param_groups:
                    group["lr"] = learning_rate(self.step, self.total_steps, self.args)
                yield self.step
        del self.model  # DDP can deadlock if it outlives its process group

    def stop_soon(self, *_: Any) -> None:
        self.stopping = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    def micro_batches(self, sizes: dict) -> Iterator[tuple]:
        parts = micro_batches(sizes, self.tokens_per_pass)
        for part in parts:
            self.model.require_backward_grad_sync = part is parts[-1]  # DDP exchanges gradients after the last one
            yield part

    def due(self, every: int) -> bool:
        return self.step == self.total_steps or (every > 0 and self.step % every == 0)

    def end_step(self) -> None:
        args = self.args
        self.log_metrics()
        self.state["snapshot"] = args.export_steps > 0 and self.step % args.export_steps == 0
        stopping = mean_over_processes(tensor(float(self.stopping))) > 0 and self.step < self.total_steps
        if stopping or (args.save_steps and self.due(args.save_steps)):
            save_checkpoint(self)
        self.export()
        if stopping:
            sys.exit(f"Stopped after step {self.step}: {how_to_resume(args)}" if RANK == 0 else 0)

    def export(self) -> None:
        args, base = self.args, self.args.model_name_or_path
        if args.use_peft and self.due(args.export_steps):  # the base is read again, to merge the adapter into it
            is_same = on_main(lambda: fingerprint(base, args)) == self.state["model_name_or_path"]
            require(is_same, f"--model_name_or_path {base} has changed during the run. Restore it, then --resume")
        if self.state.get("snapshot"):
            self.save_model(self.folder / f"step-{self.step}")
        if self.step == self.total_steps:
            files = self.save_model(self.folder)
            say(f"Saved to {self.folder}")
            if args.push_to_hub and RANK == 0:
                push(files, args)

    def append(self, name: str, records: list[dict]) -> None:
        if RANK == 0:
            with explained(f"cannot write {self.folder / name}"), open(self.folder / name, "a") as file:
                file.writelines(json.dumps({"step": self.step} | record) + "\n" for record in records)

    def log_metrics(self) -> None:
        elapsed = self.state["elapsed"] = time.perf_counter() - self.began
        metrics = {"elapsed": elapsed, "learning_rate": self.optimizer.param_groups[0]["lr"]} | self.metrics
        self.metrics, self.state["step"] = {}, self.step  # the last whole step
        self.append("metrics.jsonl", [metrics])
        if self.tensorboard:
            for name, value in metrics.items():
                self.tensorboard.add_scalar(name, value, self.step)
            self.tensorboard.flush()
        if self.wandb:
            self.wandb.log(metrics | {"step": self.step})

        shown = {name: f"{value:.4g}" for name, value in metrics.items() if re.match(SHOWN, name)}
        left = tqdm.format_interval(elapsed * (self.total_steps - self.step) / max(1, self.step))
        say(f"step {self.step}/{self.total_steps}, {left} left: {', '.join(map(' '.join, shown.items()))}")
        first = self.state.setdefault("first", shown)
        if self.step == self.total_steps > 0:
            say(f"Finished in {tqdm.format_interval(elapsed)}. At the start -> at the end:")
            for name, value in shown.items():
                say(f"  {name:<26}{first.get(name.replace('eval/', 'initial/'), 'not measured'):>12} -> {value}")

    def log_samples(self, samples: list[dict]) -> None:
        self.append("samples.jsonl", samples)
        for sample in samples[:4]:
            say("  " + " | ".join(x[-200:] if isinstance(x, str) else f"{name} {x:.4g}" for name, x in sample.items()))
        if self.tensorboard:
            self.tensorboard.add_text("samples", f"    {json.dumps(samples[:6])}", self.step)  # indented: not Markdown
        if self.wandb:
            import wandb

            self.wandb.log({"samples": wandb.Table([*samples[0]], [[*x.values()] for x in samples])}, commit=False)


# Messages, flags and start-up

CHECKPOINT = "checkpoint.safetensors"
SCRATCH = ".scratch"  # in --output_dir: for the tokens, and for files while they are written
DATA_NAMES = {"data": "--dataset_name", "split": "the validation split, --eval_dataset_name or the tokenizer"}
FREE_ON_RESUME = {"output_dir", "resume", "micro_batch_tokens", "fsdp", "gradient_checkpointing", "compile"}
FREE_ON_RESUME |= {"save_steps", "eval_steps", "export_steps", "report_to", "push_to_hub", "hub_model_id"}
FREE_ON_RESUME |= {"dataset_num_proc", "attn_implementation"}


def printable(text: str) -> str:
    """Control characters in the data must not act on the terminal, so they are escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(message: str) -> None:
    if RANK == 0:
        try:
            with tqdm.external_write_mode():
                print(printable(message), flush=True)
        except UnicodeEncodeError:
            say(ascii(message)[1:-1])
        except OSError:  # a closed pipe must not end the run
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {printable(message)}")


def require(condition: object, message: str) -> None:
    if not condition:
        fail(message)


@contextmanager
def explained(context: str) -> Iterator[None]:
    """Turn a library's complaint into one line. What looks like a bug keeps its traceback."""
    try:
        yield
    except (NameError, AttributeError, TypeError, LookupError, AssertionError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        fail(f"{context}: {type(error).__name__}: {' '.join(str(error).split()):.400}")


def how_to_resume(args: Args) -> str:
    return f'continue with --config "{args.output_dir}/args.yaml" --resume'


def read_config(args: Args) -> dict:
    """The values in --config. They keep their spelling: YAML would turn 007 into 7, and `no` into False."""
    if not args.config:
        return {}
    path, values = Path(args.config), {}
    with explained(f"cannot read --config {path}"):
        data = path.read_bytes()
        typed, spelt = yaml.safe_load(data) or {}, yaml.load(data, yaml.BaseLoader)
    require(isinstance(typed, dict), f"--config {path} must have lines of NAME: VALUE")
    for key, value in typed.items():
        name = str(key).lstrip("-").replace("-", "_")
        require(name in asdict(args), f"unknown key {key} in {path}: see --help, and docs/trl.md for TRL's flags")
        values[name] = value if value is None or isinstance(getattr(args, name), bool) else spelt[key]
    require(len(values) == len(getattr(yaml.compose(data), "value", [])), f"a key appears twice in {path}")
    if args.resume and path.name == "args.yaml" and {CHECKPOINT, "metrics.jsonl"} & set(os.listdir(path.parent)):
        values["output_dir"] = path.parent  # a run continues where it is now, even if it was copied or moved
    return values


def as_flags(values: dict) -> list:
    flags = []
    for name, value in values.items():
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list | tuple):
            flags += [f"--{name}", *map(str, value)]
        elif value is not None or getattr(Args, name) is None:
            flags.append(f"--{name}={value}")
    return flags


def parse(flags: list[str]) -> Args:
    """The command line over --config. Both pass through tyro, so `3e-6` is a number in YAML too."""
    read = partial(tyro.cli, Args, description=__doc__, use_underscores=True)
    return replace(read(args=as_flags(read_config(read(args=flags))) + flags), config=None)


def check_flags(args: Args) -> None:
    for name, value in asdict(args).items():
        if type(value) in (int, float):
            require(value > 0 or name not in POSITIVE, f"--{name} must be above 0, not {value}")
            require(math.isfinite(value) and (value >= 0 or "score" in name), f"--{name} cannot be {value}")
    require(args.model_name_or_path and args.dataset_name, "give --model_name_or_path and --dataset_name, or --config")
    require(all(re.fullmatch(".+=.+", pair) for pair in args.columns), "--columns takes pairs NEW=OLD")
    require(args.output_dir or not args.resume, "--resume needs --output_dir")
    if args.load_in_4bit or args.load_in_8bit:
        require(args.load_in_4bit != args.load_in_8bit, "give --load_in_4bit or --load_in_8bit, not both")
        require(args.use_peft and not args.fsdp, "quantised weights need --use_peft, and no --fsdp")
    require(not args.fsdp or WORLD > 1, "--fsdp needs several processes: start with torchrun --nproc-per-node N")


def take_folder(args: Args, at_exit: ExitStack) -> str:
    """Check and lock the output folder, and clear what a kill has left in it. The lock ends with the process."""
    folder = Path(args.output_dir)
    if not folder.exists():  # then a refused start leaves no folder behind
        at_exit.callback(lambda: shutil.rmtree(folder) if [*folder.glob("*")] == [folder / ".lock"] else None)
    if {path.name for path in folder.glob("*")} - {".lock", SCRATCH, "args.yaml.partial"}:
        require(args.resume, f"{folder} is not empty: add --resume to continue its run, or choose another --output_dir")
        require((folder / "args.yaml").exists(), f"{folder} holds no run to resume")
        if any(folder.glob("model*.safetensors")) and not (folder / CHECKPOINT).exists():
            fail(f"{folder} holds a finished model and no checkpoint: choose another --output_dir")
        saved = asdict(parse(["--config", f"{folder}/args.yaml"])).items()
        free = FREE_ON_RESUME | RUN_LENGTH if args.lr_scheduler_type == "constant" else FREE_ON_RESUME
        changed = [f"--{flag} (was {old})" for flag, old in saved if flag not in free and getattr(args, flag) != old]
        require(not changed, f"--resume would change {', '.join(changed)}. To keep them, {how_to_resume(args)}")
    if args.push_to_hub:
        hub_repository(args)  # a missing token shows now, not after training
    with explained(f"cannot write to {folder}, or another run is using it"):
        at_exit.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        at_exit.callback(shutil.rmtree, folder / SCRATCH, ignore_errors=True)
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        (folder / SCRATCH).mkdir()
    return args.output_dir


@contextmanager
def launch(args: Args) -> Iterator[Args]:
    """Resolve and check the flags, join the other processes, and take the output folder."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: a fresh CPU tensor takes far fewer page faults
    args = parse(as_flags({name: value for name, value in asdict(args).items() if value != getattr(Args, name)}))
    check_flags(args)
    if args.sanity_check:
        say("This is only a --sanity_check, also if resumed. Start the real run in another --output_dir")
        args.batch_size = min(args.batch_size, max(8, getattr(args, "num_mini_batches", 1)))
        args.eval_samples, args.report_to, args.push_to_hub = min(args.eval_samples, 8), (), False
    has_bf16 = device().type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    args.dtype = args.dtype or ("bfloat16" if has_bf16 else "float32")
    args.output_dir = args.output_dir or f"runs/{SCRIPT}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    if args.dtype == "bfloat16-pure" and 0 < args.learning_rate < 2e-5:
        say("warning: bf16 weights round away most updates at this --learning_rate: use --dtype bfloat16")
    transformers.logging.set_verbosity_error()
    if RANK > 0 or not os.isatty(2):
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
    if device().type == "cuda":
        torch.cuda.set_device(device())
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for each shape, and ours change all the time
        if args.dtype == "float32":  # SDPA has no fused kernel for grouped queries in fp32, so have the keys repeated
            transformers.integrations.sdpa_attention.use_gqa_in_sdpa = lambda *_: False
    if WORLD > 1:  # the timeout is long because the others wait while the first process prepares the data
        dist.init_process_group("nccl" if device().type == "cuda" else "gloo", timeout=timedelta(hours=2))
    with ExitStack() as at_exit:
        args.output_dir = on_main(lambda: take_folder(args, at_exit))
        try:
            yield args
        except torch.OutOfMemoryError:
            fail("out of GPU memory: lower --micro_batch_tokens, or try --gradient_checkpointing, --use_peft or --fsdp")
    if WORLD > 1:
        dist.destroy_process_group()


def cli() -> None:
    torch.set_flush_denormal(True)  # sharp attention gives gradients below 1e-38, on which Intel CPUs are slow
    main(parse(sys.argv[1:]))


if __name__ == "__main__":
    cli()
