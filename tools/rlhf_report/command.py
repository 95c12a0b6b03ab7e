"""Report on runs: a table in the terminal, and a page or a figure in a file.

rlhf-report runs/original-* runs/variant-* --output report.html
"""

import io
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from rlhf_report import page
from rlhf_report.figure import draw, has_panel
from rlhf_report.groups import read_groups
from rlhf_report.runs import ReportError, one_line
from rlhf_report.table import sections
from rlhf_report.text import as_text


@dataclass
class Args:
    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders. Those whose code and flags differ only in the seed are a group. A script's first is its baseline."""
    output: Path = Path("report.html")
    """.html for the page, or .png, .svg or .pdf for the figure alone. Only an earlier page is ever replaced."""
    x: str = "step"
    """The metric on the x axis."""
    y: tuple[str, ...] = ()
    """A panel for each of these metrics, or for `pass@k` against k. By default, the useful ones for the script."""
    smooth: int | None = None
    """Average the curves over this many points. By default, over a hundredth of them."""
    labels: tuple[str, ...] = ()
    """One for each run, or for each group. Runs of one label are one group. By default, what differs between them."""


def report(args: Args) -> None:
    kind = args.output.suffix.lower().removeprefix(".")
    if kind not in ("html", "png", "svg", "pdf"):
        raise ReportError("--output must end in .html, .png, .svg or .pdf")
    if not args.output.parent.is_dir():
        raise ReportError(f"there is no folder {args.output.parent}: make it, or choose another --output")
    if not args.runs:
        raise ReportError("give at least one run's folder, before the flags")

    strays = [path for path in args.runs if path.exists() and not (path / "metrics.jsonl").exists()]
    groups = read_groups([path for path in args.runs if path not in strays] or args.runs, args.labels)
    for path in strays:
        print(one_line(f"{path} has no metrics.jsonl, so it is left out"))
    table = sections(groups)
    print(as_text(table))

    is_earlier_page = kind == "html" and page.is_ours(args.output)
    if args.output.exists() and not is_earlier_page:
        raise ReportError(f"{args.output} exists: delete it, or choose another --output")
    image = io.BytesIO()
    draw(groups, args.y, args.x, args.smooth).savefig(image, format="png" if kind == "html" else kind)
    content = page.render(groups, table, image.getvalue()).encode() if kind == "html" else image.getvalue()
    with args.output.open("wb" if is_earlier_page else "xb") as file:
        file.write(content)

    for run in (run for group in groups for run in group.runs if run.metrics):
        if missing := [name for name in (args.x, *args.y) if not has_panel(run, name)]:
            print(one_line(f"{run.folder} did not log {', '.join(missing)}, so it has no curve there"))
    print(one_line(f"Wrote {args.output}"))


def main(args: Args) -> None:
    try:
        report(args)
    except (ReportError, OSError) as error:
        sys.exit(one_line(f"error: {error}"))


def cli() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that lacks a label's letters
    main(tyro.cli(Args, prog="rlhf-report", description=__doc__))
