"""One run's figures, before and after training. A logged figure is shown as logged: the samples give its error."""

import re
from dataclasses import replace

from rlhf_report.runs import Run, by_prompt, is_number, step_of
from rlhf_report.stats import Mean, best_of_k, mean_over_prompts, win_rate

# The table's figures, in its order. `extra/.*` and the like stand for any that a run has.
SHOWN = ["scores", "accuracy", "loss", "perplexity", "margin", "longer_wins", "reward_model_score", "reward_fn/.*"]
SHOWN += ["extra/.*", "unscored", "kl", "rlhf_reward", "response_length", "stop_rate"]
IN_SAMPLES = {"scores": "score", "response_length": "length", "stop_rate": "stopped"}  # other names are the same
Measure = tuple[Mean | None, Mean | None]  # at the start, and at the end of a finished run


def values_by_prompt(samples: list[dict], field: str) -> dict[str, list[float]]:
    """Responses without a number are left out, and so is a prompt that has only those."""
    values = {}
    for prompt, responses in by_prompt(samples).items():
        if numbers := [float(x[field]) for x in responses if is_number(x.get(field))]:
            values[prompt] = numbers
    return values


def responses_per_prompt(run: Run) -> int:
    return min(map(len, by_prompt(run.final_samples or run.first_samples).values()), default=0)


def is_pass_or_fail(runs: list[Run], field: str = "score") -> bool:
    values = {x[field] for run in runs for x in run.first_samples + run.final_samples if is_number(x.get(field))}
    return bool(values) and values <= {0, 1}


def best_by_prompt(samples: list[dict], field: str, k: int) -> dict[str, float]:
    """A prompt with fewer than k numbers gives the best that it has, so that every k has the same prompts."""
    return {prompt: best_of_k(x, min(k, len(x))) for prompt, x in values_by_prompt(samples, field).items()}


def mean_of(values: dict[str, float], samples: list[dict], field: str) -> Mean | None:
    """A prompt counts once for each response that has a number, as it does in the logged mean."""
    weights = {prompt: len(x) for prompt, x in values_by_prompt(samples, field).items()}
    return mean_over_prompts(values, weights) if values else None


def mean_best(samples: list[dict], field: str, k: int) -> Mean | None:
    return mean_of(best_by_prompt(samples, field, k), samples, field)


def wins_over_start(run: Run) -> Mean | None:
    old, new = values_by_prompt(run.first_samples, "score"), values_by_prompt(run.final_samples, "score")
    rates = {prompt: win_rate(x, old[prompt]) for prompt, x in new.items() if prompt in old}
    return mean_of(rates, run.final_samples, "score")


def count_pairs(rows: list[dict]) -> int:
    """How many independent pairs would give the logged error of an accuracy, √(p (1 - p) / n). 0 if not known."""
    for row in rows:
        p, error = row.get("eval/accuracy"), row.get("eval/accuracy_stderr")
        if is_number(p) and is_number(error) and error > 0:
            return round(p * (1 - p) / error**2)
    return 0


def logged_mean(run: Run, name: str, row: dict, samples: list[dict], key: str) -> Mean | None:
    """Without samples, a logged error is one share under `key`. Seeds do not shrink it, and nothing pairs with it."""
    if not is_number(row.get(name)):
        return None
    field = name.removeprefix("eval/")
    if sampled := mean_best(samples, IN_SAMPLES.get(field, field), 1):
        return replace(sampled, value=float(row[name]))
    error = row.get(f"{name}_stderr")
    count = count_pairs([row, *run.evaluations]) if name == "eval/accuracy" else 0
    return Mean(float(row[name]), {key: error} if is_number(error) and error else {}, count)


def logged_measures(run: Run, prefix: str, label: str) -> dict[str, Measure]:
    """From the run's first and last step. Held-out figures, whose prefix is `eval/`, are named without it."""
    has_start = len(run.metrics) > 1 and (prefix != "eval/" or step_of(run.metrics[0]) == 0)
    first = run.metrics[0] if has_start else {}
    last = run.metrics[-1] if run.is_finished else {}
    measures = {}
    for pattern in SHOWN:
        for name in sorted(name for name in run.logged if re.fullmatch(prefix + pattern, name, re.DOTALL)):
            start = logged_mean(run, name, first, run.first_samples, f"{label} start")
            final = logged_mean(run, name, last, run.final_samples, f"{label} final")
            measures[name.removeprefix("eval/")] = start, final
    return measures
