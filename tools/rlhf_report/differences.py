"""What differs between the runs of one script: their flags, and the code that their folders keep."""

import difflib
from collections.abc import Sequence

from rlhf_report.groups import Group, flag_names, flag_values
from rlhf_report.runs import Run, code_name


def flag_rows(groups: Sequence[Group]) -> list[list[str]]:
    """A flag and its values in each group, for the flags that differ, that name the seed or that some runs lack."""
    runs = [run for group in groups for run in group.runs if run.flags]
    rows = []
    for flag in flag_names(runs):
        values = flag_values(runs, flag)
        if len(values) > 1 or "{seed}" in str(values) or any(flag not in run.flags for run in runs):
            rows.append([flag, *(" | ".join(map(str, flag_values(group.runs, flag))) for group in groups)])
    return rows


def code_diffs(runs: Sequence[Run]) -> list[tuple[str, str, list[str]]]:
    """Two paths and their diff, for each version of a file against the first version that any run kept."""
    versions: dict[str, dict[str, str]] = {}  # for `script` and for each hook: a path, by its text
    for run in runs:
        for file, text in run.code.items():
            versions.setdefault(code_name(file), {}).setdefault(text, str(run.folder / file))
    diffs = []
    for paths in versions.values():
        first, *others = paths
        for text in others:
            lines = list(difflib.unified_diff(first.splitlines(), text.splitlines(), lineterm=""))[2:]  # no headers
            diffs.append((paths[first], paths[text], lines))
    return diffs


def missing_files(runs: Sequence[Run]) -> list[str]:
    """The files that a comparison lacks. Early releases kept no copies of code."""
    missing = []
    for run in runs:
        hooks = [flag for flag, value in run.flags.items() if ".py:" in str(value)]
        files = [f"{name}.py" for name in ["script", *hooks] if f"{name}.py" not in run.code]
        missing += [str(run.folder / file) for file in files + ([] if run.flags else ["args.yaml"])]
    return missing
