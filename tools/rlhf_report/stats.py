"""The statistics. Chance enters twice: in which prompts were drawn, and in the seed of training."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

# Student's t for a two-sided 95% interval, by degrees of freedom.
T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}
T_95 |= {12: 2.179, 15: 2.131, 20: 2.086, 30: 2.042, 60: 2.000, 120: 1.980}


def t_95(degrees: int) -> float:
    return T_95[max(listed for listed in T_95 if listed <= degrees)]


def best_of_k(scores: Sequence[float], k: int) -> float:
    """The mean, over all choices of k scores, of the highest. On 0 and 1 this is pass@k (Chen et al. 2021)."""
    choices = math.comb(len(scores), k)
    return sum(math.comb(below, k - 1) / choices * score for below, score in enumerate(sorted(scores)))


def win_rate(new: Sequence[float], old: Sequence[float]) -> float:
    """The share of the (new, old) pairs that the new score wins. A tie counts half."""
    return fmean(0.5 if a == b else float(a > b) for a in new for b in old)


def wilson(accuracy: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval, which keeps a width where all answers are right."""
    weight = 1.96**2 / count
    centre = accuracy + weight / 2
    radius = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4)
    return max(0.0, (centre - radius) / (1 + weight)), min(1.0, (centre + radius) / (1 + weight))


@dataclass
class Mean:
    """A mean over prompts, with each prompt's share of its error. The standard error is the root of their squares' sum.

    Means are added share by share. That pairs the prompts that two means have in common, and leaves the rest
    independent. So seeds that share their prompts do not count them twice.
    """

    value: float
    shares: dict[str, float] = field(default_factory=dict)  # empty if the error is not known
    count: int = 0  # of prompts

    @property
    def error(self) -> float | None:
        return math.hypot(*self.shares.values()) if self.shares else None


def mean_over_prompts(values: dict[str, float], weights: dict[str, int]) -> Mean:
    """With equal weights, its error is the standard deviation (n - 1) of the prompts' values, over the root of n."""
    n, total = len(values), sum(weights[prompt] for prompt in values)
    mean = sum(weights[prompt] * x for prompt, x in values.items()) / total
    scale = math.sqrt(n / max(1, n - 1)) / total
    return Mean(mean, {prompt: scale * weights[prompt] * (x - mean) for prompt, x in values.items() if n > 1}, n)


def weighted_sum(means: Sequence[Mean], weights: Sequence[float]) -> Mean:
    shares: dict[str, float] = defaultdict(float)
    if all(mean.shares for mean in means):
        for mean, weight in zip(means, weights):
            for prompt, share in mean.shares.items():
                shares[prompt] += weight * share
    value = sum(weight * mean.value for mean, weight in zip(means, weights))
    return Mean(value, dict(shares), min(mean.count for mean in means))


def subtract(new: Mean, old: Mean) -> Mean:
    return weighted_sum([new, old], [1, -1])


@dataclass
class Estimate:
    """A figure of a group of seeds, or the difference between two groups."""

    mean: Mean
    seeds: int
    seed_error: float | None  # None for one seed

    @property
    def error(self) -> float | None:
        """The larger of the two standard errors. They overlap, as the seeds' spread includes sampling noise."""
        return max((x for x in (self.mean.error, self.seed_error) if x is not None), default=None)


def over_seeds(means: Sequence[Mean]) -> Estimate:
    n = len(means)
    seed_error = stdev(mean.value for mean in means) / math.sqrt(n) if n > 1 else None
    return Estimate(weighted_sum(means, [1 / n] * n), n, seed_error)


def unpaired_difference(a: Estimate, b: Estimate) -> Estimate:
    seed_error = None if a.seed_error is None or b.seed_error is None else math.hypot(a.seed_error, b.seed_error)
    return Estimate(subtract(a.mean, b.mean), min(a.seeds, b.seeds), seed_error)
