"""Sample a batch in as few rounds as memory allows."""

from collections import Counter, UserList
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import fsdp

from ..data.tokenizer import MARK, Text, Tokenizer, tokenize
from ..devices import DEVICE, WORLD, inference, tensor, trainable
from ..flags import Args
from ..messages import require
from ..run.batches import infer, micro_batches
from ..run.processes import on_main
from .sampling import SPARE, Episode, Sampler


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


def sample_all(
    policy: Sampler, rounds: Rounds, episodes: list[Episode], stop_ids: Tensor
) -> tuple[list, Tensor, Tensor]:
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
