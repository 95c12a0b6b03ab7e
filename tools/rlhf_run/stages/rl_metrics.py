"""What is logged about the responses of PPO and GRPO."""

from collections import defaultdict
from statistics import mean, stdev
from typing import Any

from torch import Tensor

from ..devices import tensor


def response_terms(rollout: Any) -> dict[str, Tensor]:
    """`kl` and `entropy` are sums over a response's sampled tokens, so `kl` can be negative by chance."""
    is_scored = tensor([x["score"] is not None for x in rollout.samples])
    scores = tensor([x["score"] for x in rollout.samples if x["score"] is not None])
    terms = {"scores": scores, "score_std": scores.std(correction=0), "unscored": ~is_scored}
    if rollout.ref_logprobs is not None:
        terms["kl"] = (rollout.logprobs - rollout.ref_logprobs).sum(1)
    terms |= {"entropy": -rollout.logprobs.sum(1), "response_length": rollout.mask.sum(1)}
    terms["stop_rate"] = tensor([x["stopped"] for x in rollout.samples])
    return terms | part_values(rollout.samples)


def part_values(samples: list[dict]) -> dict[str, Tensor]:
    """Each scorer's, part's and logged column's numbers, where it has any, and the share that each part lacks."""
    values = defaultdict(list)
    for sample in samples:
        for name, x in sample.items():
            if name.startswith(("reward_", "extra/")) and isinstance(x, int | float):
                values[name].append(float(x))
            if name.startswith("reward_fn"):
                values[f"unscored/{name}"].append(float(x is None))
    return {name: tensor(x) for name, x in values.items()}


def prompt_terms(samples: list[dict]) -> dict[str, Tensor]:
    """Responses to one prompt are not independent, so the prompt is the unit of the standard error."""
    scores = defaultdict(list)
    for sample in samples:
        if sample["score"] is not None:
            scores[sample["prompt_id"]].append(sample["score"])
    terms = {"best_score": tensor([*map(max, scores.values())])}
    if len(scores) > 1:
        terms["scores_stderr"] = tensor(stdev(map(mean, scores.values())) / len(scores) ** 0.5)
    return terms


def with_kl(rollout: Any) -> list[dict]:
    if rollout.ref_logprobs is None:
        return rollout.samples
    kls = (rollout.logprobs - rollout.ref_logprobs).sum(1).tolist()
    return [sample | {"kl": round(kl, 4)} for sample, kl in zip(rollout.samples, kls)]
