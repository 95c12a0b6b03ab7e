"""What the `Models` of all five scripts have in common."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..data.held_out import Data
from ..data.tokenizer import Tokenizer, decode_from
from ..devices import inference, tensor
from ..flags import Args
from ..models.language import LanguageModel
from ..pretrained import context_length
from ..run.steps import Run


class Stage:
    """`script` is the module with the method."""

    tokenizer: Tokenizer
    trained: nn.Module
    data: Data
    sources: list  # what was loaded. Their fingerprints must not have changed when a run resumes
    save_model: Callable
    run: Run

    def __init__(self, script: Any, args: Args) -> None:
        self.script, self.args = script, args

    def join(self, run: Run) -> None:
        self.run = run

    def save(self, folder: Path) -> None:
        self.save_model(folder)

    def check_update(self) -> None:
        """Before a step's first update, stop the run if its gradient cannot be right."""

    def show(self, prefix: str) -> None:
        """After an evaluation, add what the method itself does not write."""

    def show_responses(self, policy: LanguageModel, prompts: Sequence[Sequence[int]]) -> None:
        """Write and print a greedy response to each prompt."""
        samples, context = [], context_length(policy.lm.config, self.tokenizer)
        for prompt in map(list, prompts):
            with inference(self.args):
                ids = policy.write(tensor([prompt]), min(48, context - len(prompt)))
            response = decode_from(self.tokenizer, ids, len(prompt))
            samples.append({"prompt": self.tokenizer.hf.decode(prompt), "response": response})
        self.run.write("samples.jsonl", samples, show=len(samples))
