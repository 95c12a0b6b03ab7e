"""The figure: a panel for each metric, with a colour for each group of seeds."""

import math
import re
import textwrap
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from rlhf_report.groups import Group, by_script
from rlhf_report.measures import is_pass_or_fail, mean_best, responses_per_prompt, values_by_prompt
from rlhf_report.runs import ReportError, Run, is_number, one_line

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ModuleNotFoundError:
    raise SystemExit("error: the report needs matplotlib, from the `plot` extra: pip install matplotlib") from None

LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")  # there are only ten colours
AGAINST_K = re.compile(r"(?:pass@k|best_of_k)(?::(.+))?")  # of the score, or of the samples' field after the colon
USEFUL = {  # the default panels, by the groups' goal
    "scores": ["objective/scores", "eval/scores", "pass@k", "objective/kl", "objective/response_length"],
    "accuracy": ["train/loss", "eval/loss", "train/accuracy", "eval/accuracy", "train/margin", "train/grad_norm"],
    "loss": ["train/loss", "eval/loss", "train/grad_norm"],
}
USEFUL["scores"] += ["objective/stop_rate", "objective/entropy", "objective/equal_groups", "val/explained_variance"]
MAX_DEFAULT_PANELS = 15


def has_panel(run: Run, name: str) -> bool:
    if match := AGAINST_K.fullmatch(name):
        samples = run.first_samples + run.final_samples
        return responses_per_prompt(run) > 1 and bool(values_by_prompt(samples, match[1] or "score"))
    return name in run.logged


def default_panels(groups: Sequence[Group]) -> list[str]:
    runs = [run for group in groups for run in group.runs]
    logged = sorted({name for run in runs for name in run.logged})
    parts = [name for name in logged if name.startswith(("objective/reward_fn/", "objective/extra/"))]
    names = [name for name in USEFUL[groups[0].goal] + parts if any(has_panel(run, name) for run in runs)]
    if not names:  # a run that only evaluates after RL, or some other program's
        names = [name for name in logged if name not in ("step", "episode", "elapsed")]
    return names[:MAX_DEFAULT_PANELS]


def curve(rows: list[dict], x: str, y: str) -> np.ndarray:
    """(3, points): the step, x and y."""
    usable = [row for row in rows if is_number(row.get(y)) and is_number(row.get(x))]
    triples = [(row["step"] if is_number(row.get("step")) else row[x], row[x], row[y]) for row in usable]
    return np.array(triples, dtype=float).reshape(-1, 3).T


def smoothed(points: np.ndarray, window: int) -> np.ndarray:
    """A curve of few points is left as it is."""
    if points.shape[1] <= 2 * window:
        return points
    return np.lib.stride_tricks.sliding_window_view(points, window, axis=1).mean(2)


def curve_against_k(samples: list[dict], field: str, most: int) -> np.ndarray:
    """(3, points), like `curve`, at the powers of two and at `most`."""
    ks = sorted({2**power for power in range(most.bit_length())} | {most})
    points = [(k, k, mean.value) for k in ks if (mean := mean_best(samples, field, k))]
    return np.array(points, dtype=float).reshape(-1, 3).T


def draw_line(panel: Axes, xs: np.ndarray, ys: np.ndarray, **style: Any) -> None:
    panel.plot(xs, ys, marker="." if len(xs) < 12 else "", **style)


def draw_seeds(panel: Axes, curves: list[np.ndarray], **style: Any) -> None:
    """The seeds' mean at the steps that all have, with their range as a band. What a band cannot show is drawn thin."""
    curves = [points for points in curves if points.size]
    steps = reduce(np.intersect1d, [points[0] for points in curves]) if len(curves) > 1 else np.array([])
    if not steps.size:
        for _, xs, ys in curves:
            draw_line(panel, xs, ys, **style)
        return
    shared = [points[:, np.intersect1d(points[0], steps, return_indices=True)[1]] for points in curves]
    _, xs, ys = np.stack(shared, axis=1)  # (seeds, steps) each
    has_band = (xs == xs[0]).all()  # not so if, say, the KL is on the x axis
    if has_band and len(steps) == 1:
        panel.vlines(xs[0], ys.min(0), ys.max(0), color=style["color"], alpha=0.2, linewidth=6)
    elif has_band:
        panel.fill_between(xs[0], ys.min(0), ys.max(0), color=style["color"], alpha=0.2, linewidth=0)
    for points in curves:
        rest = points[:, points[0] >= steps[-1]] if has_band else points
        if rest.shape[1] > 1 or not has_band:
            draw_line(panel, rest[1], rest[2], **style, linewidth=0.7, alpha=0.45)
    draw_line(panel, xs.mean(0), ys.mean(0), **style)


