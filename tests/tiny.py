"""Tiny tokenizers, models and data, and ways to run a script on them."""

import contextlib
import importlib.util
import io
import json
import multiprocessing
import os
import re
import runpy
import socket
import sys
import tempfile
import threading
from functools import cache
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook
from tqdm import tqdm

import dpo
import grpo
import ppo
import reward_model
import rlhf_run
import sft
from rlhf_run.run.steps import Run

ROOT = Path(__file__).parents[1]
HOOKS = Path(__file__).with_name("hooks.py")
PLAIN = {"sft": sft, "reward_model": reward_model, "ppo": ppo, "dpo": dpo, "grpo": grpo}  # as `python` runs them
SCRIPTS = {name: rlhf_run.load(name) for name in PLAIN}  # as `rlhf-run` does
RL, PAIRS = ("ppo", "grpo"), ("reward_model", "dpo")
CHATML = (  # no generation markers, and a newline after each terminator, as in SmolLM2
    "{% for m in messages %}<s>{{ m.role }}{{ ' ' + m.name if 'name' in m else '' }}\n{{ m.content }}<end>\n"
    "{% endfor %}{{ '<s>assistant\n' if add_generation_prompt else '' }}"
)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
MODERN = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 32},
    "gptj": {"rotary_dim": 4},
    "llama": MODERN,
    "qwen2": MODERN,
    "qwen3": MODERN,
    "gemma2": MODERN | {"final_logit_softcapping": 1.5, "sliding_window": 6, "query_pre_attn_scalar": 8},
    "granite": MODERN | {"logits_scaling": 0.5},
    "gemma4_text": MODERN | {"sliding_window": 4, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 4},
    "bloom": {},
    "mamba": {"state_size": 4},
    "bert": {"intermediate_size": 32},
    "roberta": {"intermediate_size": 32},
}
TEXTS = ["a", "hello there", "b c d e a b c d e", "why?", "the quick brown fox jumps", "ab", "no, never", "e d"]
ROWS = {
    "sft": [{"prompt": text, "completion": " yes" * (1 + i % 3)} for i, text in enumerate(TEXTS)],
    "reward_model": [{"prompt": x, "chosen": " good" * (1 + i % 3), "rejected": " bad"} for i, x in enumerate(TEXTS)],
    "ppo": [{"prompt": text} for text in TEXTS],
}
ROWS |= {"dpo": ROWS["reward_model"], "grpo": ROWS["ppo"]}


def new_folder():
    return Path(tempfile.mkdtemp(dir=os.environ["HF_HOME"]))


@cache
def tokenizer(kind="bytes"):
    """`words` has six tokens. The others have one per byte, and merges for `hello`."""
    if kind == "words":
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(["<eos>", *"abcde"])}, "e"))
        core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    merges = [("h", "e"), ("he", "l"), ("l", "o"), ("hel", "lo")]
    words = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=kind == "encoder") + [*map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<eos>", "<s>", "<end>"])
    if frame := {"bos": "<s> $A", "encoder": "<s> $A <eos>"}.get(kind):
        special = [(token, core.token_to_id(token)) for token in ("<s>", "<eos>")]
        core.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=special)
    options = {
        "bytes": {},
        "pad_is_eos": {"pad_token": "<eos>", "padding_side": "right"},
        "chat": {"pad_token": "<eos>", "chat_template": CHATML},
        "pad_ends_turns": {"pad_token": "<end>", "chat_template": CHATML},
        "bos": {"bos_token": "<s>", "chat_template": CHATML},
        "encoder": {"bos_token": "<s>", "pad_token": words[1]},
    }[kind]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", **options)


