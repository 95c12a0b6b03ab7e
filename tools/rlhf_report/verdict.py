"""Say in words whether a group is better than its baseline, and how sure that is."""

import math

from rlhf_report.differences import missing_files
from rlhf_report.groups import Group, differing_flags, distinct
from rlhf_report.stats import Estimate, Mean, over_seeds, subtract, t_95, unpaired_difference

# Flags that change how a model is measured. A gap between groups that differ in them need not be the models'.
MEASURING = {"reward_fn", "reward_model_path", "reward_label", "reward_input", "missing_eos_penalty"}
MEASURING |= {"missing_eos_score", "response_length", "stop_token", "eval_temperature", "temperature", "tokenizer_name"}
DATA = {"dataset_name", "dataset_config", "dataset_eval_split", "eval_dataset_name", "preprocess", "columns"}


def decimals(estimate: Estimate) -> int:
    """Three, but fewer for a large figure, and more where the error would round to 0."""
    size = max(abs(estimate.mean.value), estimate.error or 0)
    places = 1 if size >= 100 else 2 if size >= 10 else 3
    if estimate.error and estimate.error > 1e-5:
        return max(places, -math.floor(math.log10(estimate.error)))
    return places


def compare(new: list[tuple[str, Mean]], old: list[tuple[str, Mean]]) -> tuple[Estimate, str]:
    """The difference between two groups, whose runs come with their seeds, and words on how it was paired.

    Only the shared seeds count, unless that would leave one where each group has several.
    """
    ours, theirs = dict(new), dict(old)
    seeds = [seed for seed in theirs if seed and seed in ours]
    if len(ours) == len(new) and len(theirs) == len(old) and len(seeds) >= min(2, len(new), len(old)):
        new, old = [(seed, ours[seed]) for seed in seeds], [(seed, theirs[seed]) for seed in seeds]
        gap = over_seeds([subtract(ours[seed], theirs[seed]) for seed in seeds])
        each = [f"{ours[seed].value - theirs[seed].value:+z.{decimals(gap)}f} in seed {seed}" for seed in seeds]
        by_seed = f"paired by seed ({', '.join(each)})"
    else:
        gap = unpaired_difference(over_seeds([mean for _, mean in new]), over_seeds([mean for _, mean in old]))
        by_seed = "not paired by seed"
    prompts = {x for _, mean in new for x in mean.shares} & {x for _, mean in old for x in mean.shares}
    return gap, f"{by_seed}, and " + (f"paired on {len(prompts)} prompts" if prompts else "not paired by prompt")


def radii(gap: Estimate) -> dict[str, float]:
    """Half the width of the 95% interval, for each kind of chance that can be measured."""
    found = {}
    if gap.mean.error is not None:
        found["prompts"] = gap.mean.error * (t_95(gap.mean.count - 1) if gap.mean.count > 1 else 1.96)
    if gap.seed_error is not None:
        found["seeds"] = gap.seed_error * t_95(gap.seeds - 1)
    return found


def conclusion(gap: Estimate, leader: str) -> str:
    is_beyond = {chance: abs(gap.mean.value) > radius + 1e-9 for chance, radius in radii(gap).items()}
    if abs(gap.mean.value) < 1e-6:  # logged means are rounded to fp32
        return "Neither is ahead."
    if not is_beyond:
        return f"{leader} is ahead, but there is no error to judge that by. Run more seeds of both."
    if not is_beyond.get("prompts", True):
        return f"Too close to call: {leader} is ahead by no more than the choice of prompts could explain."
    if "seeds" not in is_beyond:
        return f"{leader} has the better model here, but one seed cannot show that its method is better. Run more."
    if not is_beyond["seeds"]:
        return f"{leader} is ahead, but that is not sure: the luck of {gap.seeds} seeds could explain it. Run more."
    if gap.seeds == 2:
        return f"{leader} is probably better. Two seeds can agree by luck, so run a third."
    return f"{leader} is better, by more than the {' or the '.join(is_beyond)} could explain."


def verdict(group: Group, baseline: Group, gap: Estimate, pairing: str) -> list[str]:
    """The conclusion, and then its evidence. `gap` is the group's goal less the baseline's."""
    value, signed = gap.mean.value, f"+z.{decimals(gap)}f"
    is_ahead = value < 0 if group.goal == "loss" else value > 0
    sentences = [conclusion(gap, f'"{group.label if is_ahead else baseline.label}"')]
    noun = "score" if group.goal == "scores" else group.goal
    sentences.append(f'Against "{baseline.label}", the {noun} differs by {value:{signed}}. It is {pairing}.')
    if intervals := [f"{value - x:{signed}} to {value + x:{signed}} over {by}" for by, x in radii(gap).items()]:
        sentences.append(f"Its 95% interval is {', and '.join(intervals)}.")
    return sentences


def caveats(group: Group, baseline: Group) -> list[str]:
    """Reasons to doubt a verdict."""
    runs = [run for run in baseline.runs + group.runs if run.is_finished]
    known = [run for run in runs if run.flags]
    differing = {flag for flag in differing_flags(known) if flag in MEASURING | DATA}
    differing |= {flag for flag in DATA if len({bool(run.flags.get(flag)) for run in known}) > 1}  # a script has fewer
    if all(run.flags.get("eval_temperature") is not None for run in known):
        differing -= {"temperature"}
    if all(run.flags.get("eval_dataset_name") for run in known):
        differing -= {"dataset_name"}
    causes = [f"--{flag}" for flag in sorted(differing)]
    rewards = [[text for name, text in run.code.items() if name.startswith("reward_fn")] for run in runs]
    if len(distinct(texts for texts in rewards if texts)) > 1:
        causes.append("the reward's code")
    sentences = [f"The two may not be measured alike: they differ in {', '.join(causes)}."] if causes else []
    if missing := missing_files(runs):
        sentences.append(f"These files are missing, and so were not compared: {', '.join(missing)}.")
    if len({run.last_step for run in runs}) > 1:
        sentences.append("The compared runs were evaluated at different steps.")
    return sentences
