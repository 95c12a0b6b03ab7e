"""The models of dpo.py."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.distributed import fsdp

from ..data.cells import Layout
from ..data.pairs import encode_for_dpo
from ..flags import Args
from ..models.language import load_trained_lm, stop_tokens
from ..models.loading import place
from ..models.policies import DPOPolicy
from ..models.reference import Reference
from ..pretrained import context_length
from ..run.steps import Run
from .pairs import PairStage


@dataclass
class Flags(Args):
    ref_model_path: str | None = None  # The reference, pi_ref. By default, the initial policy.


class Models(PairStage):
    def __init__(self, script: Any, args: Args) -> None:
        super().__init__(script, args)
        tokenizer, loaded, self.save_model = load_trained_lm(args)
        lm, self.tokenizer = loaded.model, tokenizer
        self.policy = self.trained = DPOPolicy(lm, args)
        self.reference = Reference(self.policy, tokenizer, args)
        self.sources = [loaded, *self.reference.sources, tokenizer]
        context = min(context_length(x.model.config, tokenizer) for x in (loaded, *self.reference.sources))
        encode = partial(encode_for_dpo, tokenizer, lm.config, stop_tokens(lm, tokenizer), context, args)
        self.load_pairs(encode, Layout([script.SIDES], {"prompt"}))
        fsdp.register_fsdp_forward_method(place(self.policy, args), "write")

    def join(self, run: Run) -> None:
        super().join(run)
        self.reference.join(run)

    def show(self, prefix: str) -> None:
        """Scores of given pairs do not show what the model itself says."""
        prompts = dict.fromkeys(tuple(pair.texts[0].ids[: pair.texts[0].start]) for pair in self.data.held_out)
        self.show_responses(self.policy, list(prompts)[:3])
