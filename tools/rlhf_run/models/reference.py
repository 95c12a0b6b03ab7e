"""The reference, pi_ref."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..data.tokenizer import Text, Tokenizer
from ..devices import layers, trainable
from ..flags import Args
from ..messages import require
from ..run.processes import like
from ..run.steps import Run
from .language import LanguageModel, load_lm
from .loading import Loaded, place


class Reference:
    """By default the policy as it is now, with whatever is frozen stored once. Under LoRA that is all of it."""

    run: Run

    def __init__(self, policy: LanguageModel, tokenizer: Tokenizer, args: Args) -> None:
        self.policy = self.model = policy
        self.sources: list[Loaded] = []
        self.adapters: dict[str, Tensor] = {}  # under LoRA, those that `load_state_dict` has given it
        if args.use_peft and not args.ref_model_path:
            return
        if args.ref_model_path:
            self.sources = [load_lm(args.ref_model_path, tokenizer, args, frozen=args.use_peft)]
            require_same_tokens(self.sources[0], policy.lm, tokenizer, args)
            lm = self.sources[0].model
        else:
            lm = deepcopy(policy.lm, {id(p): p for p in policy.lm.parameters() if not p.requires_grad})
        model = type(policy)(lm, args)
        for module in layers(lm).modules():  # just what autocast would round, so that it still equals the policy
            is_linear = type(module) in (nn.Linear, transformers.Conv1D)
            if args.dtype == "bfloat16" and is_linear and trainable(module):
                module.bfloat16()
        self.model = place(model.requires_grad_(False), args)

    def join(self, run: Run) -> None:
        self.run = run
        if run.is_of_earlier_release and "reference" in run.state:  # where its variant with a moving one kept it
            run.state["$reference"] = run.state.pop("reference")
        if "$reference" in run.state:
            self.load_state_dict(run.state["$reference"])

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        with self.in_use() as model:
            return model(*inputs, **options)

    def logprobs(self, texts: list[Text], mask: Tensor, temperature: float | None = None) -> Tensor:
        with self.in_use() as model:
            return model.logprobs(texts, mask, temperature)

    @contextmanager
    def in_use(self) -> Iterator[Any]:
        with ExitStack() as at_end:
            if self.adapters:
                self.swap_adapters()
                at_end.callback(self.swap_adapters)
            elif self.model is self.policy:
                from peft.helpers import rescale_adapter_scale

                at_end.enter_context(rescale_adapter_scale(self.policy.lm, 0))
            yield self.model

    def swap_adapters(self) -> None:
        for name, other in self.adapters.items():
            weight = self.run.weights[name].data
            self.adapters[name] = weight.clone()
            weight.copy_(other)

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Move the reference to these weights of the policy's, and have checkpoints keep them."""
        require(not self.sources, "a reference from --ref_model_path cannot take the policy's weights")
        new = {name: like(p, state_dict[name]) for name, p in self.run.weights.items() if name.startswith("lm.")}
        if self.model is self.policy:
            self.adapters = dict(new)
        else:
            new = {name: self.model.get_parameter(name).copy_(x) for name, x in new.items()}
        self.run.state["$reference"] = new


def require_same_tokens(other: Loaded, lm: Any, tokenizer: Tokenizer, args: Args) -> None:
    """The other model reads the policy's own token ids, so they must mean the same to it."""
    is_as_wide = other.model.config.get_text_config().vocab_size >= lm.config.get_text_config().vocab_size
    is_same = is_as_wide and tokenizer.hf.get_vocab().items() <= Tokenizer(other.path, args).hf.get_vocab().items()
    require(is_same, f"the vocabulary of {other.path} is not the policy's: give a model of the same family")
