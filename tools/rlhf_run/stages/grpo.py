"""The models of grpo.py."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from ..data.tokenizer import Text
from ..flags import Args, RLArgs
from ..models.language import load_trained_lm
from ..models.policies import GRPOPolicy
from ..models.shared_prompts import pack
from ..run.batches import micro_batches
from ..run.steps import Run
from .rl import RLStage

Flags = RLArgs


class Models(RLStage):
    policy: GRPOPolicy

    def __init__(self, script: Any, args: Args) -> None:
        super().__init__(script, args)
        self.tokenizer, loaded, self.save_model = load_trained_lm(args)
        self.examples = 4 * getattr(args, "group_size", 4)
        self.surround(GRPOPolicy(loaded.model, args), [loaded])

    def summarise(self, run: Run, rollout: Any, prefix: str) -> dict:
        means = super().summarise(run, rollout, prefix)
        if prefix == "objective" and hasattr(self.args, "group_size"):
            means["objective/group_std"] = rollout.scores.view(-1, self.args.group_size).std(1).mean().item()
        return means

    def batches(self, texts: list[Text], rows: Iterable[int]) -> list[tuple[list[int], int]]:
        """The responses that share a prompt stay together."""
        packed = pack(self.policy.lm, {i: texts[i] for i in rows}, self.run.max_tokens)
        return [([*chain(*part)], weight) for part, weight in micro_batches(packed, self.run.max_tokens)]
