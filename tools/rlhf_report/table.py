"""The table: a section for each group of seeds, with its figures as text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rlhf_report import measures
from rlhf_report.groups import Group, by_script, differing_flags, distinct
from rlhf_report.runs import Run
from rlhf_report.stats import Estimate, Mean, over_seeds, subtract, wilson
from rlhf_report.verdict import caveats, compare, decimals, verdict

KEY = "± is one standard error: over prompts or over seeds, whichever is known and larger."
Figures = dict[str, list[tuple[Run, Mean | None, Mean | None]]]  # by name: each run, its start and its final figure


@dataclass
class Section:
    group: Group
    about: str
    rows: list[list[str]]  # the first has the columns' titles
    verdict: list[str]  # sentences on the group against its baseline
    notes: list[str]


def figures_of(group: Group) -> Figures:
    evaluated = [run for run in group.runs if run.evaluations]
    most = min(map(measures.responses_per_prompt, evaluated), default=0)
    best = "pass@{}" if measures.is_pass_or_fail(evaluated) else "best of {}"
    figures: Figures = {}
    for run in group.runs:
        found: dict[str, measures.Measure] = {}
        for prefix in ["eval/"] if evaluated else ["objective/", "train/"]:
            found |= measures.logged_measures(run, prefix, group.label)
        if most > 1 and "scores" in found:
            several = {"scores": found["scores"]}
            for k in sorted({k for k in (4, 16, 64, 256) if k < most} | {most}):
                start = measures.mean_best(run.first_samples, "score", k)
                several[best.format(k)] = start, measures.mean_best(run.final_samples, "score", k)
            found = several | {"win rate against start": (None, measures.wins_over_start(run))} | found
        for name, (start, final) in found.items():
            if start or final:
                figures.setdefault(name, []).append((run, start, final))
    return figures


def cell(estimate: Estimate, sign: str = "") -> str:
    places = decimals(estimate)
    text = f"{estimate.mean.value:{sign}z.{places}f}"
    return text if estimate.error is None else f"{text} ± {estimate.error:.{places}f}"


def group_cell(means: Iterable[Mean | None], runs: int, sign: str = "") -> str:
    known = [mean for mean in means if mean]
    if not known:
        return ""
    return cell(over_seeds(known), sign) + (f" ({len(known)} of {runs} runs)" if len(known) < runs else "")


def interval_cell(means: Iterable[Mean | None]) -> str:
    """Seeds may share their prompts, so only one run's are counted."""
    known = [mean for mean in means if mean]
    mean = over_seeds(known).mean if known else None
    if not mean or not mean.count or not 0 <= round(mean.value, 6) <= 1:
        return ""
    return "{:.3f} to {:.3f}".format(*wilson(min(1, max(0, mean.value)), mean.count))


def finals_by_seed(figures: Figures, name: str) -> list[tuple[str, Mean]]:
    return [(str(run.flags.get("seed", "")), final) for run, _, final in figures.get(name, []) if final]


def listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, distinct(values)))


def about(runs: list[Run]) -> str:
    seeds = [run.flags["seed"] for run in runs if "seed" in run.flags]
    parts = [f"seed{'s' if len(distinct(seeds)) > 1 else ''} {listed(seeds)}"] if seeds else []
    if finished := [run for run in runs if run.is_finished]:
        source = "held out" if any(run.evaluations for run in runs) else "no evaluation, so these are training batches"
        parts.append(f"{source}, at step {listed(run.last_step for run in finished)}")
    if counts := [len(x) for run in finished if (x := measures.values_by_prompt(run.final_samples, "score"))]:
        parts.append(f"prompts × responses: {listed(counts)} × {listed(map(measures.responses_per_prompt, finished))}")
    return "; ".join(parts)


def notes_on(runs: list[Run]) -> list[str]:
    """What makes a group's figures less than they seem."""
    notes = []
    for run in runs:
        if not run.is_finished:
            done = f"{run.last_step} of {run.planned_steps}" if run.planned_steps else run.last_step
            notes.append(f"{run.folder} has not finished after {done} steps, so it has no final figure or verdict.")
    mixed = differing_flags(runs) + (["their code"] if any(run.code != runs[0].code for run in runs) else [])
    if mixed:
        notes.append(f"These runs differ in more than the seed: {listed(mixed)}.")
    seeds = [run.flags["seed"] for run in runs if "seed" in run.flags]
    if len(distinct(seeds)) < len(seeds):
        notes.append("Some of these runs have the same seed, so the error over seeds may be too small.")
    return notes


def section(group: Group, figures: Figures, baseline: Group, baseline_figures: Figures) -> Section:
    rows, sentences, count = [["", "start", "final", "change", "against the baseline"]], [], len(group.runs)
    is_accuracy = measures.is_pass_or_fail(group.runs) and max(map(measures.responses_per_prompt, group.runs)) == 1
    for name, found in figures.items():
        _, starts, finals = zip(*found)
        change = group_cell([subtract(final, start) for _, start, final in found if start and final], count, "+")
        new, old, against = finals_by_seed(figures, name), finals_by_seed(baseline_figures, name), ""
        if group is not baseline and new and old:
            gap, pairing = compare(new, old)
            against = cell(gap, "+")
            if name == group.goal:
                sentences = verdict(group, baseline, gap, pairing)
        rows.append([name, group_cell(starts, count), group_cell(finals, count), change, against])
        if name == "accuracy" or (name == "scores" and is_accuracy):
            intervals = [interval_cell(starts), interval_cell(finals)]
            if any(intervals):
                rows.append(["  95% over prompts", *intervals, "", ""])
    columns = [i for i in range(len(rows[0])) if any(row[i] for row in rows[1:])]
    rows = [[row[i] for i in columns] for row in rows] if columns else []
    doubts = caveats(group, baseline) if sentences else []
    return Section(group, about(group.runs), rows, sentences, doubts + notes_on(group.runs))


def sections(groups: Sequence[Group]) -> dict[str, list[Section]]:
    """By script. The first of a script's groups is the baseline of the others."""
    table = {}
    for script, part in by_script(groups).items():
        figures = [figures_of(group) for group in part]
        table[script] = [section(group, own, part[0], figures[0]) for group, own in zip(part, figures)]
        if len(part) > 1:
            table[script][0].about = f"the baseline; {table[script][0].about}"
    return table