@cache
def model(family="gpt2", kind="bytes", labels=0, seed=0, **changes):
    """The folder of a random model: a classifier if it has `labels`, else a language model."""
    words, folder = tokenizer(kind), new_folder()
    settings = SIZES | FAMILIES[family] | {"vocab_size": len(words), "initializer_range": 0.2}
    settings |= {"eos_token_id": words.eos_token_id, "bos_token_id": None, "pad_token_id": words.pad_token_id}
    config = transformers.AutoConfig.for_model(family, **settings | changes, num_labels=labels or 2)
    auto = transformers.AutoModelForMaskedLM if "bert" in family else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    built = (transformers.AutoModelForSequenceClassification if labels else auto).from_config(config)
    if getattr(built.get_output_embeddings(), "bias", None) is not None:
        torch.nn.init.normal_(built.get_output_embeddings().bias)
    built.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def load(folder, classifier=False, **options):
    auto = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, **options).eval()


def response_logprobs(lm, prompt, response, temperature):
    """From plain transformers, for one episode alone."""
    logits = lm(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(response)), response]


def write_rows(rows, path=None):
    path = path or new_folder() / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def flags(script, rows=None, **changes):
    """Flags for two quick steps."""
    common = {"model_name_or_path": model(), "batch_size": 4, "learning_rate": 1e-3, "eval_samples": 0}
    common |= {"dataset_name": write_rows(rows or ROWS[script]), "output_dir": str(new_folder() / "out")}
    own = {"total_episodes": 8, "response_length": 6, "num_ppo_epochs": 2, "reward_fn": f"{HOOKS}:letters"}
    groups = {"group_size": 2} if script == "grpo" else {}
    return common | {"dtype": "float32"} | (own if script in RL else {}) | groups | changes


def length(script, steps, batch_size=4):
    return {"total_episodes": steps * batch_size} if script in RL else {"max_steps": steps}


def result(folder):
    folder, weights = Path(folder), Path(folder, "model.safetensors")
    return SimpleNamespace(
        folder=folder,
        metrics=read_rows(folder / "metrics.jsonl"),
        samples=read_rows(folder / "samples.jsonl") if (folder / "samples.jsonl").exists() else [],
        weights=safetensors.torch.load(weights.read_bytes()) if weights.exists() else None,
    )


def run(script, rows=None, module=None, **changes):
    module, values = module or SCRIPTS[script], flags(script, rows, **changes)
    module.main(module.Args(**values))
    return result(values["output_dir"])


def as_scripts(is_plain=True):
    """A context in which `run` takes the scripts themselves, and not the runner."""
    return mock.patch.dict(SCRIPTS, PLAIN if is_plain else {})


