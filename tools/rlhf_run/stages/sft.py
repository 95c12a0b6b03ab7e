"""The models of sft.py."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import fsdp

from ..data.demonstrations import DEMONSTRATION_LAYOUT, Demonstration, bracketed, encode_demonstration
from ..data.held_out import load_data
from ..flags import Args
from ..messages import say
from ..models.language import load_trained_lm, stop_tokens
from ..models.loading import place
from ..models.policies import SFTPolicy
from ..pretrained import context_length
from ..run.batches import infer, micro_batches
from ..run.processes import on_main
from .base import Stage


@dataclass
class Flags(Args):
    overlong: Literal["drop", "keep_start", "keep_end"] = "keep_start"  # What to do with a row above --max_length.


class Models(Stage):
    def __init__(self, script: Any, args: Args) -> None:
        super().__init__(script, args)
        tokenizer, loaded, self.save_model = load_trained_lm(args)
        lm, self.tokenizer, self.sources = loaded.model, tokenizer, [loaded, tokenizer]
        self.policy = self.trained = place(SFTPolicy(lm, args), args)
        fsdp.register_fsdp_forward_method(self.policy, "write")
        context = context_length(lm.config, tokenizer)
        encode = partial(encode_demonstration, tokenizer, lm.config, stop_tokens(lm, tokenizer), context, args)
        self.data = on_main(load_data, encode, DEMONSTRATION_LAYOUT, args)
        say(f"First row, trained inside the brackets: {bracketed(tokenizer, self.data.rows[0])}")

    def batches(self, rows: list[Demonstration]) -> list[tuple[list[int], int]]:
        return micro_batches({i: len(row.ids) for i, row in enumerate(rows)}, self.run.max_tokens)

    def split(self, rows: list[Demonstration]) -> Iterator[list[int]]:
        """This process's micro-batches of the rows, as lists of their numbers."""
        return self.run.each(self.batches(rows))

    def total_logprob(self, rows: list[Demonstration]) -> Tensor:
        """The sum over all trained tokens, without gradients."""

        def sums(part: list[int]) -> list[Tensor]:
            logprobs = self.policy([rows[i] for i in part]).split([sum(rows[i].trained) for i in part])
            return [torch.stack([x.sum() for x in logprobs])]

        return infer(sums, self.batches(rows), len(rows), self.args)[0].sum()

    def show(self, prefix: str) -> None:
        """A row that is trained throughout gives its first half as the prompt."""
        if prefix == "eval":
            rows = self.data.held_out[:3]
            prompts = [row.ids[: len(row.ids) // 2 if row.trained[1] else row.trained.index(1)] for row in rows]
            self.show_responses(self.policy, prompts)