def style_of(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": LINE_STYLES[index // 10 % len(LINE_STYLES)]}


def draw_metric(panel: Axes, groups: dict[int, Group], x: str, y: str, smooth: int | None) -> None:
    curves = [[curve(run.metrics, x, y) for run in group.runs] for group in groups.values()]
    longest = max(points.shape[1] for seeds in curves for points in seeds)
    window = smooth or max(1, longest // 100)  # unsmoothed, one long curve would hide the others
    for i, seeds in zip(groups, curves):
        draw_seeds(panel, [smoothed(points, window) for points in seeds], **style_of(i))
    remark = f" (means of {window} points)" if longest > 2 * window > 2 else ""
    panel.set(xlabel=one_line(x) + remark, ylabel=one_line(y).replace("/", "/\n" if len(y) > 32 else "/"))
    panel.locator_params(axis="x", integer=x == "step", nbins=5, min_n_ticks=1)


def draw_against_k(panel: Axes, groups: dict[int, Group], field: str) -> None:
    for i, group in groups.items():
        runs = [run for run in group.runs if responses_per_prompt(run) > 1]
        most = min(map(responses_per_prompt, runs), default=1)
        before = [curve_against_k(run.first_samples, field, most) for run in runs]
        after = [curve_against_k(run.final_samples, field, most) for run in runs]
        draw_seeds(panel, before, **style_of(i) | {"linestyle": (0, (2, 2))})
        draw_seeds(panel, after, **style_of(i))
    all_runs = [run for group in groups.values() for run in group.runs]
    name = "pass@k" if is_pass_or_fail(all_runs, field) else "best of k"
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.set(xlabel="k", ylabel=name if field == "score" else one_line(f"{name}: {field}"))
    if any(run.first_samples for run in all_runs):
        lines = [Line2D([], [], color="grey"), Line2D([], [], color="grey", linestyle=(0, (2, 2)))]
        panel.legend(lines, ["after training", "before"], loc="lower right", fontsize="small", frameon=False)


def check_names(groups: Sequence[Group], x: str, y: Sequence[str]) -> None:
    runs = [run for group in groups for run in group.runs]
    logged = sorted({name for run in runs for name in run.logged})
    if not logged or not y:
        raise ReportError("no run has logged a number yet: wait for a step to finish")
    for name in y:
        if AGAINST_K.fullmatch(name) and not any(has_panel(run, name) for run in runs):
            raise ReportError(f"{name} needs several scored responses for each prompt: see --eval_group_size")
    metrics = [name for name in y if not AGAINST_K.fullmatch(name)]
    for name in [x, *metrics] if metrics else []:
        if name not in logged:
            raise ReportError(f"no run logged {name}: choose --x and --y from {', '.join(logged)}")


def draw(groups: Sequence[Group], y: Sequence[str] = (), x: str = "step", smooth: int | None = None) -> Figure:
    """A panel for each name in `y`, against the metric `x`. The panels are the figure's `axes`, in that order.

    `pass@k`, or `best_of_k`, is a panel of that figure against k, before and after training. `pass@k:reward_fn/right`
    is the same for a part of the score, or for any other number in the samples. Without `y`, each script has its own
    panels.
    """
    if smooth is not None and smooth < 1:
        raise ReportError("--smooth must be at least 1")
    parts = {"": list(groups)} if y else by_script(groups)
    panels = [(script, name) for script, part in parts.items() for name in y or default_panels(part)]
    y = [name for _, name in panels]
    check_names(groups, x, y)
    columns = 2 if len(y) == 4 else min(3, len(y))
    rows = math.ceil(len(y) / columns)
    width = max(6, 3.8 * columns)  # inches, each with room for 10 letters
    names = [group.label + (f" ({len(group.runs)} runs)" if len(group.runs) > 1 else "") for group in groups]
    labels = [textwrap.fill(one_line(name), int(10 * width), break_on_hyphens=False) for name in names]
    legend_columns = max(1, min(len(labels), int(10 * width) // (max(map(len, labels)) + 8)))
    legend_height = 0.22 * math.ceil(sum(text.count("\n") + 1 for text in labels) / legend_columns)

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # a $ in a label is text
        figure = Figure(figsize=(width, 0.6 + 2.6 * rows + legend_height), dpi=130, layout="constrained")
        grid = figure.add_gridspec(rows, columns, wspace=0.06, hspace=0.04)
        for place, (script, name) in enumerate(panels):
            panel = figure.add_subplot(grid[place], title=script if len(parts) > 1 else "")
            panel.grid(alpha=0.3)
            shown = {i: group for i, group in enumerate(groups) if group in parts[script]}  # by the number of its style
            if match := AGAINST_K.fullmatch(name):
                draw_against_k(panel, shown, match[1] or "score")
            else:
                draw_metric(panel, shown, x, name, smooth)
        lines = [Line2D([], [], **style_of(i)) for i in range(len(groups))]
        figure.legend(lines, labels, loc="outside upper center", ncols=legend_columns, frameon=False)
    return figure