def imported(path):
    """An edited copy of a script, as `python` runs it."""
    spec = importlib.util.spec_from_file_location(f"copy_{len(sys.modules)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def printed(script, rows=None, **changes):
    """What one step prints."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        run(script, rows, **length(script, 1) | {"save_steps": 0} | changes)
    return out.getvalue()


def start_up(script, rows=None, **changes):
    """Stops before training. Gives the `rows` and `held_out` rows, and the `text` and `numbers` printed until then."""
    module, found, values = SCRIPTS[script], SimpleNamespace(), flags(script, rows, **changes)

    def instead_of_steps(run, *_):
        found.rows, found.held_out = run.data.rows, run.data.held_out
        return []

    any_share = mock.patch.object(rlhf_run.data.rows, "lost", return_value=0)  # of the rows may be dropped
    with mock.patch.object(Run, "steps", instead_of_steps), any_share, contextlib.redirect_stdout(io.StringIO()) as out:
        module.main(module.Args(**values))
    found.text, found.numbers = out.getvalue(), numbers(out.getvalue())
    return found


def numbers(text):
    """The whole numbers that stand alone in a text, and so are no part of a path, a time or a decimal."""
    return {int(x) for x in re.findall(r"(?<![^\s(\[])\d+(?=[.,;:)\]]*(?:\s|$))", text)}


@cache
def saved_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def first_row(script, rows=None, **changes):
    """The first row's tokens as text, with ⟦brackets⟧ around what is trained, or around a pair's two responses."""
    row = start_up(script, rows, **changes).rows[0]
    decode = saved_tokenizer(changes.get("tokenizer_name") or changes.get("model_name_or_path") or model()).decode
    if script in RL:
        return decode(list(row.ids))
    if script in PAIRS:
        prompt = decode(list(row.texts[0].ids[: row.texts[0].start]))
        return prompt + " over ".join(f"⟦{decode(list(text.ids[text.start :]))}⟧" for text in row.texts)
    text = ""
    for is_trained, stretch in groupby(zip(row.ids, row.trained), key=lambda pair: pair[1]):
        words = decode([token for token, _ in stretch])
        text += f"⟦{words}⟧" if is_trained else words
    return text


@contextlib.contextmanager
def refused(*names):
    """The run ends with one line that has each of these flags, files, columns and numbers, in any words."""
    with pytest.raises((Exception, SystemExit)) as refusal:
        yield refusal
    if refusal.typename not in ("InputError", "NeedsRunner", "Stopped"):  # each copy of a script has classes of its own
        raise refusal.value
    message = str(refusal.value)
    assert message and "\n" not in message, message
    for name in names:
        assert name in numbers(message) if isinstance(name, int) else str(name) in message, (name, message)


def argv(values):
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


@contextlib.contextmanager
def watching(modules, monkeypatch):
    """Looks inside a script: at its `Run` and the result of `roll_out`."""
    seen = SimpleNamespace(data=[], runs=[], rollouts=[], weights=[], grads=[])

    def watch_steps(kind, steps):
        def watched(run, *args):
            seen.runs.append(run)
            seen.data.append(getattr(run, "data", run))  # a script's own Run has `rows` and `held_out` itself
            return steps(run, *args)

        monkeypatch.setattr(kind, "steps", watched)

    def watch_roll_out(method, roll_out):
        def watched(*args, **options):
            seen.rollouts.append(roll_out(*args, **options))
            return seen.rollouts[-1]

        monkeypatch.setattr(method, "roll_out", watched)

    def before_step(*_):
        models = seen.runs[-1].models
        trained = models.policy if hasattr(models, "policy") else models.reward_model
        weights = {name: p for name, p in trained.named_parameters() if p.requires_grad}
        seen.weights.append({name: p.detach().cpu().clone() for name, p in weights.items()})
        seen.grads.append({name: p.grad.cpu().clone() for name, p in weights.items()})

    for kind in {getattr(module, "Run", Run) for module in modules}:
        watch_steps(kind, kind.steps)
    for method in (getattr(module, "module", module) for module in modules):
        if hasattr(method, "roll_out"):
            watch_roll_out(method, method.roll_out)
    with register_optimizer_step_pre_hook(before_step):
        yield seen


def assert_same_run(a, b):
    assert a.weights.keys() == b.weights.keys() and all(a.weights[name].equal(b.weights[name]) for name in a.weights)
    assert repeatable(a.metrics) == repeatable(b.metrics) and a.samples == b.samples


def repeatable(metrics):
    return [{k: x for k, x in row.items() if k != "elapsed" and not k.startswith("time/")} for row in metrics]


def as_program(script, words, environment, prepare, plain):
    os.environ |= environment
    tqdm.set_lock(threading.RLock())  # forks share the server's lock, and one that is killed could hold it for ever
    for name in [name for name in sys.modules if name.startswith("rlhf_run")]:
        del sys.modules[name]  # it reads torchrun's variables when it is imported
    path = str(ROOT / f"{script}.py")
    sys.argv = [path, *words] if plain else ["rlhf-run", path, *words]
    if prepare:
        prepare()
    runpy.run_path(path, run_name="__main__") if plain else runpy.run_module("rlhf_run", run_name="__main__")


def start(script, values, processes=1, prepare=None, plain=False):
    """Start the runner on the script, or the `plain` script, with torchrun's variables. Forking saves the imports."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")  # CUDA cannot fork
    context.set_forkserver_preload(["preloaded"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(processes)}
    words = argv(values)
    children = [
        context.Process(
            target=as_program, args=(script, words, shared | {"RANK": str(rank)}, prepare, plain), daemon=True
        )
        for rank in range(processes)
    ]
    for child in children:
        child.start()
    return children


def exit_codes(children):
    for child in children:
        child.join(180)
        child.kill()
    return [child.exitcode for child in children]
