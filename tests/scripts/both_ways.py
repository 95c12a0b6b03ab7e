"""Small inputs, and ways to give one command to a script and to the runner."""

import contextlib
import itertools
import signal
import sys
from functools import cache
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

import tiny

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}\n{{ m.content }}<end>\n{% endfor %}"
    "{{ '<s>a\n' if add_generation_prompt }}"
)
PROMPTS = ["".join(letters) for size in (2, 3, 4) for letters in itertools.product("abc", repeat=size)]
LINE = "# ==== The method ends here."


def small_tokenizer(kind):
    """With only twelve tokens, a random model often stops, and often samples a control token."""
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate([*"abcsu \n", "ab"])}, [("a", "b")], unk_token="s")
    )
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(["<eos>", "<s>", "<end>", "<pad>"])
    options = {"eos_token": "<eos>", "pad_token": "<pad>", "chat_template": TEMPLATE}
    if kind == "small_with_bos":
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 9)])
        options["bos_token"] = "<s>"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options)


def model(family="gpt2", bos=False, **changes):
    with mock.patch.object(tiny, "tokenizer", small_tokenizer):
        return tiny.model(family, "small_with_bos" if bos else "small", **changes)


def turns(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def rows(script, form="text"):
    """Some responses open with a `b`, which merges with the end of their prompt."""
    found = []
    for i, prompt in enumerate(PROMPTS * 2):
        good, bad = ["b a", " ab", " a c a"][i % 3], " c" * (1 + i % 4)
        if form == "chat":
            prompt = turns(prompt, "c", "b") if i % 5 == 0 else turns(prompt)
            good, bad = (turns("", text.strip())[1:] for text in (good, bad))
        if script == "sft":
            found.append({"messages": prompt + good} if form == "chat" else {"prompt": prompt, "completion": good})
        elif script in tiny.PAIRS:
            found.append({"prompt": prompt, "chosen": good, "rejected": bad})
        else:
            found.append({"prompt": prompt, "bonus": i % 3})
    return found


def defaults(script, data=None, **changes):
    """Only the model, the data, the reward, the length and the learning rate."""
    values = {"model_name_or_path": model(), "dataset_name": tiny.write_rows(data or rows(script))}
    if script in tiny.RL:
        values |= {"reward_fn": f"{tiny.HOOKS}:a_then_b", "total_episodes": 512, "response_length": 4}
    return values | {"learning_rate": 1e-3} | changes


def run(module, values):
    folder = tiny.new_folder() / "out"
    module.main(module.parse(tiny.argv(values | {"output_dir": folder})))
    return tiny.result(folder)


@cache
def reward_model(family="gpt2", bos=False, form="text"):
    values = defaults("reward_model", rows("reward_model", form), model_name_or_path=model(family, bos))
    return str(run(tiny.PLAIN["reward_model"], values | {"normalize_std": True}).folder)


def normalisation(out):
    config = transformers.AutoConfig.from_pretrained(out.folder)
    return [getattr(config, name, 0) for name in ("score_mean", "score_std")]


def assert_same_result(own, runners):
    """The runner logs more, but all that the script logs is there too."""
    torch.testing.assert_close(own.weights, runners.weights, atol=2e-5, rtol=0)
    assert normalisation(own) == pytest.approx(normalisation(runners), abs=1e-4)
    for logged, other in zip(tiny.repeatable(own.metrics), runners.metrics, strict=True):
        assert logged == pytest.approx({name: other.get(name) for name in logged}, rel=1e-3, abs=1e-4)


def assert_agree(script, values):
    own, runners = run(tiny.PLAIN[script], values), run(tiny.SCRIPTS[script], values)
    assert_same_result(own, runners)
    assert own.metrics[-1]["train/grad_norm"] > 1e-3
    return own, runners


@contextlib.contextmanager
def command_line(words):
    """A script's `cli` reads sys.argv, and sets a handler for SIGTERM."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with mock.patch.object(sys, "argv", list(words)):
            yield
    finally:
        signal.signal(signal.SIGTERM, handler)


def exit_of(script, values):
    """What `python SCRIPT.py` gives to sys.exit."""
    with command_line([str(tiny.ROOT / f"{script}.py"), *tiny.argv(values)]), pytest.raises(SystemExit) as stop:
        tiny.PLAIN[script].cli()
    return stop.value.code


def source(script):
    return (tiny.ROOT / f"{script}.py").read_text(encoding="utf-8")


def copy(text, *changes):
    """A file with this text, in which each of the changes is replaced by the one that follows it."""
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (path := tiny.new_folder() / "mine.py").write_text(text, encoding="utf-8", newline="")
    return path
