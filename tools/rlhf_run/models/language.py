"""A causal language model, and its log-probs."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn

from rlhf_kernels import token_logprobs

from ..data.tokenizer import Tokenizer
from ..devices import autocast, tensor
from ..flags import Args
from ..messages import require
from ..pretrained import is_encoder, load_config, require_embeddings
from .loading import Loaded, add_lora, load_model
from .saving import save_model


class LanguageModel(nn.Module):
    """A transformers model, `lm`, and what we know about its output head."""

    def __init__(self, lm: Any, args: Args) -> None:
        super().__init__()
        self.lm, self.args = lm, args
        self.softcap = getattr(lm.config.get_text_config(), "final_logit_softcapping", None)  # Gemma 2 bounds logits
        self.is_fused = lm.base_model is not lm and has_plain_head(lm, self.softcap)

    def predict(self, inputs: dict, places: list[int], targets: list[int], temperature: float) -> tuple[Tensor, ...]:
        """At N `places` of the flattened inputs: the next token's log-prob and entropy, (N,), and the state, (N, D)."""
        with autocast(self.args):
            if self.is_fused:  # the same numbers as below, without ever storing the (N, V) logits
                hidden = self.lm.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)[tensor(places)]
                head = self.lm.get_output_embeddings()
                options: dict = {"temperature": temperature, "softcap": self.softcap, "differentiable_entropy": True}
                logprobs, entropy = token_logprobs(hidden, head.weight, tensor(targets), head.bias, **options)
                return logprobs, entropy, hidden
            outputs = self.lm(**inputs, use_cache=False, output_hidden_states=True)
        logits, hidden = (x.flatten(0, 1)[tensor(places)] for x in (outputs.logits, outputs.hidden_states[-1]))
        distribution = torch.distributions.Categorical(logits=logits.float() / temperature, validate_args=False)
        return distribution.log_prob(tensor(targets)), distribution.entropy(), hidden

    def write(self, prompt: Tensor, length: int) -> list[int]:
        """A greedy response, for an evaluation to show."""
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "max_new_tokens": length}
        return self.lm.generate(prompt, attention_mask=torch.ones_like(prompt), **greedy)[0].tolist()


@torch.no_grad()
def has_plain_head(lm: Any, softcap: float | None) -> bool:
    """Whether the logits are a linear head and perhaps a soft cap, which is all that the kernel computes."""
    head, attention = lm.get_output_embeddings(), lm.config._attn_implementation
    ids = torch.tensor([[1, 2, 3, 0]], device=lm.device)
    lm.set_attn_implementation("eager")  # flash attention runs neither in fp32 nor on a CPU
    logits, own = head(lm.base_model(ids).last_hidden_state), lm(ids).logits
    lm.set_attn_implementation(attention)
    logits = torch.tanh(logits / softcap) * softcap if softcap else logits
    return type(head) is nn.Linear and torch.allclose(logits.float(), own.float(), rtol=1e-4, atol=1e-5)


class StopSettings(transformers.GenerationConfig):
    def validate(self, *_: Any, **__: Any) -> None:
        """Published settings may fail this check, as with a temperature but no do_sample. They must still be saved."""


def load_lm(path: str, tokenizer: Tokenizer, args: Args, frozen: bool) -> Loaded:
    """A causal language model, which stops at EOS and at the end of a turn."""
    config = load_config(path, args)
    require(not is_encoder(config), f"{path} is a {config.model_type}: decoder-only models only")
    require(tokenizer.hf.eos_token, "the tokenizer has no EOS token: choose another with --tokenizer_name")
    has_no_text_class = config.model_type in ("mistral3", "qwen3_vl")  # given only text, these are causal models too
    auto = transformers.AutoModelForImageTextToText if has_no_text_class else transformers.AutoModelForCausalLM
    loaded = load_model(auto, path, args, frozen)
    is_classifier = any("Classification" in name for name in config.architectures or [])
    missing = min(loaded.fresh, default="output head")
    require(not loaded.fresh and not is_classifier, f"{path} has no trained {missing}: give a causal language model")
    stops = tokenizer.hf.convert_tokens_to_ids([tokenizer.hf.eos_token, tokenizer.end_of_turn])
    require_embeddings([*stops, tokenizer.hf.vocab_size - 1], config)
    settings = loaded.model.generation_config = StopSettings(**loaded.model.generation_config.to_diff_dict())
    settings.eos_token_id = sorted({*stops, *np.ravel(settings.eos_token_id or []).tolist()})
    settings.pad_token_id = stops[0] if tokenizer.hf.pad_token_id is None else tokenizer.hf.pad_token_id
    with suppress(StrictDataclassError):  # config.json names the same stops, unless its family allows no list
        loaded.model.config.get_text_config().eos_token_id = np.squeeze(settings.eos_token_id).tolist()
    return loaded


def load_trained_lm(args: Args) -> tuple[Tokenizer, Loaded, Callable]:
    """The tokenizer, the language model that is to be trained, and a function that saves both."""
    tokenizer = Tokenizer(args.tokenizer_name or args.model_name_or_path, args)
    load = partial(load_lm, args.model_name_or_path, tokenizer, args)
    loaded = add_lora(load(frozen=args.use_peft), args)
    return tokenizer, loaded, partial(save_model, loaded, load, tokenizer, args)


def stop_tokens(lm: Any, tokenizer: Tokenizer) -> list[str]:
    return [token for token in tokenizer.hf.convert_ids_to_tokens(lm.generation_config.eos_token_id) if token]
