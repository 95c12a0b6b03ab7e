"""A reward model that scores the responses of PPO and GRPO."""

from collections import UserList
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..data.chats import end_of_call, scored_ids, turn_markers
from ..data.prompts import Prompt
from ..data.tokenizer import MARK, Text, Tokenizer, render, text_of, tokenize
from ..devices import pad
from ..flags import Args
from ..messages import InputError, require, say
from ..pretrained import context_length, is_encoder, load_config
from ..run.batches import infer, micro_batches
from .loading import load_classifier


class RewardModel(nn.Module):
    """A classifier that reads decoded text, so that it may have a tokenizer of its own. A long text keeps its end."""

    def __init__(self, path: str, policy_tokenizer: Tokenizer, args: Args) -> None:
        super().__init__()
        config = load_config(path, args)
        if args.reward_label is None and config.id2label == {0: "LABEL_0", 1: "LABEL_1"}:  # the default, if it has none
            config.num_labels = 1
        labels = {key: i for i, name in config.id2label.items() for key in (name, str(i))}
        self.label = labels.get(args.reward_label or ("0" if config.num_labels == 1 else None))
        require(self.label is not None, f"choose the reward model's class with --reward_label: one of {list(labels)}")
        loaded = load_classifier(path, config, args, frozen=True)
        advice = "If it has two classes, give --reward_label LABEL_0 or LABEL_1. Else train it with reward_model.py"
        problem = f"has no trained {max(loaded.fresh, default='')} (unused weights: {loaded.unused})"
        require(not loaded.fresh, f"--reward_model_path {path} {problem}. {advice}")
        self.model = loaded.model.requires_grad_(False)
        self.tokenizer, self.policy_tokenizer, self.args = Tokenizer(path, args), policy_tokenizer, args
        self.fingerprint = loaded.fingerprint | self.tokenizer.fingerprint
        self.tokenizer.hf.truncation_side = "left"
        self.config, self.is_ours = self.model.config, hasattr(self.model.config, "score_mean")
        self.limit, self.pad_id = context_length(config, self.tokenizer), config.get_text_config().pad_token_id
        self.is_foreign = not policy_tokenizer.hf.get_vocab().items() <= self.tokenizer.hf.get_vocab().items()
        self.turn_markers = turn_markers(self.tokenizer)
        say(f"The reward model reads the last {self.limit} tokens of a text")

    def forward(self, rows: Sequence[dict]) -> Tensor:
        # transformers reads a decoder at its last token that is not the pad id. Where there is none, borrow one.
        spare_id = min(set(range(len(rows) + 1)) - {row["input_ids"][-1] for row in rows})
        pad_id = self.config.get_text_config().pad_token_id = spare_id if self.pad_id is None else self.pad_id
        inputs = {name: pad([row[name] for row in rows], pad_id if name == "input_ids" else 0) for name in rows[0]}
        return normalised(self.model(**inputs).logits[:, self.label], self.config)

    def score(self, prompts: list[Prompt], texts: list[Text], samples: list[dict], tokens: int) -> Tensor:
        """It also notes in each sample whether its text was cut."""
        rows = []
        for prompt, text, sample in zip(prompts, texts, samples):
            response = self.as_text(sample["response"], text.ids[text.start :])
            last = self.policy_tokenizer.hf.convert_ids_to_tokens(text.ids[-1])
            row, sample["reward_model_cut"] = self.encode(prompt, list(text.ids[: text.start]), response, last)
            rows.append(row)
        tokens = 1 if self.config.is_encoder_decoder else tokens  # a batch would need equally many EOS tokens in each
        parts = micro_batches({i: len(row["input_ids"]) for i, row in enumerate(rows)}, tokens)
        [scores] = infer(lambda part: [self(UserList(rows[i] for i in part))], parts, len(rows), self.args)
        require(scores.isfinite().all(), "the reward model's scores are not finite: check its weights and score_mean")
        return scores

    def as_text(self, text: str, sampled_ids: Sequence[int] = ()) -> str:
        """A control token stays if it was sampled as one, as around a tool call, and cannot forge a turn.

        Any other gets a space inside, and so is read as text.
        """
        kept = set(self.policy_tokenizer.hf.convert_ids_to_tokens(list(sampled_ids))) - self.turn_markers
        text = text.replace(MARK, " ")
        return self.tokenizer.control_tokens.sub(lambda x: x[0] if x[0] in kept else f"{x[0][0]} {x[0][1:]}", text)

    def encode(self, row: Prompt, prompt_ids: list[int], response: str, last: str) -> tuple[dict, bool]:
        prompt: Any = row.prompt or text_of(self.policy_tokenizer, prompt_ids, self.is_foreign).rstrip("�")
        if isinstance(prompt, list):
            prompt = [turn | {"content": self.as_text(turn["content"])} for turn in prompt]
        if self.args.reward_input == "pair":
            question = prompt if isinstance(prompt, str) else "\n\n".join(turn["content"] for turn in prompt)
            is_cut = len(self.tokenizer.hf.encode(question, response)) > self.limit
            return self.tokenizer.hf(question, response, truncation=True, max_length=self.limit), is_cut
        prompt = "" if self.args.reward_input == "response" else prompt
        ids = self.token_ids(prompt, response, last, row.columns)
        start = int(is_encoder(self.config))  # an encoder's text also keeps its first token, such as [CLS]
        kept = ids[:start] + ids[start:][start - self.limit :]
        return {"input_ids": kept, "attention_mask": [1] * len(kept)}, len(kept) < len(ids)

    def token_ids(self, prompt: Any, response: str, last: str, row: dict) -> list[int]:
        """`last` is the last token that was sampled."""
        tokenizer, config = self.tokenizer, self.config
        if isinstance(prompt, str):
            if config.num_labels > 1 and not is_encoder(config):  # a classifier of bare text, without EOS
                return tokenizer.hf.encode(prompt + response) or [tokenizer.hf.eos_token_id]
            return scored_ids(tokenizer, prompt + response, row, config)
        turns = [*prompt, {"role": "assistant", "content": response}]
        if tokenizer.has_own_template and not self.is_ours:  # as its makers read it
            return tokenize(tokenizer, render(tokenizer, turns, row))
        if tokenizer.hf.chat_template == self.policy_tokenizer.hf.chat_template and not is_encoder(config):
            asked = render(tokenizer, prompt, row, ask=True)  # the response has this template's form already
            stop = last if last == end_of_call(tokenizer) else tokenizer.end_of_turn
            response = response if response.endswith(end_of_call(tokenizer)) else response + stop
            return tokenize(tokenizer, asked) + tokenize(tokenizer, response, after=asked)
        try:
            return scored_ids(tokenizer, turns, row, config)
        except InputError:  # a response cannot be dropped as a row can, so score what the template makes of it
            return scored_ids(tokenizer, render(tokenizer, turns, {}), row, config)


def normalised(logits: Tensor, config: Any) -> Tensor:
    return (logits.float() - getattr(config, "score_mean", 0.0)) / getattr(config, "score_std", 1.0)
