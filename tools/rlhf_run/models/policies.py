"""For each script, the policy as its method calls it."""

from typing import Any

import torch
from torch import Tensor, nn

from ..data.demonstrations import Demonstration
from ..data.pairs import Pair
from ..data.tokenizer import Text
from ..devices import autocast, pad, tensor, trained_dtype
from ..flags import Args
from .language import LanguageModel
from .reward_models import normalised
from .sampling import Sampler
from .shared_prompts import lay_out


class SFTPolicy(LanguageModel):
    def forward(self, rows: list[Demonstration]) -> Tensor:
        """log pi(token | all before it) at the N trained tokens of the rows, (N,)."""
        ids = pad([row.ids for row in rows])  # (B, L), padded on the right, so a causal model needs no mask
        trained = [(b, t) for b, row in enumerate(rows) for t in range(len(row.ids)) if row.trained[t]]
        places = [b * ids.shape[1] + t - 1 for b, t in trained]  # position t - 1 predicts token t
        targets = [rows[b].ids[t] for b, t in trained]
        logprobs, _, _ = self.predict({"input_ids": ids}, places, targets, temperature=1.0)
        return logprobs


class DPOPolicy(LanguageModel):
    def forward(self, pairs: list[Pair]) -> Tensor:
        """log pi(y|x) for each text, (B, 2): the sum over its response's tokens, of which the last ends it."""
        texts = [text for pair in pairs for text in pair.texts]
        logprobs, _, _ = self.predict(*collate_shared(self.lm, texts, self.args), temperature=1.0)  # (N,)
        responses = logprobs.split([len(text.ids) - text.start for text in texts])
        return torch.stack([response.sum() for response in responses]).view(len(pairs), -1)


class GRPOPolicy(Sampler):
    def forward(self, texts: list[Text], mask: Tensor, temperature: float | None = None) -> tuple[Tensor, Tensor]:
        """Each response token's log-prob and the entropy before it. Both are (B, T), differentiable, 0 if masked."""
        inputs = collate_shared(self.lm, texts, self.args)
        logprobs, entropy, _ = self.predict(*inputs, temperature or self.args.temperature)  # (N,) each
        return to_grid(logprobs, mask), to_grid(entropy, mask)

    def logprobs(self, texts: list[Text], mask: Tensor, temperature: float | None = None) -> Tensor:
        return self(texts, mask, temperature)[0]


class PPOPolicy(Sampler):
    """A language model with a critic: a separate model, or else a head on it that starts at zero."""

    def __init__(self, lm: Any, args: Args, critic: Any = None) -> None:
        super().__init__(lm, args)
        self.critic = critic
        if critic is None:
            self.value_head = nn.Linear(lm.get_output_embeddings().in_features, 1, dtype=trained_dtype(args))
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def forward(
        self, texts: list[Text], mask: Tensor, temperature: float | None = None, with_values: bool = True
    ) -> list[Tensor]:
        """Each response token's log-prob, and the entropy and value before it. All are (B, T), and 0 where masked."""
        inputs, before, targets = collate(texts)
        logprobs, entropy, hidden = self.predict(inputs, before, targets, temperature or self.args.temperature)
        results = [logprobs, entropy, self.value(inputs, before, hidden)] if with_values else [logprobs, entropy]
        return [to_grid(x, mask) for x in results]

    def logprobs(self, texts: list[Text], mask: Tensor, temperature: float | None = None) -> Tensor:
        return self(texts, mask, temperature, with_values=False)[0]

    def values(self, texts: list[Text], mask: Tensor) -> Tensor:
        """The values alone, which saves computing the logits."""
        inputs, before, _ = collate(texts)
        return to_grid(self.value(inputs, before), mask)

    def value(self, inputs: dict, before: list[int], hidden: Tensor | None = None) -> Tensor:
        with autocast(self.args):
            if self.critic is not None:
                return normalised(self.critic.score(states(self.critic, inputs, before))[:, 0], self.critic.config)
            return self.value_head(states(self.lm, inputs, before) if hidden is None else hidden)[:, 0]


def collate(texts: list[Text]) -> tuple[dict, list[int], list[int]]:
    """The model's inputs, the N places in them, flattened, that predict a response token, and those tokens."""
    ids = pad([text.ids[:-1] for text in texts])  # padded on the right, so a causal model needs no mask
    before = [b * ids.shape[1] + t - 1 for b, text in enumerate(texts) for t in range(text.start, len(text.ids))]
    return {"input_ids": ids}, before, [token for text in texts for token in text.ids[text.start :]]


def collate_shared(lm: Any, texts: list[Text], args: Args) -> tuple[dict, list[int], list[int]]:
    """The same, with each prompt computed once."""
    inputs, places = lay_out(lm, texts, args)
    before = [i for text, own in zip(texts, places) for i in own[text.start - 1 : -1]]
    return inputs, before, [token for text in texts for token in text.ids[text.start :]]


def states(model: Any, inputs: dict, places: list[int]) -> Tensor:
    """The last hidden state at each of the N places, (N, D)."""
    is_whole = model.base_model is model  # as in Llama 4, whose states cannot be had apart from its logits
    outputs = model.base_model(**inputs, use_cache=False, output_hidden_states=is_whole)
    return (outputs.hidden_states[-1] if is_whole else outputs.last_hidden_state).flatten(0, 1)[tensor(places)]


def to_grid(x: Tensor, mask: Tensor) -> Tensor:
    """(N,) -> (B, T), and 0 where masked."""
    return mask.float().masked_scatter(mask, x.float())
