"""Models that say what a test needs, and ways to see what a script gives to its models."""

import contextlib
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import tiny
from rlhf_run.models import shared_prompts

LINEAR = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
MORE_FAMILIES = {
    "mistral": tiny.MODERN | {"sliding_window": None},
    "gemma": tiny.MODERN,
    "olmo2": tiny.MODERN,
    "smollm3": tiny.MODERN | {"no_rope_layer_interval": 2},
    "gemma3_text": tiny.MODERN | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": tiny.MODERN | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": tiny.MODERN | {"layer_types": ["conv", "full_attention"]},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16, "init_std": 0.2},
}


def each(*scripts):
    return pytest.mark.parametrize("script", scripts)


def model(family, *args, **changes):
    with mock.patch.dict(tiny.FAMILIES, MORE_FAMILIES):
        return tiny.model(family, *args, **changes)


def saved(built, words):
    folder = tiny.new_folder()
    built.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def with_logits(*logits):
    """A model that always gives these logits to <eos>, a, b and so on, and rules the other words out."""
    lm = tiny.load(tiny.model("gptj", "words")).requires_grad_(False)
    lm.lm_head.weight.zero_()
    lm.lm_head.bias.fill_(-50)[: len(logits)] = torch.tensor(logits)
    return saved(lm, tiny.tokenizer("words"))


def chant(words, tokens):
    """A model that answers each of the tokens with the next, in a circle, and any other with the first."""
    size, ids = len(words), words.convert_tokens_to_ids(tokens)
    shape = {"hidden_size": 272, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=size, eos_token_id=words.eos_token_id, **shape)
    lm = transformers.LlamaForCausalLM(config).requires_grad_(False)
    follows = torch.full([size], ids[0]).index_put((torch.tensor(ids),), torch.tensor(ids[1:] + ids[:1]))
    for weight in lm.model.layers.parameters():
        weight.zero_()
    lm.model.embed_tokens.weight.copy_(torch.eye(size, 272))
    lm.lm_head.weight.zero_()[follows, range(size)] = 5
    return saved(lm, words)


def with_generation_config(folder, **settings):
    copy = shutil.copytree(folder, tiny.new_folder() / "model")
    transformers.GenerationConfig(**settings).save_pretrained(copy)
    return str(copy)


def function(source):
    """--reward_fn for the `f` of this source."""
    path = tiny.new_folder() / "reward.py"
    path.write_text(source)
    return f"{path}:f"


def evaluated(script, rows, **flags):
    """A run that only evaluates, on all of the rows."""
    only = tiny.length(script, 0) | {"dataset_eval_split": "train", "eval_samples": len(rows)}
    return tiny.run(script, rows, **only | flags)


def episodes(rollout):
    """Each prompt's and response's token ids."""
    return [(list(text.ids[: text.start]), list(text.ids[text.start :])) for text in rollout.texts]


def logit(folder, ids, label=0):
    return tiny.load(folder, classifier=True)(torch.tensor([ids])).logits[0, label].item()


def mean(values):
    values = list(values)
    return sum(values) / len(values)


@contextlib.contextmanager
def passes():
    """Each pass through a model's body, but for the probes of its head and its cache at start-up."""
    found = []

    def note(body, args, options, _):
        if isinstance(body, transformers.PreTrainedModel) and body.base_model is body:
            ids, mask = (args[0] if args else options["input_ids"]).cpu(), options.get("attention_mask")
            kinds = {"trains": torch.is_grad_enabled(), "samples": bool(options.get("use_cache"))}
            if ids.tolist() != [[1, 2, 3, 0]]:
                found.append(SimpleNamespace(ids=ids, shares=mask is not None and mask.ndim == 4, **kinds))

    hook = torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True)
    with hook:
        yield found
    torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(hook.id, None)  # removing the hook leaves this


@contextlib.contextmanager
def on_path(script, path):
    """Run the `script` itself, or the runner with `shared` prompts or without, and check which way training went."""
    families = shared_prompts.MASKABLE if path == "shared" else set()
    with mock.patch.object(shared_prompts, "MASKABLE", families), tiny.as_scripts(path == "script"), passes() as found:
        yield
    assert max(x.shares for x in found if x.trains) == (path == "shared")
