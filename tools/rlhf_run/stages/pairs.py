"""What the models of reward_model.py and dpo.py have in common."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ..data.cells import Layout
from ..data.held_out import load_data
from ..messages import say
from ..models.shared_prompts import pack
from ..run.batches import infer, micro_batches
from ..run.processes import on_main
from ..run.steps import Run
from ..values import common_length
from .base import Stage


class PairStage(Stage):
    def load_pairs(self, encode: Callable, layout: Layout) -> None:
        self.data = on_main(load_data, encode, layout, self.args)
        first = self.data.rows[0].texts
        texts = [self.tokenizer.hf.decode(list(text.ids)) for text in first]
        start = common_length(texts[0], self.tokenizer.hf.decode(list(first[0].ids[: first[0].start])))
        responses = " over ".join(f"⟦{text[start:]}⟧" for text in texts)
        say(f"First pair, with the responses in brackets: {texts[0][:start]}{responses}")

    def batches(self, pairs: list) -> list[tuple[list[int], int]]:
        packed = [pack(self.sources[0].model, dict(enumerate(pair.texts))) for pair in pairs]
        return micro_batches({i: len(rows) * max(rows.values()) for i, rows in enumerate(packed)}, self.run.max_tokens)

    def split(self, pairs: list) -> Iterator[list[int]]:
        """This process's micro-batches of the pairs, as lists of their numbers."""
        return self.run.each(self.batches(pairs))

    def measure(self, model: Callable, pairs: list) -> Tensor:
        """A model's number for each text, (B, 2), in micro-batches and without gradients."""
        return infer(lambda part: [model([pairs[i] for i in part])], self.batches(pairs), len(pairs), self.args)[0]

    def summarise(self, run: Run, pairs: list, scores: Tensor, won: Tensor, prefix: str) -> dict:
        if prefix == "eval":
            self.write_pairs(pairs, scores)
        return {f"{prefix}/accuracy": won.mean(), f"{prefix}/accuracy_stderr": accuracy_stderr(pairs, won)}

    def write_pairs(self, pairs: list, scores: Tensor) -> None:
        """A few pairs, or all of them in a run that only evaluates."""
        samples = []
        for pair, own in zip(pairs[:4] if self.run.total_steps else pairs, scores.tolist()):
            samples.append(sample := dict[str, Any]())
            for side, text, score in zip(self.script.SIDES, pair.texts, own):
                sample |= {side: self.tokenizer.hf.decode(list(text.ids)), f"{side}_score": score}
        self.run.write("samples.jsonl", samples)


def accuracy_stderr(pairs: list, won: Tensor) -> float:
    """The pairs of one prompt are not independent, so their deviations from the mean add up before they are squared."""
    deviations = defaultdict[str, float](float)
    for pair, deviation in zip(pairs, (won - won.mean()).tolist()):
        deviations[pair.prompt_keys[-1]] += deviation
    return math.hypot(*deviations.values()) / len(pairs)
