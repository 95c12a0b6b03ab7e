"""Sample responses with a KV cache, in as few rounds as memory allows."""

from __future__ import annotations

import inspect
import math
import re
from collections import Counter, UserList
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.distributed import fsdp

from rlhf_kernels import output_head

from ..data.tokenizer import MARK, Text, Tokenizer, tokenize
from ..devices import DEVICE, WORLD, inference, pad, tensor, trainable
from ..flags import Args
from ..messages import progress, require, say
from ..run.batches import infer, micro_batches
from ..run.processes import on_main
from .language import LanguageModel

SPARE = 64  # tokens for which the cache makes room at a time
PIECE = 8192  # tokens of the prompts that one pass reads


class Episode(NamedTuple):
    ids: list[int]  # the prompt's tokens
    limit: int  # the most tokens in its response
    uniforms: list[float]  # a random number in (0, 1] for each of them
    temperature: float | None = None  # to sample at, if not the policy's own


class Sampler(LanguageModel):
    """A language model that can also be sampled from."""

    most_rows = math.inf  # in a round, once memory has run out

    def __call__(self, texts: Sequence, *inputs: Any, **options: Any) -> Any:
        """FSDP looks for tensors in every list that a model is given, token by token. It leaves a UserList alone."""
        return super().__call__(UserList(texts), *inputs, **options)

    def sample(self, episodes: Sequence[Episode], stop_ids: Tensor) -> list[Tensor]:
        """One round. If memory runs out it is halved, which changes only rounding."""
        results: list[list[Tensor]] = []
        while episodes:
            count = int(min(len(episodes), self.most_rows))
            try:
                results.append(sample_round(self, episodes[:count], stop_ids))
                episodes = episodes[count:]
            except torch.OutOfMemoryError:
                if count == 1:
                    raise
                self.most_rows = math.ceil(count / 2)
                say(f"Sampling ran out of memory, so a round now holds {self.most_rows} responses")
        return [torch.cat(x) for x in zip(*results)]

    def cache_sizes(self, prompt: list[int]) -> list[tuple[int, float]]:
        """What a response needs in sampling, measured on a real cache: bytes a token, each for at most so many."""
        decoder = Decoder(self, [prompt])
        sizes: list[tuple[int, float]] = [(5 * decoder.next_logits().nbytes, 1)]  # drawing a token makes copies
        for layer in decoder.cache.layers:
            for name, value in vars(layer).items():
                for x in value.values() if isinstance(value, dict) else [value]:
                    if isinstance(x, Tensor) and name in ("keys", "values") and x.numel():
                        sizes.append((x.nbytes // x.shape[2], getattr(layer, "sliding_window", math.inf)))
                    elif isinstance(x, Tensor):  # a recurrent state, which does not grow
                        sizes.append((x.nbytes, 1))
        return sizes


def sample_round(policy: Sampler, episodes: Sequence[Episode], stop_ids: Tensor) -> list[Tensor]:
    """Draw y ~ pi(.|x) for each episode. Gives the tokens, their log-probs and the mask."""
    uniforms = pad([x.uniforms for x in episodes])  # (B, T), like the next three
    tokens = torch.zeros_like(uniforms, dtype=torch.long)
    mask = torch.zeros_like(tokens)
    logprobs = torch.zeros_like(uniforms)
    limits = tensor([x.limit for x in episodes])  # (B,)
    going = limits > 0  # which responses have not ended
    temperature = episodes[0].temperature
    decoder = Decoder(policy, [x.ids for x in episodes])
    for t in progress(range(uniforms.shape[1]), "Sampling"):
        rows = decoder.rows  # the episodes that are still in the KV cache
        logits = decoder.next_logits()  # (rows, V)
        distribution = (logits / policy.args.temperature).log_softmax(1)
        if temperature is None:
            token = draw(distribution, uniforms[rows, t, None])
        elif temperature > 0:  # an evaluation's own. The log-probs are still the policy's
            token = draw((logits / temperature).log_softmax(1), uniforms[rows, t, None])
        else:
            token = logits.argmax(1, keepdim=True)
        decoder.append(token)
        tokens[rows, t] = token[:, 0]
        logprobs[rows, t] = distribution.gather(1, token)[:, 0]
        mask[:, t] = going
        going = going & (t + 1 < limits) & ~torch.isin(tokens[:, t], stop_ids)
        if t % 4 == 3 and not decoder.keep(going):  # only now and then, since looking at `going` stalls a GPU
            break
    return [tokens, torch.where(mask == 1, logprobs, 0), mask]


def draw(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    """Like torch.multinomial, but from given random numbers. (B, V), (B, 1) -> (B, 1)"""
    cdf = logprobs.exp().cumsum_(1)
    return torch.searchsorted(cdf, uniforms * cdf[:, -1:]).clamp(max=cdf.shape[1] - 1)


class KVCache(transformers.DynamicCache):
    """transformers copies all keys and values to add a token's. Here they are views of stores that have room."""

    is_compileable = False  # if it is true, transformers does not wait for the device to see if a mask hides anything

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.stores: dict[int, tuple[list[Tensor], int]] = {}  # for each layer, with the number of tokens in them

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys = keys.to(values.dtype)  # under autocast rotated keys are fp32, and would be cast again for each token
        layer, plain = self.layers[layer_idx], transformers.cache_utils
        is_usual = type(layer).update in (plain.DynamicLayer.update, plain.DynamicSlidingWindowLayer.update)
        if not is_usual or not layer.is_initialized:
            return super().update(keys, values, layer_idx, *args, **kwargs)
        old, new = layer.keys.shape[2], keys.shape[2]
        stores, used = self.stores.get(layer_idx, ([], 0))
        if not stores or used + new > stores[0].shape[2]:
            stores, used = [nn.functional.pad(x, (0, 0, 0, new + SPARE)) for x in (layer.keys, layer.values)], old
        for store, x in zip(stores, (keys, values)):
            store[:, :, used : used + new] = x
        self.stores[layer_idx] = stores, used + new
        layer.keys, layer.values = keys, values = [store[:, :, used - old : used + new] for store in stores]
        if layer.is_sliding:
            layer.cumulative_length += new
            layer.keys, layer.values = (x[:, :, 1 - layer.sliding_window :] for x in (keys, values))
        return keys, values

    def reorder_cache(self, rows: Tensor) -> None:
        self.stores.clear()
        super().reorder_cache(rows)


def has_adaptive_rope(lm: Any) -> bool:
    """Whether a pass's length chooses the frequencies of its rotary positions, as in Phi-3."""
    return bool(re.search("longrope|dynamic", str(getattr(lm.config.get_text_config(), "rope_parameters", ""))))


class Decoder:
    """A model that reads each distinct prompt once, and then a token at a time. Finished rows leave its cache."""

    def __init__(self, policy: Sampler, prompts: list[list[int]]) -> None:
        distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        lm, head = policy.lm, policy.lm.get_output_embeddings()
        self.model = lm.base_model if policy.is_fused else partial(lm, logits_to_keep=1)
        self.head = output_head(head.weight, head.bias, policy.softcap) if policy.is_fused else None  # as in `predict`
        self.cache = KVCache(lm.config)
        self.keyword = "cache" if "cache" in inspect.signature(lm.forward).parameters else "past_key_values"
        self.rows = tensor(range(len(prompts)))
        self.ids = pad([prompt[::-1] for prompt in distinct]).flip(1)  # padded on the left
        self.mask = pad([[1] * len(prompt) for prompt in distinct]).flip(1)
        self.is_padded = self.cache.is_compileable = len({len(prompt) for prompt in distinct}) > 1
        self.copies = tensor([distinct[tuple(x)] for x in prompts]) if len(distinct) < len(prompts) else None
        is_recurrent = any(hasattr(layer, "conv_states") for layer in self.cache.layers)
        can_go_on = not is_recurrent or lm.config.model_type.startswith(("qwen3", "lfm2"))  # Jamba would start anew
        self.columns = max(1, PIECE // len(distinct)) if can_go_on and not has_adaptive_rope(lm) else self.ids.shape[1]

    def next_logits(self) -> Tensor:
        """In fp32, (rows, V). Long prompts are read a few columns at a time, so that they do not set the peak."""
        end = self.mask.shape[1] - self.ids.shape[1]
        for ids in self.ids.split(self.columns, 1):
            end += ids.shape[1]
            mask = self.mask[:, :end]
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]  # the padding takes none
            inputs = {"attention_mask": mask if self.is_padded else None, self.keyword: self.cache}
            outputs = self.model(ids, position_ids=positions, **inputs, use_cache=True)
        logits = self.head(outputs.last_hidden_state[:, -1]) if self.head else outputs.logits[:, -1].float()
        if self.copies is not None:  # from here on, each response has a row of its own
            self.cache.reorder_cache(self.copies)
            logits, self.mask, self.copies = logits[self.copies], self.mask[self.copies], None
        return logits

    def append(self, token: Tensor) -> None:
        self.ids, self.mask = token, nn.functional.pad(self.mask, (0, 1), value=1)

    def keep(self, going: Tensor) -> int:
        """Say how many rows are left. Dropping the others copies the cache, so it waits until they are an eighth."""
        kept = going[self.rows].nonzero()[:, 0]
        if 0 < len(kept) <= len(self.rows) * 7 / 8:
            self.rows, self.ids, self.mask = self.rows[kept], self.ids[kept], self.mask[kept]
            self.cache.reorder_cache(kept)
        return len(kept)


class Rounds:
    """How many responses are sampled at once. It is planned before a checkpoint is read, so a resume plans alike."""

    def __init__(self, policy: Sampler, args: Args) -> None:
        self.room = on_main(free_for_sampling, policy, args)
        with inference(args):
            self.sizes = Counter(policy.cache_sizes([1, 2, 3, 0]))  # before torch 2.13, FSDP needs an argument

    def bytes_for(self, tokens: int) -> int:
        return int(sum(count * size * min(tokens + SPARE, most) for (size, most), count in self.sizes.items()))


def free_for_sampling(policy: Sampler, args: Args) -> int:
    """The bytes that a card has left once Adam's state exists. There are no gradients between steps."""
    if DEVICE.type != "cuda":
        return 2**31
    adam = 2 * sum(p.nbytes for p in trainable(policy).values()) / (WORLD if args.fsdp else 1)
    if args.fsdp:  # the whole policy is gathered
        copies = sum(p.numel() for p in policy.lm.parameters()) * (4 if args.dtype == "float32" else 2)
    else:  # autocast keeps a bf16 copy of each trained weight
        copies = 2 * sum(p.numel() for p in trainable(policy.lm).values()) if args.dtype == "bfloat16" else 0
    card = torch.cuda.get_device_properties(DEVICE).total_memory
    return max(2**28, int(0.9 * card - torch.cuda.memory_allocated() - adam - copies - 2**31))  # and for one pass


def sample_all(policy: Sampler, rounds: Rounds, episodes: list, stop_ids: Tensor) -> tuple[list, Tensor, Tensor]:
    """Gives the texts, their log-probs and the mask."""
    args = policy.args
    most_tokens = {i: len(x.ids) + len(x.uniforms) for i, x in enumerate(episodes)}
    parts = micro_batches(most_tokens, rounds.room, rounds.bytes_for)
    sharded = [module for module in (policy, *policy.lm.modules()) if isinstance(module, fsdp.FSDPModule)]
    for module in sharded:  # keep the policy whole, so that each process can sample for as long as its own rows need
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    sample = partial(policy.sample, stop_ids=stop_ids)
    ids, logprobs, mask = infer(lambda part: sample(UserList(episodes[i] for i in part)), parts, len(episodes), args)
    for module in sharded:
        module.set_reshard_after_forward(True, recurse=False)
        module.reshard()
    lengths = mask.sum(1).tolist()
    texts = [Text(x.ids + row[:length], len(x.ids)) for x, row, length in zip(episodes, ids.tolist(), lengths)]
    return texts, logprobs[:, : max(lengths)], mask[:, : max(lengths)].bool()


def choose_stop_ids(lm: Any, tokenizer: Tokenizer, args: Args) -> Tensor:
    ids = [] if args.stop_token.lower() == "none" else lm.generation_config.eos_token_id
    if args.stop_token.lower() not in ("eos", "none"):
        text = args.stop_token.replace("\\n", "\n")
        spellings = [tokenize(tokenizer, text, after) for after in ("", MARK)]  # alone, it can gain a leading space
        unknown = None if text == tokenizer.hf.unk_token else tokenizer.hf.unk_token_id
        own = [x[0] for x in spellings if len(x) == 1 and x[0] != unknown]
        require(own, f"--stop_token {args.stop_token!r} must be `eos`, `none` or one token")
        ids = ids + own
    return tensor(ids).long()
