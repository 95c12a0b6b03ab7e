"""Find which runs are seeds of one experiment, and name the experiments."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf_report.runs import ReportError, Run, read_run

# Seeds may differ in these flags, which change no result but by chance.
IGNORED = {"seed", "output_dir", "config", "resume", "save_steps", "export_steps", "dataset_num_proc"}
IGNORED |= {"report_to", "push_to_hub", "hub_model_id"}
MAX_FLAGS_IN_LABEL = 3
GOALS = {"ppo": "scores", "grpo": "scores", "RL": "scores", "dpo": "accuracy", "reward_model": "accuracy"}


@dataclass
class Group:
    label: str
    runs: list[Run]

    @property
    def script(self) -> str:
        return next((run.script for run in self.runs if run.script), "")

    @property
    def goal(self) -> str:
        """The held-out figure that the script is judged by."""
        return GOALS.get(self.script, "loss")


def by_script(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """The groups that can be compared, under their script's name. PPO and GRPO go together: they raise one score."""
    parts: dict[str, list[Group]] = {}
    for group in groups:
        parts.setdefault("RL" if group.goal == "scores" else group.script, []).append(group)
    return {" and ".join(distinct(group.script for group in part)) or "other": part for part in parts.values()}


def without_seed(run: Run, flag: str) -> Any:
    """The flag's value, with {seed} where a path names the run's seed.

    A number is taken for the seed only after the word `seed`, or in a folder that also holds the run. So the 2 of
    `Qwen2` stays, whatever the seed.
    """
    value, seed = run.flags.get(flag), run.flags.get("seed")
    if not isinstance(value, str) or not isinstance(seed, int):
        return value
    number = rf"(?<![\d.]){seed}(?!\.?\d)"
    for parent in Path(str(run.flags.get("output_dir", ""))).parents:
        if parent.name and Path(value).is_relative_to(parent):
            value = str(Path(re.sub(number, "{seed}", str(parent)), Path(value).relative_to(parent)))
            break
    return re.sub(rf"(seed[-_=]?){number}", r"\1{seed}", value)


def flag_values(runs: Sequence[Run], flag: str) -> list[Any]:
    """The distinct values among the runs that have this flag. Paths that differ only in the seed are one value."""
    runs = [run for run in runs if flag in run.flags]
    given = distinct(run.flags[flag] for run in runs)
    if len(given) == 1:
        return given
    general = distinct(without_seed(run, flag) for run in runs)
    return general if len(general) < len(given) else given


def distinct(values: Iterable[Any]) -> list[Any]:
    """Flags can be lists, which a set would refuse."""
    found = []
    for value in values:
        if value not in found:
            found.append(value)
    return found


def flag_names(runs: Sequence[Run]) -> list[str]:
    return [flag for flag in dict.fromkeys(flag for run in runs for flag in run.flags) if flag not in IGNORED]


def differing_flags(runs: Sequence[Run]) -> list[str]:
    return [flag for flag in flag_names(runs) if len(flag_values(runs, flag)) > 1]


def are_seeds(runs: list[Run]) -> bool:
    """A run whose flags or code are not known is nobody's seed."""
    first = runs[0]
    if not first.flags or "script.py" not in first.code:
        return False
    is_one_script = all(run.code == first.code and run.flags.keys() == first.flags.keys() for run in runs)
    return is_one_script and not differing_flags(runs)


def group_seeds(runs: list[Run]) -> list[list[Run]]:
    groups: list[list[Run]] = []
    for run in runs:
        match = next((group for group in groups if are_seeds([*group, run])), None)
        if match:
            match.append(run)
        else:
            groups.append([run])
    return groups


def folder_names(group: list[Run], runs: list[Run]) -> str:
    """The last parts of the group's paths, or the whole paths if a run outside the group ends alike."""
    names = distinct(run.folder.resolve().name for run in group)
    namesakes = [run for run in runs if run.folder.resolve().name in names]
    if len(namesakes) > len(group):
        names = [str(run.folder) for run in group]
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} to {names[-1]}"


def default_labels(groups: list[list[Run]]) -> list[str]:
    """The flags in which the groups differ. Where those do not tell all, the folders' names come first."""
    runs = [run for group in groups for run in group]
    flags = differing_flags(runs)
    if len(flags) > MAX_FLAGS_IN_LABEL or len({run.script for run in runs} - {""}) > 1:
        flags = []
    settings = [", ".join(f"{flag}={x}" for flag in flags for x in flag_values(group, flag)) for group in groups]
    is_one_script = all(run.code and run.code == runs[0].code for run in runs)
    if is_one_script and all(settings) and len(set(settings)) == len(groups):
        return settings
    names = [folder_names(group, runs) for group in groups]
    return [f"{name}: {setting}" if setting else name for name, setting in zip(names, settings)]


def read_groups(folders: Iterable[Path | str], labels: Sequence[str] = ()) -> list[Group]:
    """There is a label for each run, or for each group of seeds, or none. Runs of one label are one group."""
    unique: dict[Path, Path] = {}
    for folder in map(Path, folders):
        unique.setdefault(folder.resolve(), folder)
    runs = [read_run(folder) for folder in unique.values()]
    parts = [[run] for run in runs] if len(labels) == len(runs) else group_seeds(runs)
    if labels and len(labels) != len(parts):
        found = default_labels(parts)
        raise ReportError(f"--labels needs one for each run ({len(runs)}), or for each group ({len(parts)}): {found}")
    groups: dict[str, Group] = {}
    for label, part in zip(labels or default_labels(parts), parts):
        groups.setdefault(label, Group(label, [])).runs.extend(part)
    return list(groups.values())
