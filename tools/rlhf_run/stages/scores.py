"""A response's score: the reward model's and the reward function's, with the rule for one that was cut off."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from ..data.prompts import Prompt, prompt_id
from ..data.tokenizer import Text, Tokenizer, text_of
from ..devices import tensor
from ..flags import Args
from ..messages import say
from ..models.reward_functions import RewardFunction
from ..models.reward_models import RewardModel
from ..run.processes import in_all_processes, on_main
from ..run.steps import Run
from ..values import common_length, jsonable


@dataclass
class Scorer:
    reward_model: RewardModel | None
    reward_fn: RewardFunction | None
    script: Any
    lm: Any
    tokenizer: Tokenizer
    stop_ids: list[int]

    def score(self, run: Run, prompts: list[Prompt], texts: list[Text]) -> tuple[Tensor, list[dict]]:
        """Each response's score, (B,), and its record for samples.jsonl. Until the end, NaN stands for no score."""
        args, copies = run.args, len(texts) // len(prompts)
        rows = [row for row in prompts for _ in range(copies)]
        samples = [self.decode(row, text) for row, text in zip(rows, texts)]
        stopped = tensor([text.ids[-1] in self.stop_ids for text in texts])
        is_meant_to_stop = self.stop_ids and not getattr(args, "min_response_length", None)
        scores, columns = tensor([0.0] * len(texts)), {}
        if self.reward_model:
            scores = self.reward_model.score(rows, texts, samples, run.max_tokens)
            columns["reward_model_score"] = scores.tolist()
            if args.missing_eos_penalty == "auto" and self.reward_model.is_ours and is_meant_to_stop:
                scores = torch.where(stopped, scores, self.script.cut_off_score(scores))
        peers = [[("group", i // copies), ("prompt", prompt_id(row)), "batch"] for i, row in enumerate(rows)]
        trained = logged = scores
        if self.reward_fn:
            with in_all_processes():
                columns |= on_main(self.reward_fn.score, run, rows, texts, samples)
            parts = [x for name, x in columns.items() if name.startswith("reward_fn/")] or [columns["reward_fn_score"]]
            trained = scores + tensor([sum(own) for own in zip(*(fill_in(part, peers) for part in parts))])
            own = tensor(columns["reward_fn_score"])  # the sum of the parts that apply
            logged = scores + (own.nan_to_num() if self.reward_model else own)
        if run.step == 1 and run.step > run.state["step"]:
            if columns and len(texts) > 1 and logged.amin() == logged.amax():
                say("warning: every response has the same score, which teaches nothing. Check the reward")
            if is_meant_to_stop and stopped.float().mean() < 0.1:
                say("warning: few responses stop before they are cut off. See --response_length and --stop_token")
        trained, logged = (with_missing_eos_rule(x, stopped, args) for x in (trained, logged))

        columns = {"score": logged.tolist(), **columns, "stopped": stopped.tolist()}
        for i, (sample, row, text) in enumerate(zip(samples, rows, texts)):
            sample |= {name: jsonable(values[i]) for name, values in columns.items()}
            sample |= {"length": len(text.ids) - text.start, "prompt_id": prompt_id(row), "row": row.columns}
        return tensor(fill_in(torch.where(logged.isnan(), math.nan, trained).tolist(), peers)), samples

    def decode(self, row: Prompt, text: Text) -> dict:
        """A response keeps all tokens but EOS. It is decoded after its prompt: alone, it could lose a leading space."""
        prompt_ids, eos_ids = list(text.ids[: text.start]), self.lm.generation_config.eos_token_id
        words = [token for token in text.ids[text.start :] if token not in eos_ids]
        before, whole = text_of(self.tokenizer, prompt_ids), text_of(self.tokenizer, prompt_ids + words)
        prompt = row.prompt
        if not isinstance(prompt, str):  # if it ends in the middle of a character, that character goes to the response
            prompt = text_of(self.tokenizer, prompt_ids, skip_special_tokens=True).removesuffix("�")
        return {"prompt": prompt, "response": whole[common_length(before, whole) :]}


def with_missing_eos_rule(scores: Tensor, stopped: Tensor, args: Args) -> Tensor:
    if args.missing_eos_score is not None:
        return torch.where(stopped, scores, args.missing_eos_score)
    if isinstance(args.missing_eos_penalty, float):
        return torch.where(stopped, scores, scores - args.missing_eos_penalty)
    return scores


def fill_in(scores: list, peers: list[list]) -> list[float]:
    """A missing score or part must teach nothing, so it gets the mean of its group, its prompt, or else the batch."""
    is_missing = [score is None or math.isnan(score) for score in scores]
    scored = defaultdict(list)
    for score, keys, lacks in zip(scores, peers, is_missing):
        for key in [] if lacks else keys:
            scored[key].append(score)
    means = {key: mean(values) for key, values in scored.items()}
    nearest = [next((means[key] for key in keys if key in means), 0.0) for keys in peers]
    return [usual if lacks else score for score, usual, lacks in zip(scores, nearest, is_missing)]
